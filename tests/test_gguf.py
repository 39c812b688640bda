"""--export.gguf without llama.cpp: what is refused, and how gguf/ lives in a run folder."""

import errno
import importlib.util
import json
import os
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from stored_formats import variant

from loratrain import InputError, RunError, families
from loratrain.families._tower import WithTower
from loratrain.families.llama import Llama
from loratrain.plugins.export import _formats
from loratrain.pretrained.gguf import writer
from loratrain.pretrained.gguf.architectures import converter_for
from loratrain.pretrained.gguf.keys import Unsupported

import gguf_models
import helpers
from helpers import ROOT, command, train_here
from objectives import task_flags


def converter(name, **changes):
    settings = gguf_models.CONFIGS[name]().to_dict() | changes
    return converter_for(settings, families.read_architecture(settings, name))


def tensors(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def files(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.fixture
def quick(tiny):
    return [*tiny, "--max-steps", 1, "--batch-size", 2, "--split.val", 0, "--without", "report"]


@pytest.fixture
def path_with(monkeypatch):
    """Makes the PATH a folder with only these shell scripts."""

    def make(**programs):
        Path("bin").mkdir()
        for name, script in programs.items():
            Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
            Path("bin", name).chmod(0o755)
        monkeypatch.setenv("PATH", str(Path("bin").absolute()))

    return make


# --- Which models ----------------------------------------------------------------------------------


def test_every_built_in_family_is_among_the_models_that_llama_cpp_is_tried_with():
    def text_type(name):
        return gguf_models.CONFIGS[name]().get_text_config().model_type

    built_in = {kind: family for kind, family in families.FAMILIES.items() if "loratrain.families" in family.__module__}
    towers = {kind for kind, family in built_in.items() if issubclass(family, WithTower)}
    assert set(map(text_type, gguf_models.FIRST)) == built_in.keys() - towers
    assert {gguf_models.CONFIGS[name]().model_type for name in gguf_models.FIRST + gguf_models.OTHERS} >= towers


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*-shape.json")), ids=lambda path: path.name)
def test_released_configs_are_taken(path):
    settings = json.loads(path.read_text())
    shape = families.read_architecture(settings, path.name)
    assert converter_for(settings, shape).metadata()["context_length"] == shape.max_positions


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
SLIDING, FULL = "sliding_attention", "full_attention"


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("gemma3", {}, "layer_types .* one full layer ends each 6"),
        ("gemma4-31b", {}, r"no place for its model\.layers\.0\.self_attn\.q_proj\.bias"),
        (
            "gemma4-everything",
            {"layer_types": [FULL, SLIDING, SLIDING, FULL], "per_layer_config": {}},
            "a sliding and then a full one",
        ),
        ("gpt_oss", {}, "swiglu_limit = 0.5, and llama.cpp assumes 7"),
        ("gpt_oss-rounded", {"layer_types": [FULL, SLIDING]}, "layer_types"),
        ("lfm2-biased", {}, "no place for its .*conv.bias"),
        ("olmo3", {}, "sliding layers have a rope_theta of their own"),
        ("olmo3-wide", {}, "head_dim"),
        ("qwen2", {"rope_parameters": helpers.LLAMA3_ROPE}, "its RoPE is llama3"),
        ("qwen3", {"rope_parameters": YARN | {"truncate": False}}, "YaRN with its own"),
        ("qwen3_moe", {}, "only some of its layers have experts"),
        ("qwen3_moe-normalised", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_5", {}, "linear_key_head_dim and linear_value_head_dim differ"),
        ("qwen3_5-text-one-key-head", {}, "layer_types"),
        ("smollm3", {}, "no_rope_layers"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(name, changes, reason):
    with pytest.raises(Unsupported, match=reason):
        converter(name, **changes)


def test_a_window_that_llama_cpp_lacks_becomes_the_context():
    with_window = converter("mistral")
    assert with_window.metadata()["context_length"] == 24
    assert "the GGUF's context is the window's 24 tokens, and not 1,024" in with_window.notices()[0]
    assert converter("mistral", sliding_window=None).notices() == []


@pytest.mark.parametrize(
    ("name", "notice"),
    [
        ("phi3-longrope", "give it -c 256"),
        ("qwen3-yarn", "Ollama leaves out"),
        ("gpt_oss-released-rope", "rounds the ends"),
    ],
)
def test_a_rope_that_is_served_otherwise_gets_a_notice(name, notice):
    (only,) = converter(name).notices()
    assert notice in only


def test_a_plugins_family_does_not_get_the_converter_of_the_one_that_it_replaces():
    with mock.patch.dict(families.FAMILIES), pytest.raises(Unsupported, match="plugin file that has no GGUF converter"):
        families.register(type("Mine", (Llama,), {"model_type": "llama"}))
        converter("llama")


# --- Before training -------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("q8", "q8: no such type. Did you mean q8_0?"),
        ("q4_k_m", "q4_k_m needs llama-quantize, which is not on the PATH"),
        ("adapter --lora.r 0", "there is no adapter, only a whole model. Ask for the merged model"),
        ("adapter --lora.tokens <x>", "trained token rows.* merged model"),
        ("adapter --lora.full-modules norm", r"whole modules \(model.norm\).* merged model"),
        ("f16 --plugins transformers", r"\(llama\) comes from transformers.*--export.what model"),
    ],
)
def test_it_is_refused_before_training(quick, flags, message, path_with):
    path_with()
    with pytest.raises(InputError, match=message):
        train_here(*quick, "--export.gguf", *flags.split())
    assert not Path("run/config.yaml").exists()


def test_the_missing_package_is_named(quick, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "gguf" else find(name, *rest))
    with pytest.raises(InputError, match=r'--export.gguf needs gguf.*pip install -e ".\[gguf\]"'):
        train_here(*quick, "--export.gguf", "f16")


def test_a_classifier_is_refused(quick, tmp_path):
    with pytest.raises(InputError, match="is for models that write text"):
        train_here(*quick, *task_flags("classification", tmp_path), "--export.gguf", "f16")


def test_a_width_that_llama_quantize_would_fail_on_is_refused(path_with, capsys):
    path_with(**{"llama-quantize": "exit 1"})
    with pytest.raises(InputError, match=r"q4_k_m needs .* a multiple of 32, and this one's is 8"):
        command(capsys, "merge", ROOT / "tests/format-1/model", "--output-dir", "out", "--export.gguf", "q4_k_m")


def test_merge_refuses_an_adapter_on_tied_tables_before_it_writes(llama, capsys):
    adapter = helpers.save_adapter(llama, Path("adapter"), target_modules=["embed_tokens"])
    with pytest.raises(InputError, match=r"model\.embed_tokens, since the embedding and the head are tied"):
        command(capsys, "merge", adapter, "--output-dir", "out", "--export.gguf", "adapter")
    assert not Path("out").exists()


# --- The folder ------------------------------------------------------------------------------------


def test_the_folder_through_a_runs_life(quick, capsys):
    run = train_here(*quick)
    folder = run / "gguf"
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    (folder / "model-q8_0.gguf").write_text("mine too")

    train_here(*quick, "--export.gguf", "Q8_0")
    said = capsys.readouterr().out
    assert "Exporting again" in said
    assert f"llama-cli -m {folder}/model-q8_0.gguf\n  ollama create run -f {folder}/Modelfile" in said
    assert helpers.curve(run, "step") == [1]
    assert (folder / "notes.txt").read_text() == "mine"
    assert (run / "earlier-1/gguf/model-q8_0.gguf").read_text() == "mine too"
    assert (folder / "Modelfile").read_text().startswith("FROM ./model-q8_0.gguf\n")

    with (folder / "Modelfile").open("a") as file:
        file.write("PARAMETER top_k 5\n")
    train_here(*quick, "--export.gguf", "q8_0")
    assert "Nothing to do" in capsys.readouterr().out

    said = command(capsys, "merge", run, "--export.gguf", "f32", "adapter")
    assert f"--lora {folder}/adapter.gguf" in said
    assert "top_k 5" in (run / "earlier-2/gguf/Modelfile").read_text()
    assert {"model-q8_0.gguf", "model-f32.gguf", "adapter.gguf", "notes.txt"} < set(files(folder))
    merged = load_file(run / "model/model.safetensors")["model.layers.1.mlp.down_proj.weight"]
    assert np.array_equal(tensors(folder / "model-f32.gguf")["blk.1.ffn_down.weight"].data, merged.numpy())

    whole = (folder / "model-q8_0.gguf").read_bytes()
    os.truncate(folder / "model-q8_0.gguf", 1000)
    train_here(*quick, "--export.gguf", "q8_0")
    assert (folder / "model-q8_0.gguf").read_bytes() == whole

    train_here(*quick, "--max-steps", 2, "--export.gguf", "adapter")
    assert files(folder) == ["adapter.gguf", "chat_template.jinja", "loratrain.json", "notes.txt"]  # none of step 1
    assert "For Ollama, add a type of the merged model" in capsys.readouterr().out
    train_here(*quick, "--max-steps", 3)
    assert not folder.exists()


def test_a_failure_keeps_the_adapter_and_leaves_no_stale_or_partial_file(quick, path_with, capsys):
    path_with(**{"llama-quantize": 'echo half > "$2"; echo "out of memory"; exit 3'})
    run = train_here(*quick, "--export.gguf", "f16")
    with pytest.raises(RunError, match=r"with status 3: out of memory .*adapter is complete"):
        train_here(*quick, "--max-steps", 2, "--export.gguf", "f16", "q4_k_m")
    assert json.loads((run / "adapter/loratrain.json").read_text())["metrics"]["step"] == 2
    assert not list(run.glob("*gguf*"))
    train_here(*quick, "--max-steps", 2, "--export.gguf", "f16")
    assert helpers.curve(run, "step") == [1, 2]
    assert (run / "gguf/model-f16.gguf").exists()


def test_a_full_disk_is_said_to_have_cost_only_the_gguf(quick, monkeypatch):
    monkeypatch.setattr(writer, "_encoded", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(RunError, match=r"No GGUF was written: The disk is full.*adapter is complete"):
        train_here(*quick, "--export.gguf", "f16")
    assert not list(Path("run").glob("*gguf*"))


def test_a_modelfile_that_was_set_aside_is_written_again(quick):
    run = train_here(*quick, "--export.gguf", "f16")
    (run / "gguf/Modelfile").write_text("mine")
    train_here(*quick, "--export.gguf", "adapter")
    assert (run / "earlier-1/gguf/Modelfile").read_text() == "mine"
    train_here(*quick, "--export.gguf", "f16")
    assert (run / "gguf/Modelfile").exists()


def test_types_that_are_merged_into_different_bases_do_not_share_the_folder(quick, llama, capsys):
    run = train_here(*quick, "--quant.type", "nf4", "--export.gguf", "f32")
    other = variant(llama, Path("other"), lambda weights: {key: values / 2 for key, values in weights.items()})
    for file_type, base in {"f16": llama, "bf16": other}.items():
        command(capsys, "merge", run, "--quant.type", "none", "--model.name", base, "--export.gguf", file_type)
        assert [file.name for file in run.glob("gguf/*.gguf")] == [f"model-{file_type}.gguf"]


def test_merge_converts_a_run_that_trained_all_weights(quick, capsys):
    run = train_here(*quick, "--lora.r", 0)
    before = helpers.contents(run / "model")
    command(capsys, "merge", run, "--export.gguf", "f32")
    assert helpers.contents(run / "model") == before
    trained = load_file(run / "model/model.safetensors")["model.norm.weight"]
    assert np.array_equal(tensors(run / "gguf/model-f32.gguf")["output_norm.weight"].data, trained.numpy())
    train_here(*quick, "--lora.r", 0, "--export.gguf", "f32")
    assert "Nothing to do" in capsys.readouterr().out
    with mock.patch.dict(_formats.FORMATS, own=lambda folder, result: (folder / str(result.adapter)).touch()):
        command(capsys, "merge", run, "--export.gguf", "f32", "--export.formats", "own")
    assert files(run / "own") == ["None", "loratrain.json"]


def test_a_plugins_own_format_named_gguf_keeps_working(quick):
    code = "from loratrain.plugins.export import register_format\n\n@register_format('gguf')\n"
    Path("own.py").write_text(code + "def write(folder, result):\n    (folder / 'own.gguf').write_text('own')\n")
    flags = [*quick, "--plugins", "./own.py"]
    with mock.patch.dict(_formats.FORMATS):
        with pytest.raises(InputError, match="would both write gguf/"):
            train_here(*flags, "--export.formats", "gguf", "--export.gguf", "f16")
        run = train_here(*flags, "--export.formats", "gguf")
        assert files(run / "gguf") == ["loratrain.json", "own.gguf"]
        train_here(*flags, "--export.gguf", "f16")
        assert files(run / "gguf") == ["Modelfile", "loratrain.json", "model-f16.gguf", "own.gguf"]
        train_here(*flags, "--export.formats", "gguf")
        assert files(run / "gguf") == ["loratrain.json", "own.gguf"]


@pytest.mark.soak
def test_two_ranks_write_it_once_and_refuse_it_once(quick):
    done = helpers.torchrun(2, ROOT / "train.py", *quick, "--export.gguf", "adapter", "--lora.tokens", "<x>")
    assert done.returncode != 0
    assert done.stdout.count("trained token rows") == 1
    done = helpers.torchrun(2, ROOT / "train.py", *quick, "--backend", "fsdp", "--export.gguf", "f32", "adapter")
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("ollama create") == 1
    trained = helpers.adapter_weights("run")["base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"]
    assert np.array_equal(tensors("run/gguf/adapter.gguf")["blk.0.ffn_up.weight.lora_a"].data, trained.numpy())


# --- The writer ------------------------------------------------------------------------------------


def write(values, file_type, path="file.gguf"):
    shapes = {name: tensor.shape for name, tensor in values.items()}
    writer.write_file(Path(path), gguf.GGUFWriter(None, "llama"), shapes, values.items(), file_type)


@pytest.mark.parametrize("file_type", ["f32", "f16", "bf16", "q8_0"])
def test_pieces_give_the_bytes_that_the_package_makes_of_a_whole_tensor(file_type, monkeypatch):
    monkeypatch.setattr(writer, "PIECE_VALUES", 200)
    values = {"norm": torch.randn(7), "stack": torch.randn(3, 18, 64)[:, ::2], "odd": torch.randn(5, 40)}
    values["blk.0.ffn_gate_inp.weight"] = torch.randn(4, 64)
    write(values, file_type)
    written = tensors("file.gguf")
    odd = "f16" if file_type == "q8_0" else file_type
    assert [tensor.tensor_type.name.lower() for tensor in written.values()] == ["f32", file_type, odd, "f32"]
    for name, tensor in written.items():
        assert tensor.data.tobytes() == gguf.quantize(values[name].numpy().copy(), tensor.tensor_type).tobytes()


@pytest.mark.parametrize(
    ("value", "file_type", "message"),
    [(7e4, "f16", "too large for f16"), (1e7, "q8_0", "too large for q8_0"), (torch.nan, "bf16", "not finite")],
)
def test_values_that_a_type_cannot_hold_are_an_error(value, file_type, message):
    with pytest.raises(RunError, match=f"weight has values that are {message}"):
        write({"weight": torch.full((2, 32), value)}, file_type)
