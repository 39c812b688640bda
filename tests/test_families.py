"""What a family may do that no built-in one does yet, and what a plugin file can register."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from loratrain import InputError, data, families, sampling
from loratrain.families.llama import Llama
from loratrain.layers import Linear, Mixer, Norm, Sublayer
from loratrain.layers.sublayer import select
from loratrain.model import Decoder
from loratrain.plugins.export import _formats as formats
from loratrain.prepare.functions import import_file

from helpers import CPU, command, our_model, random_examples, train_here


class RunningMean(Mixer):
    """Mixes tokens with no keys at all, as linear attention does, and says nothing of itself."""

    def __init__(self, width):
        super().__init__()
        self.value = Linear(width, width)

    def bind(self, context, layer):
        lengths = context.batch.documents.lengths
        return lambda x: torch.cat([row.cumsum(0) / torch.arange(1, len(row) + 1)[:, None] for row in x.split(lengths)])

    def forward(self, x, angles, attend, keep):
        return select(attend(self.value(x.value())), keep)


class SquaredRelu(Sublayer):
    def __init__(self, width):
        super().__init__()
        self.up = Linear(width, 3 * width)
        self.down = Linear(3 * width, width)

    def forward(self, x):
        return self.down(self.up(x.value()).relu() ** 2)


class Hybrid(Llama):
    model_type = "hybrid"

    def attention(self, layer):
        return RunningMean(self.width) if layer == 0 else super().attention(layer)

    def mlp(self, layer):
        return SquaredRelu(self.width) if layer == 1 else super().mlp(layer)


@pytest.fixture
def hybrid(llama):
    torch.manual_seed(0)
    decoder = Decoder(Hybrid(json.loads((llama / "config.json").read_text())).architecture())
    for weight in decoder.parameters():
        weight.data.normal_(0, 0.3)
    decoder.configure(dtype=torch.float32, fast=True, attention="sdpa", checkpoint_layers=0)
    return decoder


def test_the_mixer_and_the_mlp_are_chosen_by_layer_and_speak_for_themselves(hybrid):
    shape, rows = hybrid.shape, random_examples([20, 9, 14], prefix=10)
    assert shape.weights_by_block == [64 * 64 + 3 * 64 * 128, 64 * (64 + 32 + 32 + 64) + 2 * 64 * 192]
    assert shape.cached_values() == 2 * 32
    assert not shape.can_share_prefix(100)
    torch.testing.assert_close(hybrid(data.pack(rows)), torch.cat([hybrid(data.pack([row])) for row in rows]))


def test_a_mixer_with_no_cache_reads_its_rows_again(hybrid):
    tokens = [5, 6, 7]
    answer = [token for row, token in sampling.generate(hybrid, hybrid.shape, [tokens, [9]], 4, (), CPU) if row == 0]
    for token in answer:
        tokens.append(next(sampling.generate(hybrid, hybrid.shape, [tokens], 1, (), CPU))[1])
        assert tokens[-1] == token


def test_a_family_needs_a_model_type_of_its_own():
    with pytest.raises(TypeError, match="needs a model_type of its own"):
        families.register(type("Nameless", (Llama,), {}))


FORMAT = """
import torch
from loratrain.plugins.export import register_format

@register_format("pickled")
def write(folder, result):
    torch.save({"config": result.config, "weights": dict(result.tensors())}, folder / "model.pt")
    assert (result.adapter / "adapter_model.safetensors").exists()
"""


def test_a_plugin_file_registers_an_export_format(tiny, capsys):
    Path("pickled.py").write_text(FORMAT)
    with pytest.raises(InputError, match=r"--export\.formats pickled: no such format"):
        train_here(*tiny, "--export.formats", "pickled")
    try:
        run = train_here(*tiny, "--export.what", "both")
        train_here(*tiny, "--export.what", "both", "--plugins", "pickled.py", "--export.formats", "pickled")
        assert "Exporting again" in capsys.readouterr().out
        written = torch.load(run / "pickled/model.pt")
        assert written["config"] == json.loads((run / "model/config.json").read_text())
        torch.testing.assert_close(written["weights"], load_file(run / "model/model.safetensors"), rtol=0, atol=0)

        command(capsys, "merge", run, "--output-dir", "elsewhere")
        torch.testing.assert_close(torch.load("elsewhere/pickled/model.pt")["weights"], written["weights"])
        train_here(*tiny, "--fresh", "--plugins", "pickled.py", "--export.formats", "pickled")
        assert (run / "earlier-1/pickled/model.pt").exists()
    finally:
        formats.FORMATS.clear()
    train_here(*tiny, "--max-steps", 4)
    assert not (run / "pickled").exists(), "it was of step 3"


@pytest.mark.parametrize("name", ["adapter", "checkpoints", "../up", ""])
def test_a_format_cannot_take_a_folder_that_is_in_use(name):
    with pytest.raises(ValueError, match="can't name a format's folder"):
        formats.register_format(name)


def test_a_norm_with_a_forward_of_its_own_and_a_hook_on_a_linear_layer_are_called(llama):
    class Fivefold(Norm):
        def forward(self, x):
            return 5 * super().forward(x)

    changed, expected, batch = our_model(llama), our_model(llama), data.pack(random_examples([12]))
    first, second = changed.blocks
    first.attention_norm.__class__ = Fivefold
    theirs = torch.nn.RMSNorm(64, first.mlp_norm.eps)
    theirs.weight, first.mlp_norm = first.mlp_norm.weight, theirs
    second.mlp.down.register_forward_hook(lambda module, inputs, output: 2 * output)
    changed.configure(dtype=torch.float32, fast=True, attention="sdpa", checkpoint_layers=0)
    expected.blocks[0].attention_norm.weight.data *= 5
    expected.blocks[1].mlp.down.weight.data *= 2
    torch.testing.assert_close(changed(batch), expected(batch), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("super().mlp(layer, activation='relu')", r"mine\.py, line 7: .* activation is one of swiglu"),
        ("super().mlp(layer, bias=True)", r"mine\.py, line 7: .*unexpected keyword argument 'bias'"),
        ("Norm(4, eps=0, kind='layernorm')", r"mine\.py, line 7: .* kind is one of rms"),
        ("self.config['ffn_size']", "config.json of it lacks 'ffn_size'"),
    ],
)
def test_a_fault_in_a_family_is_told_from_one_in_the_file(llama, monkeypatch, line, message):
    imports = "from loratrain.families.llama import Llama\nfrom loratrain.layers import Norm\n\n"
    Path("mine.py").write_text(f"{imports}class Mine(Llama):\n\n    def mlp(self, layer):\n        return {line}\n")
    monkeypatch.setitem(families.FAMILIES, "llama", import_file(Path("mine.py").resolve(), "plugin").Mine)
    with pytest.raises(InputError, match=message):
        families.read_architecture(json.loads((llama / "config.json").read_text()), "it")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {"sliding_window_pattern": None}),
        ("qwen2-window", {"max_window_layers": None, "sliding_window": 16.0}),
        ("qwen2", {"sliding_window": 4096.0}),
    ],
)
def test_keys_that_layer_types_overrules_may_be_null_and_a_window_may_be_a_float(models, name, changes):
    settings = json.loads((models(name) / "config.json").read_text())
    plain, odd = (families.read_architecture(config, name) for config in (settings, settings | changes))
    assert [mixer.window for mixer in odd.mixers] == [mixer.window for mixer in plain.mixers]
