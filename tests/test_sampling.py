"""Decoding in groups, with rows that end and join, against each row read whole with no cache."""

import contextlib
import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from loratrain import fused, sampling
from loratrain.config import Config
from loratrain.fused import frozen
from loratrain.layers import Attention
from loratrain.layers.context import ATTENTION
from loratrain.layers.group_cache import GroupCache
from loratrain.plugins import _decoding, memory
from loratrain.plugins.cuda_graphs import _replay, _tokens

from helpers import CPU, ROOT, assert_close, curve, many_runs, our_logits, our_model, result, save_adapter, train_here
from objectives import task_flags
from tiny_models import FIRST_OF_EACH

QUICK = ["llama", "gpt_oss", "phi4", "qwen3_5_moe", "gemma4-everything"]
FAMILIES = [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in FIRST_OF_EACH if name not in QUICK)]


def prompts_in_groups(size, lengths=(20, 124, 1, 33, 7), prefix=0):
    """Phi's RoPE changes past 128 tokens, and the others' windows are shorter than that."""
    chance = np.random.default_rng(0)
    prompts = [chance.integers(380, size=length).tolist() for length in lengths]
    return [list(range(prefix)) + prompt for prompt in prompts for _ in range(size)]


def decoded(model, shape, prompts, limits=None, **options):
    """The finished decoding, each row's logits, and each pass's rows. The tokens do not depend on the logits."""
    limits = limits or [1 + 5 * number % 11 for number in range(len(prompts))]
    seen, passes = [[] for _ in prompts], []

    def choose(logits, numbers):
        passes.append(numbers)
        for number, own in zip(numbers, logits, strict=True):
            seen[number].append(own)
        return torch.tensor([(7 * number + 13 * len(seen[number])) % 380 for number in numbers])

    decoding = sampling.Decoding(model, shape, prompts, limits, (), CPU, choose, **options)
    while not decoding.is_done():
        decoding.advance()
    assert list(map(len, seen)) == limits
    return decoding, {number: torch.stack(own) for number, own in enumerate(seen)}, passes


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("shape", [{}, {"lengths": (2, 21, 1, 0, 5), "prefix": 19}], ids=["apart", "one-prefix"])
@torch.no_grad()
def test_rows_that_end_and_join_get_the_logits_of_each_row_alone(models, name, size, shape):
    model, prompts = our_model(models(name)).eval(), prompts_in_groups(size, **shape)
    decoding, found, _ = decoded(model, model.shape, prompts, at_a_time=2 * size + 1, prompt_tokens=130)
    assert decoding.shares_prompts == (size > 1)
    for number, row in enumerate(decoding.rows):
        start = len(prompts[number])
        if name == "phi4":  # where a row's length decides how all of it is rotated
            expected = torch.stack([our_logits(model, row[:end])[-1] for end in range(start, len(row))])
        else:
            expected = our_logits(model, row[:-1])[start - 1 :]
        assert_close({number: found[number]}, {number: expected})


def test_waiting_prompts_take_the_places_of_those_that_have_ended(llama):
    model = our_model(llama).eval()
    prompts = [[number + 1] for number in range(16)]
    _, _, passes = decoded(model, model.shape, prompts, [40, 2, 2, 2] * 4, at_a_time=4)
    assert max(map(len, passes)) == 4
    assert len(passes) < 70  # four batches in turn would take 160


def test_a_group_reads_and_keeps_its_prompt_once(llama):
    model, read = our_model(llama).eval(), []
    model.register_forward_pre_hook(lambda _, inputs: read.append(len(inputs[0].tokens)))
    prompts = prompts_in_groups(8, [100, 90])
    decoding = sampling.Decoding(model, model.shape, prompts, [5] * 16, (), CPU, lambda logits, _: logits.argmax(1))
    decoding.advance()
    cache = decoding.cache
    assert read == [190]
    assert isinstance(cache, GroupCache)
    held = sum(part.numel() for part in (*cache.prompts.values(), *cache.layers.values()))
    assert held == (2 * 100 + 16 * 5) * model.shape.cached_values()


@torch.no_grad()
def tokens_read(model, lengths, attention="sdpa", **options):
    """Of prompts that open with the same 40 tokens. Checks their logits too."""
    prompts, read = prompts_in_groups(1, lengths, prefix=40), []
    expected = {number: our_logits(model.eval(), prompt)[-1:] for number, prompt in enumerate(prompts)}
    model.attention_kernel = ATTENTION[attention]
    with model.register_forward_pre_hook(lambda _, inputs: read.append(len(inputs[0].tokens))):
        assert_close(decoded(model, model.shape, prompts, [1] * len(prompts), **options)[1], expected)
    return sum(read)


@pytest.mark.parametrize("attention", ATTENTION)
def test_what_opens_all_prompts_is_read_once(llama, attention, flash_on_a_cpu):
    assert tokens_read(our_model(llama), [5, 3, 9], attention) == 40 + 5 + 3 + 9


def test_a_prefix_is_not_shared_where_it_is_turned_off_or_would_be_wrong(models, llama):
    class OwnBinding(Attention):
        def bind(self, context, layer):
            return super().bind(context, layer)

    model = our_model(llama)
    assert tokens_read(model, [5, 3], share_prefix=False) == 45 + 43
    model.shape.mixers[0].__class__ = OwnBinding
    assert tokens_read(model, [5, 3]) == 45 + 43
    assert tokens_read(our_model(models("phi4")), [5, 100]) == 45 + 140  # only the second is rotated as a long row


def test_the_entropy_is_that_of_the_sampled_distribution():
    logits = torch.randn(3, 50)
    logits[0, 1:] = -torch.inf
    expected = torch.distributions.Categorical(logits=logits / 0.7).entropy()
    torch.testing.assert_close(sampling.entropy(logits, 0.7), expected)
    assert sampling.entropy(logits, 0).tolist() == [0, 0, 0]


# --- Merged weights ---


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", {"use_dora": True}), ("qwen2", {}), ("gpt2", {}), ("qwen3_5", {}), ("lfm2", {})],
)
@pytest.mark.parametrize("rows", [1, 8])
def test_merged_weights_give_the_same_logits_and_leave_the_model_as_it_was(models, tmp_path, name, options, rows):
    adapter = save_adapter(models(name), tmp_path, **options) if name != "qwen3_5" else None
    model, prompts = our_model(models(name), adapter, nf4=name == "llama").eval(), prompts_in_groups(2, [9, 4])
    expected = decoded(model, model.shape, prompts)[1]
    sublayers = [sublayer for block in model.blocks for sublayer in block.sublayers()]
    project = _decoding.MergedProject(rows)
    merged = _decoding._Within(model, lambda: _decoding._projecting_by(project, sublayers))
    assert_close(decoded(merged, model.shape, prompts)[1], expected)
    assert len(project.joined) == 2 * len(sublayers)
    assert all(sublayer.project is fused.project for sublayer in sublayers)


def test_each_rollout_merges_the_adapter_as_it_is_then(talker, monkeypatch):
    flags = [*task_flags("grpo"), "--model.name", talker, "--grpo.passes", 1, "--max-steps", 3, "--optim.lr", 3e-2]
    made = mock.Mock(wraps=_decoding.MergedProject)
    monkeypatch.setattr(_decoding, "MergedProject", made)
    merged = train_here(*flags, "--output-dir", "merged")
    assert made.call_count == 3 + 2  # rollouts and validations
    monkeypatch.setattr(_decoding, "TOKENS_TO_MERGE", 99)
    apart = train_here(*flags, "--output-dir", "apart")
    assert made.call_count == 5
    for name in ("entropy", "val_entropy", "grad_norm"):
        np.testing.assert_allclose(curve(merged, name), curve(apart, name), rtol=1e-4)


# --- Quantised weights ---


def counting(monkeypatch, name):
    calls, function = [], getattr(frozen, name)
    monkeypatch.setattr(frozen, name, lambda *inputs, **named: calls.append(1) or function(*inputs, **named))
    return calls


@pytest.mark.parametrize("way", ["dequantised", "codes"])
@pytest.mark.parametrize("flags", [[], ["--quant.type", "fp4", "--quant.no-double"]])
def test_quantised_weights_give_the_same_logits_and_are_not_dequantised_again(llama, tmp_path, monkeypatch, way, flags):
    model = our_model(llama, save_adapter(llama, tmp_path), nf4=True, flags=flags).eval()
    prompts = prompts_in_groups(2, [9, 4])
    expected = decoded(model, model.shape, prompts)[1]
    layers = [layer for layer in model.modules() if isinstance(layer, frozen.FrozenLinear)]
    for layer in layers:
        layer.decode_by(way)
    once, in_each_pass = counting(monkeypatch, "dequantise"), counting(monkeypatch, "quantised_product")
    assert_close(decoded(model, model.shape, prompts)[1], expected)
    assert (len(once), len(in_each_pass)) == (len(layers) if way == "dequantised" else 0, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_kept_weight_gives_the_same_bits_for_inputs_of_any_shape(dtype):
    layer = frozen.FrozenLinear(1024, 64, bias=False)
    layer.weight.normal_()
    layer.quant = "nf4"
    layer.quantise_on(CPU)
    x, add_to = torch.randn(2, 50, 1024, dtype=dtype), torch.randn(100, 64, dtype=dtype)

    def outputs():
        return layer.base(x), layer.add_base_forward(x.flatten(0, 1), layer.weight, add_to.clone())

    expected = outputs()
    layer.decode_by("dequantised")
    torch.testing.assert_close(outputs(), expected, rtol=0, atol=0)


def test_what_sampling_may_borrow_stays_within_the_memory_limit(monkeypatch):
    monkeypatch.setattr(memory, "resident_bytes", lambda: 3 * 10**9)
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 8 * 10**9)
    run = SimpleNamespace(config=Config(), device=CPU, world_size=1)
    for limit_gb, expected in ((None, 8e9), (4, 4 * memory.GB - 3e9), (64, 8e9)):
        vars(run.config)["memory"] = memory.Memory(limit_gb)
        assert memory.free_bytes(run) == expected


def test_a_layer_that_counts_as_merged_needs_no_more_memory_to_stay_dequantised(llama):
    model = our_model(llama, nf4=True)
    up, down = model.blocks[0].mlp.linears()[-2:]
    with contextlib.ExitStack() as undo:
        _decoding._spare_dequantising(SimpleNamespace(model=model, device=CPU, dtype=torch.float32), {up}, 0, undo)
        assert (up.in_decoding, down.in_decoding) == ("dequantised", None)
    assert up.in_decoding is None


def test_a_run_keeps_dequantised_weights_only_while_it_samples_and_only_in_free_memory(talker, monkeypatch):
    flags = [*task_flags("grpo"), "--model.name", talker, "--quant.type", "nf4", "--max-steps", 2, "--split.val", 0]
    flags += ["--grpo.passes", 1]
    once = counting(monkeypatch, "dequantise")
    roomy = train_here(*flags, "--output-dir", "roomy")
    assert len(once) == 2 * 2 * 7  # rollouts, layers, and linears in each
    once.clear()
    monkeypatch.setattr(_decoding, "free_bytes", lambda run: 0)
    tight = train_here(*flags, "--output-dir", "tight")
    assert not once
    for name in ("reward", "grad_norm", "entropy"):
        np.testing.assert_allclose(curve(tight, name), curve(roomy, name), rtol=1e-4)


# --- CUDA graphs. Here a replay runs the recorded Python again, on the recording's own tensors ---


HOOKED = """
from loratrain.plugins import Plugin

class Hooked(Plugin):
    def on_model(self, run, model):
        model.blocks[0].register_forward_hook(lambda *inputs: None)
"""


@pytest.fixture
def recordings(monkeypatch):
    made = []
    monkeypatch.setattr(_replay, "record", lambda work, pool: made.append(work) or work)
    monkeypatch.setattr(_tokens, "PASSES", 6)
    monkeypatch.setattr(_tokens, "FEW_ROWS", 2)
    return made


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "phi4", "ministral3-sliding", "lfm2"])
@pytest.mark.parametrize("size", [1, 3])
def test_replayed_passes_have_the_usual_logits(models, recordings, name, size):
    model, prompts = our_model(models(name)).eval(), prompts_in_groups(size)
    limits = [3 + 7 * number % 17 for number in range(len(prompts))]
    _, expected, passes = decoded(model, model.shape, prompts, limits, at_a_time=3 * size)
    replayer = _tokens.TokenReplayer(model, torch.float32, pytest.fail)
    assert_close(decoded(replayer, model.shape, prompts, limits, at_a_time=3 * size)[1], expected)
    assert len(recordings) < len(passes) / 2
    assert bool(recordings) == (name != "lfm2")  # which has states


def test_a_run_samples_the_same_from_graphs_and_gives_up_one_that_disagrees(talker, recordings, monkeypatch, capsys):
    flags = [*task_flags("grpo"), "--model.name", talker, "--max-steps", 3, "--split.val", 0]
    plain = train_here(*flags, "--output-dir", "plain")
    monkeypatch.setattr(_decoding, "GRAPH_DEVICE", "cpu")
    assert curve(train_here(*flags, "--output-dir", "graphs"), "reward") == curve(plain, "reward")
    assert recordings

    recordings.clear()
    Path("hooked.py").write_text(HOOKED)
    train_here(*flags, "--plugins", "hooked.py", "--output-dir", "hooked")
    with monkeypatch.context() as declining:
        declining.setattr(Attention, "can_be_replayed", lambda self: False)
        train_here(*flags, "--max-steps", 1, "--output-dir", "declined")
    assert not recordings

    replay = _tokens.Recording.replay
    monkeypatch.setattr(_tokens.Recording, "replay", lambda *inputs: replay(*inputs).roll(1, 1))
    run = train_here(*flags, "--output-dir", "wrong")
    assert curve(run, "reward") == curve(plain, "reward")
    assert result(run)["chosen"]["sampling_graphs"] is False
    assert capsys.readouterr().err.count("a CUDA graph failed its check: its output is off") == 1


# --- Sharded weights ---


@pytest.mark.slow
def test_shards_are_gathered_once_for_a_rollout_if_every_rank_has_the_room(talker, tmp_path):
    zero3 = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    (tmp_path / "zero3.json").write_text(json.dumps(zero3))
    flags = [*task_flags("grpo", tmp_path), "--model.name", talker, "--quant.type", "nf4", "--max-steps", 3]
    backends = {"fsdp": ["--backend", "fsdp"], "zero3": ["--backend", "deepspeed", "--deepspeed.config", "zero3.json"]}
    rooms = {"roomy": [], "tight": ["--gathers.tight"]}
    plans = [
        [*flags, *backend, "--plugins", ROOT / "tests/gathers.py", *room, "--output-dir", tmp_path / f"{name}-{kind}"]
        for name, backend in backends.items()
        for kind, room in rooms.items()
    ]
    many_runs(2, tmp_path, plans)
    alone = train_here(*flags)
    for name in backends:
        roomy, tight = (result(tmp_path / f"{name}-{kind}") for kind in rooms)
        assert roomy["gathering_passes"] == roomy["rollouts"] > 0
        assert tight["gathering_passes"] > 3 * tight["rollouts"]
        assert not roomy["whole_after_rollout"]
        for kind in rooms:
            np.testing.assert_allclose(curve(tmp_path / f"{name}-{kind}", "grad_norm"), curve(alone, "grad_norm"), 1e-4)
