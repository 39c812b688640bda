"""The plan for long rows, and `loratrain plan`, which makes it with no weights and no card."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from loratrain import InputError, train, tuning
from loratrain.arguments import parse
from loratrain.launch.bench import trace
from loratrain.launch.plan import answer, command, timing, weightless
from loratrain.launch.plan.cards import CUDA_CONTEXT_BYTES
from loratrain.launch.plan.settings import PlanConfig
from loratrain.plugins import _setup, memory
from loratrain.plugins.memory._plan import Plan

from helpers import chat, result, same_environment, shape_file, train_here, words, write_rows

GB = 1e9


def cut_down(name="llama-3.1-8b", **changes):
    settings = json.loads(Path(shape_file(name)).read_text())
    text = settings.get("text_config", settings)
    text.update({"num_hidden_layers": 4, "vocab_size": 32000} | changes)
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][: text["num_hidden_layers"]]
    Path("shape.json").write_text(json.dumps(settings))
    return "shape.json"


def set_up(*flags):
    config = parse(words(flags), "loratrain plan", PlanConfig)
    return weightless.set_up(config), config


def planned(*flags):
    run, config = set_up(*flags)
    with run.cleanup:
        return answer.answer(run, config)


@pytest.fixture
def qlora():
    """Flags for 8 layers of Llama-3.1-8B on 8 GB."""
    return ["--model.name", cut_down(num_hidden_layers=8), "--quant.type", "nf4", "--card-gb", 8]


def settings_of(found):
    return Plan(*(found["chosen"][name] for name in Plan._fields))


# --- What auto chooses ---


def test_longer_rows_get_checkpointing_then_tiles_then_offloading_and_no_more_than_it_takes(qlora):
    lengths = (2000, 6000, 20000, 38000)
    short, checkpointed, tiled, offloaded = (settings_of(planned(*qlora, "--data.max-length", n)) for n in lengths)
    assert short[1:] == (0, 0, 0)
    assert 0 < checkpointed.checkpoint_layers < 8
    assert checkpointed[2:] == (0, 0)
    assert (bool(tiled.tile_tokens), tiled.offloaded_layers) == (True, 0)
    assert 0 < offloaded.offloaded_layers < 8

    for length, plan, setting in zip(
        lengths[1:], (checkpointed, tiled, offloaded), ("checkpoint_layers",) * 2 + ("offloaded_layers",), strict=True
    ):
        need, limits = answer.need_and_limits(*set_up(*qlora, "--data.max-length", length))
        assert need.fits(plan, limits)
        assert not need.fits(plan._replace(**{setting: getattr(plan, setting) - 1}), limits)


def test_no_tiles_are_named_for_rows_that_are_shorter_than_any(qlora):
    flags = [*qlora, "--data.max-length", 1000, "--memory.limit-gb"]
    refused = planned(*flags, 1)
    tightest = planned(*flags, (refused["peak_bytes"] + 1) / GB)
    assert (refused["fits"], tightest["fits"]) == (False, True)
    for plan in map(settings_of, (refused, tightest)):
        assert (plan.tile_tokens, bool(plan.offloaded_layers)) == (0, True)


def test_what_the_user_has_set_stays(qlora):
    long = [*qlora, "--data.max-length", 12000]
    assert settings_of(planned(*long, "--tile-tokens", 3000, "--micro-tokens", 777))[::2] == (777, 3000)
    assert settings_of(planned(*long, "--tile-tokens", 0)).tile_tokens == 0
    assert settings_of(planned(*long, "--offload-activations"))[1:] == (8, 0, 8)
    assert settings_of(planned(*long, "--offload-activations", "--checkpoint-layers", 3))[1::2] == (3, 3)


@pytest.mark.parametrize("flags", ["", "--task dpo", "--task grpo", "--host-gb 4", "--card t4 --tile-tokens 0"])
def test_the_longest_row_fits_and_one_a_little_longer_does_not(qlora, flags):
    flags = [*qlora, *flags.split(), "--data.max-length"]
    longest = planned(*flags, 100_000)["longest_row"]["tokens"]
    assert planned(*flags, longest)["fits"]
    assert not planned(*flags, round(1.03 * longest))["fits"]


def test_the_ranks_of_a_node_share_its_host(qlora):
    flags = [*qlora, "--data.max-length", 20000, "--offload-activations", "--memory.host-limit-gb", 2]
    found = planned(*flags)
    assert (found["fits"], found["host_bytes"]) == (True, 8 * 10 * 2**24)  # 20,000 x 8,192 bytes take 10 pieces
    shared = planned(*flags, "--ranks", 2)
    assert "1.34 GB of host memory" in shared["shortfall"]
    assert any("leaving out --offload-activations" in remedy for remedy in shared["remedies"])
    assert planned(*flags, "--ranks", 2, "--ranks-per-node", 1)["fits"]


def test_each_flag_that_a_refusal_names_lowers_the_peak(qlora):
    flags = [*qlora[:2], "--card-gb", 8, "--ranks", 2, "--data.max-length", 100_000, "--tile-tokens", 0]
    refused = planned(*flags, "--micro-tokens", 512)
    named = [re.split(r",| on ", remedy)[0] for remedy in refused["remedies"]]
    assert {"--tile-tokens auto", "--context-parallel 2", "--quant.type nf4"} <= set(named)
    assert "--micro-tokens auto" not in named  # a row goes alone anyway
    for remedy in named:
        assert planned(*flags, *remedy.split())["peak_bytes"] < refused["peak_bytes"], remedy


def test_fsdp_is_no_remedy_where_the_tables_are_most_of_the_model():
    refused = planned("--model.name", cut_down(vocab_size=256000), "--quant.type", "nf4", "--card-gb", 4)
    assert refused["longest_row"] is None
    assert refused["remedies"] == ["a device with more memory, or a smaller model"]


def test_shards_of_a_full_fine_tuning(qlora):
    flags = [*qlora[:2], "--lora.r", 0, "--ranks", 8]
    weights = 8 * 218_112_000 + 2 * 32000 * 4096 + 4096

    def bytes_per_weight(*more):
        parts = planned(*flags, *more)["bytes"]
        return (parts["base"] + parts["trained"]) / weights

    assert bytes_per_weight() == pytest.approx(16, rel=1e-3)
    assert bytes_per_weight("--backend", "deepspeed", "--deepspeed.stage", 1) == pytest.approx(10, rel=1e-3)
    assert bytes_per_weight("--backend", "deepspeed") == pytest.approx(6, rel=1e-3)
    assert 2 < bytes_per_weight("--backend", "fsdp") == bytes_per_weight("backend=deepspeed", "deepspeed.stage=3") < 4
    assert planned(*flags, "--backend", "fsdp", "--fsdp.cpu-offload")["host_bytes"] >= 2 * weights


# --- In training ---


@pytest.fixture
def long_rows(llama):
    rows = write_rows("long.jsonl", [chat("a", " cat" * 6000), *(chat("a", " dog" * n) for n in range(1, 9))])
    return ["--model.name", llama, "--data.path", rows, "--split.val", 0, "--data.max-length", 8000]


def chosen_in_training(flags, monkeypatch, card_gb=None):
    """Runs the set-up as far as the plan. With `card_gb`, torch says that there is such a card."""
    with same_environment(), monkeypatch.context() as patch:
        run = train.join(parse(words([*flags, "--without", "compile"])), train.meet())
        trainer = train.Trainer(run)
        trainer.plan()
        if card_gb:
            run.device, run.dtype = torch.device("cuda"), torch.bfloat16
            patch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
            patch.setattr(torch.cuda, "memory_reserved", lambda: 0)
            patch.setattr(torch.cuda, "mem_get_info", lambda: (int(card_gb * GB - CUDA_CONTEXT_BYTES), 0))
            patch.setattr(tuning.Tuner, "_failures", lambda *_: {})
        with run.cleanup:
            _setup.choose_compute(run, trainer.hook, trainer.network, None)
    return run.result["chosen"]


@pytest.fixture(autouse=True)
def nothing_resident(monkeypatch):
    monkeypatch.setattr(memory, "resident_bytes", lambda: 0)
    monkeypatch.setattr(answer, "resident_bytes", lambda: 0)


@pytest.mark.parametrize("card_gb", [None, 16])
def test_the_command_chooses_what_training_does(long_rows, monkeypatch, card_gb):
    machine = ["--card-gb", card_gb] if card_gb else ["--device", "cpu"]
    flags = [*long_rows, "--offload-activations"] if card_gb else long_rows
    for _ in range(3):
        found = planned(*flags, *machine)
        chosen = chosen_in_training(flags, monkeypatch, card_gb)
        assert found["chosen"] == {name: chosen[name] for name in found["chosen"]} | {
            "precision": "bf16" if card_gb else chosen["precision"]
        }
        assert found["peak_bytes"] == chosen["estimated_peak_bytes"]
        assert found["host_bytes"] == chosen.get("estimated_host_bytes", 0)
        if card_gb:
            break
        flags = [*flags, "--memory.limit-gb", (found["peak_bytes"] - 1) / GB]
    assert found["chosen"]["offloaded_layers" if card_gb else "tile_tokens"]


def test_the_length_that_a_refusal_names_is_accepted_and_a_resume_keeps_its_tiles(long_rows):
    flags = [*long_rows, "--memory.limit-gb", 0.215, "--output-dir", "run", "--batch-size", 1]
    with pytest.raises(InputError, match="the longest that fits") as refusal:
        train_here(*flags)
    flags += ["--data.max-length", re.search(r"--data\.max-length (\d+)", str(refusal.value))[1]]
    first = result(train_here(*flags, "--max-steps", 1))["chosen"]
    assert first["tile_tokens"]
    later = result(train_here(*flags, "--max-steps", 2, "--memory.limit-gb", 9))["chosen"]
    assert [later[name] for name in Plan._fields] == [first[name] for name in Plan._fields]
    assert (
        result(train_here(*flags, "--max-steps", 3, "memory.limit_gb=9", "tile_tokens=0"))["chosen"]["tile_tokens"] == 0
    )


def test_a_long_validation_row_counts(long_rows, chats, monkeypatch):
    flags = [*long_rows, "--data.path", chats, "--memory.limit-gb", 0.21]
    chosen_in_training(flags, monkeypatch)
    with pytest.raises(InputError, match="the longest that fits"):
        chosen_in_training([*flags, "--data.val-path", "long.jsonl"], monkeypatch)


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ("--offload-activations", "--offload-activations has no effect: on a CPU"),
        ("--offload-activations --checkpoint-layers 0", "--checkpoint-layers is 0"),
        ("--offload-activations --plugins transformers", "only the built-in families offload"),
        ("--tile-tokens 8 --plugins transformers", "--tile-tokens has no effect"),
        ("--memory.host-limit-gb 1", "--memory.host-limit-gb has no effect"),
    ],
)
def test_a_setting_without_effect_gets_a_notice(tiny, monkeypatch, capsys, flags, notice):
    chosen = chosen_in_training([*tiny, *flags.split()], monkeypatch)
    assert notice in capsys.readouterr().out
    assert [chosen[name] for name in Plan._fields[1:]] == [0, 0, 0]


def test_only_a_long_pass_is_kept_off_the_heap(long_rows, monkeypatch):
    sizes = []
    monkeypatch.setattr(memory, "map_tensors_from", sizes.append)
    monkeypatch.setattr(memory, "release_freed_memory", lambda: sizes.append("trim"))
    run = train_here(*long_rows, "--data.max-length", 2001, "--max-steps", 1, "precision=fp32", "checkpoint_layers=1")
    width = json.loads((long_rows[1] / "config.json").read_text())["hidden_size"]
    assert result(run)["step"] == 1
    assert sizes[:4] == [2000 * width * 4, "trim", "trim", memory.LARGEST_ON_HEAP]  # two blocks, then the short rows


# --- The command ---


def test_it_answers_in_words_and_with_an_exit_status(qlora, capsys):
    command.main(words([*qlora, "card_gb=80", "--max-steps", 10]), "loratrain plan")
    said = capsys.readouterr().out
    assert re.search(r"(?s)It fits.*Longest row.*--model\.rope-factor \d.*Estimated time.* for 10 steps", said)
    with pytest.raises(SystemExit) as stop:
        command.main(words([*qlora, "--data.max-length", 10**6, "--json"]), "loratrain plan")
    found = json.loads(capsys.readouterr().out)
    assert (stop.value.code, found["fits"]) == (3, False)
    assert sum(found["bytes"].values()) == pytest.approx(found["peak_bytes"], abs=6)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model.rope-factor 2", "262,144"),
        ("--without memory", "training won't make"),
        ("--card t4 --precision bf16", "has no bf16"),
        ("--batch-size 1 --data.max-length 64", "bound by launching"),
        ("--task dpo", "4,096 tokens in 2 sequences"),
    ],
)
def test_it_says_what_a_flag_does_to_the_answer(qlora, capsys, flags, expected):
    command.main(words([*qlora, *flags.split()]), "loratrain plan")
    assert expected in "".join(capsys.readouterr())


def test_a_step_takes_as_long_as_its_busiest_rank(qlora):
    one, three = (planned(*qlora, "--batch-size", 4, "--ranks", n)["time"]["step_seconds"] for n in (1, 3))
    assert three == pytest.approx(one / 2)


@pytest.mark.parametrize("task", ["pretrain", "ppo", "classification", "regression", "reward"])
def test_each_task_is_planned_from_a_folder_with_only_a_config(llama, task):
    Path("model").mkdir()
    Path("model/config.json").write_text((llama / "config.json").read_text())
    found = planned("--model.name", "model", "--task", task, "--data.max-length", 200)
    assert (found["fits"], found["row_tokens"]) == (True, 400 if task == "reward" else 200)
    assert bool(found["bytes"]["reserved"]) == (task == "ppo")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.path rows.jsonl", "Add --data.tokenizer"),
        ("--plugins transformers", "Only built-in families"),
        ("--ranks 3 --context-parallel 2", "must divide"),
        ("--card t4 --speed.attention flash", "Ampere"),
        ("--card-gb 0", "at least 1"),
        ("--memory.limit-gb 70", "more than the 7.5 GB"),
        ("--data.max-length 99999999", "at most"),
        ("--task grpo --data.max-length 100", "leaves no prompt"),
    ],
)
def test_bad_input(qlora, flags, message):
    with pytest.raises(InputError, match=message):
        planned(*qlora, *flags.split())


def test_the_flops_are_the_tracers():
    shape = cut_down(model_type="gemma3_text", sliding_window=512, sliding_window_pattern=2)
    run, _ = set_up("--model.name", shape, "--batch-size", 1)
    for checkpointed, tile in ((0, 0), (3, 4096)):
        bench = trace.Trace(shape, rows=1, tokens=8192, checkpoint_layers=checkpointed, tile_tokens=tile)
        work = trace.trace(bench)["work"]
        traced = (work["base products"]["ms"] + work["attention"]["ms"]) * bench.teraflops * 1e9
        flops = timing.step_flops(run, Plan(8192, checkpointed, tile), np.array([8192]))
        assert flops == pytest.approx(traced, rel=0.08)


# --- Against the tracer ---

GEMMA_4_E2B = {"hidden_size": 1536, "intermediate_size": 6144, "use_double_wide_mlp": True, "vocab_size": 32000}
GEMMA_4_E2B |= {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 256, "global_head_dim": 512}
GEMMA_4_E2B |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA_4_E2B |= {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 32000}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-3.1-8b", "qwen3-30b-a3b", "qwen3.5-0.8b", "gemma4"])
def test_the_plan_is_just_above_the_traced_peak_of_a_long_row(name):
    if name == "gemma4":
        shape = "shape.json"
        transformers.Gemma4TextConfig(**GEMMA_4_E2B).to_json_file(shape, use_diff=False)
    else:
        shape = cut_down(name, num_hidden_layers=3)
    tokens = 12288 if name == "qwen3.5-0.8b" else 49152  # each span of the delta rule takes long to trace
    for checkpointed, offloaded in ((1, 0), ("all", "all")):
        settings = {"checkpoint_layers": checkpointed, "offloaded_layers": offloaded, "tile_tokens": tokens // 3}
        figures = trace.trace(trace.Trace(shape, rows=1, tokens=tokens, quant="nf4", **settings))
        assert 0.98 < figures["planned_bytes"] / figures["peak_bytes"] < 1.15


@pytest.mark.slow
@pytest.mark.parametrize("tile_tokens", [0, 8192])
def test_the_plan_is_above_the_traced_peak_with_a_t4s_attention(tile_tokens):
    settings = {"attention": "sdpa", "precision": "fp16", "checkpoint_layers": "all", "tile_tokens": tile_tokens}
    figures = trace.trace(trace.Trace(cut_down(num_hidden_layers=3), rows=1, tokens=40000, quant="nf4", **settings))
    assert 1 < figures["planned_bytes"] / figures["peak_bytes"] < 1.2


@pytest.mark.slow
def test_offloading_saves_as_much_in_the_plan_as_in_the_trace():
    shape = cut_down(num_hidden_layers=6)
    kept, offloaded = (
        trace.trace(trace.Trace(shape, rows=1, tokens=8192, checkpoint_layers="all", offloaded_layers=count))
        for count in (0, 4)
    )
    saved = 3 * 8192 * 4096 * 2  # the last one to be offloaded stays on the card
    assert [kept[name] - offloaded[name] for name in ("planned_bytes", "peak_bytes")] == [saved, saved]


@pytest.mark.slow
def test_the_longest_row_is_traced_within_the_card(capsys):
    trace.main(words(["--model", cut_down(), "--quant", "nf4", "--longest-row-gb", 6, "--json"]), "trace")
    figures = json.loads(capsys.readouterr().out)
    assert figures["chosen"]["tile_tokens"]
    assert figures["host_bytes"] >= figures["chosen"]["offloaded_layers"] * figures["tokens"] * 8192 > 0
    assert 0.65 * 6 * GB < figures["peak_bytes"] < 0.9 * (6 * GB - CUDA_CONTEXT_BYTES)


@pytest.mark.parametrize(("card_gb", "tokens"), [(24, 120_000), (80, 500_000)])
def test_the_longest_qlora_row_at_8b(card_gb, tokens):
    flags = ["--model.name", shape_file("llama-3.1-8b"), "--quant.type", "nf4", "--card-gb", card_gb]
    assert planned(*flags)["longest_row"]["tokens"] > tokens


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tile-tokens -1", "at least 0"),
        ("--tile-tokens 1", "at most 1,024 tiles"),
        ("--offloaded-layers all", "Only checkpointed layers"),
        ("--longest-row-gb 0", "at least 1"),
        ("--longest-row-gb 24 --tokens 5", "chooses --tokens itself"),
        ("--longest-row-gb 2", "No row fits"),
    ],
)
def test_bad_input_to_a_trace(flags, message):
    with pytest.raises(InputError, match=message):
        trace.main(flags.split(), "trace")
