"""DPO, against TRL."""

import json
import math
from pathlib import Path

import pytest
import torch

from loratrain import InputError, data
from loratrain.launch.bench import trl_peer
from loratrain.launch.bench.speed import for_trl
from loratrain.plugins.tasks import _reference_cache

from helpers import (
    MISHAP,
    assert_same_run,
    chat,
    command,
    curve,
    exchange,
    our_model,
    prepared,
    result,
    same_environment,
    save_adapter,
    train_here,
    write_rows,
)
from objectives import pairs, task_flags


@pytest.fixture
def flags(llama):
    return [*task_flags("dpo"), "--model.name", llama, "--output-dir", "run"]


def test_losses_and_gradient_norms_equal_trls_from_an_sft_adapter(flags, llama, tmp_path):
    adapter = save_adapter(llama, tmp_path / "sft")
    flags += ["--model.adapter", adapter, "--data.no-shuffle", "--split.val", 0, "--max-steps", 6]
    run = train_here(*flags, "--optim.schedule", "constant", "--optim.warmup", 0, "--optim.lr", 1e-3)
    job = {"model": str(llama), "adapter": str(adapter), "rows": list(map(for_trl, prepared(*flags).train))}
    job |= {"steps": 6, "lr": 1e-3, "batch_size": 4, "micro_batch": 2}
    Path("job.json").write_text(json.dumps(job | dict.fromkeys(("padding_free", "checkpointing", "precompute"), False)))
    with same_environment(), pytest.MonkeyPatch.context() as patch:
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            patch.delenv(name, raising=False)
        trl_peer.main(Path("job.json"))
    theirs = json.loads(Path("job.result").read_text())
    assert curve(run, "loss")[0] == pytest.approx(math.log(2), abs=1e-7)
    assert abs(curve(run, "loss")[-1] - math.log(2)) > 0.01
    assert curve(run, "loss") == pytest.approx(theirs["losses"], rel=1e-4)
    assert curve(run, "grad_norm") == pytest.approx(theirs["grad_norms"], rel=1e-4)


@pytest.mark.parametrize("model", ["llama", "mistral", "gpt2"])
def test_a_pairs_prompt_is_computed_once(models, flags, model):
    examples = list(prepared(*flags).train)[:3]
    shared, apart = data.pack(examples, share_prefix=True), data.pack(examples)
    prompts = sum(int(example.trained.argmax()) - 1 for example in examples)
    assert len(shared.tokens) <= len(apart.tokens) - prompts
    network = our_model(models(model))
    torch.testing.assert_close(network(shared), network(apart), atol=1e-4, rtol=1e-4)
    assert shared.owners.tolist() == apart.owners.tolist()


@pytest.mark.parametrize("trained", [["--lora.full-modules", "norm", "--lora.dropout", 0.1], ["--lora.r", 0]])
def test_the_reference_is_computed_once_also_across_a_resume(flags, monkeypatch, trained):
    computed, model_outputs = [], _reference_cache.model_outputs

    def recording(run, step, policy):
        computed.extend(step.examples)
        return model_outputs(run, step, policy)

    monkeypatch.setattr(_reference_cache, "model_outputs", recording)
    flags += [*trained, "--max-steps", 12, "--eval-every", 4, "--plugins", MISHAP]
    assert result(train_here(*flags, "--mishap.step", 8, "--micro-tokens", 1))["status"] == "preempted"
    run = train_here(*flags, "--micro-tokens", 1)
    assert len(computed) == 24
    assert curve(run, "val_loss")[0] == pytest.approx(math.log(2), abs=1e-7)
    assert curve(run, "val_accuracy")[-1] > 0.5
    assert curve(run, "val_margin")[-1] > 0.3
    assert_same_run(run, train_here(*flags, "--micro-tokens", 1, "--output-dir", "unbroken"))


def test_a_changed_starting_adapter_is_refused_at_a_resume(flags, llama, tmp_path):
    flags += ["--model.adapter", save_adapter(llama, tmp_path / "sft")]
    train_here(*flags)
    save_adapter(llama, tmp_path / "sft", init_lora_weights="gaussian")
    with pytest.raises(InputError, match="began from another"):
        train_here(*flags, "--max-steps", 7)
    assert curve(train_here(*flags, "--fresh"), "loss")[0] == pytest.approx(math.log(2), abs=1e-7)


@pytest.mark.parametrize("start", ["adapter", "base", "all weights"])
def test_eval_measures_from_where_the_run_started(flags, llama, tmp_path, capsys, start):
    more = {"adapter": ["--model.adapter", save_adapter(llama, tmp_path / "sft")], "all weights": ["--lora.r", 0]}
    val = write_rows("val.jsonl", pairs(30)[24:])
    run = train_here(*flags, *more.get(start, []), "--data.val-path", val)
    found = json.loads(command(capsys, "eval", run, "--data.path", val))
    assert found["margin"] == pytest.approx(curve(run, "val_margin")[-1], abs=1e-4)
    assert found["margin"] > 0.05
    if start == "adapter":
        last = run / "checkpoints" / "step-000005"
        assert json.loads(command(capsys, "eval", last, "--task", "dpo", "--data.path", val)) == found


def test_pairs_as_text_or_chats_with_the_prompt_given_or_implicit(llama, capsys):
    good, bad = chat("cat", "yes")["messages"], chat("cat", "no")["messages"]
    rows = [
        {"prompt": "cat", "chosen": "yes", "rejected": "no"},
        {"prompt": good[:1], "chosen": good[1:], "rejected": bad[1:]},
        {"chosen": good, "rejected": bad},
        {"chosen": "the cat runs", "rejected": "the cat sleeps"},
        {"prompt": "dog", "chosen": "yes", "rejected": ""},
        {"prompt": "dog", "chosen": "yes", "rejected": "yes"},
    ]
    flags = ["--task", "dpo", "--model.name", llama, "--data.path", write_rows("rows.jsonl", rows), "--split.val", 0]
    shown = command(capsys, "preview", *flags)
    assert shown.count(f"{exchange('cat', 'yes')}\n--- against\n{exchange('cat', 'no')}") == 3
    assert "<s>the cat⟦ runs</s>⟧\n--- against\n<s>the cat⟦ sleeps</s>⟧" in shown
    assert exchange("dog", "") in shown
    assert "1 dropped: chosen and rejected are the same" in command(capsys, "prepare", *flags)
    with pytest.raises(InputError, match=r"line 1: found no chosen response"):
        prepared(*flags, "--data.path", write_rows("rows.jsonl", [chat("cat", "yes")]))
