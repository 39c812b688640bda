"""PPO and GRPO, against plain computations over transformers."""

import copy
import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from loratrain import InputError, checkpoint
from loratrain.plugins.tasks._on_policy import OnPolicy

from helpers import (
    MISHAP,
    adapter_weights,
    assert_same_run,
    command,
    curve,
    result,
    save_adapter,
    saved_steps,
    their_model,
    tiny_tokenizer,
    train_here,
    write_rows,
)
from objectives import REWARD, minibatches_of, pairs, prompts, task_flags

BOTH = pytest.mark.parametrize("task", ["grpo", "ppo"])


@pytest.fixture
def flags(talker, task):
    return [*task_flags(task), "--model.name", talker, "--output-dir", "run"]


@pytest.fixture
def sampled(monkeypatch):
    """The answers of each rollout and each validation, with their prompts."""
    found, sample = [], OnPolicy.sample

    def recording(self, run, asked, seed):
        samples = yield from sample(self, run, asked, seed)
        found.append(list(zip(asked, samples, strict=True)))
        return samples

    monkeypatch.setattr(OnPolicy, "sample", recording)
    return found


def read(model, value_head, sample, temperature):
    tokens, first = torch.tensor(sample.tokens).long(), int(sample.trained.argmax())
    output = model(tokens[None], output_hidden_states=True)
    log_probs = (output.logits[0, first - 1 : -1] / temperature).log_softmax(-1)
    return log_probs.gather(1, tokens[first:, None])[:, 0], output.hidden_states[-1][0, first - 1 : -1] @ value_head


def plain_gae(rewards, values, gamma, lam):
    """The definition: a discounted sum of the later one-step errors."""
    errors = [r + gamma * after - value for r, value, after in zip(rewards, values, [*values[1:], 0], strict=True)]
    return torch.tensor([sum((gamma * lam) ** k * e for k, e in enumerate(errors[t:])) for t in range(len(errors))])


@pytest.mark.parametrize(("task", "minibatches"), [("grpo", 1), ("ppo", 1), ("ppo", 2)])
def test_advantages_losses_and_gradients_equal_a_plain_computation(
    task, minibatches, flags, talker, sampled, tmp_path, monkeypatch
):
    steps = minibatches_of(monkeypatch)
    flags += [f"--{task}.minibatches", minibatches]
    temperature, clip, kl, gamma, lam = 0.8, 0.05, 0.3, 0.9, 0.8
    adapter = save_adapter(talker, tmp_path / "sft")
    flags += ["--model.adapter", adapter, "--split.val", 0, "--max-steps", 6 * minibatches]
    flags += ["--optim.schedule", "constant"]
    flags += [f"{task}.{key}={value}" for key, value in {"temperature": temperature, "clip": clip, "kl": kl}.items()]
    flags += [f"ppo.gamma={gamma}", f"ppo.lam={lam}", "ppo.value_clip=0.02"] * (task == "ppo")
    run = train_here(*flags, "--optim.warmup", 0, "--optim.lr", 1e-3, "--micro-tokens", 120, "--lora.dropout", 0.1)

    model = peft.PeftModel.from_pretrained(their_model(talker), adapter, is_trainable=True).eval()
    start, value_head = copy.deepcopy(model), torch.zeros(64, requires_grad=True)
    weights = [value_head, *(weight for weight in model.parameters() if weight.requires_grad)]
    optimizer, losses, norms = torch.optim.AdamW(weights, 1e-3, weight_decay=0), [], []
    exec(REWARD, scope := {})
    for rollout in sampled:
        samples, rewards = [sample for _, sample in rollout], []
        for prompt, sample in rollout:
            answer = sample.tokens[len(prompt.tokens) :].tolist()
            assert len(answer) == 12 or answer[-1] % 10 == 1 or answer[-1] == 3
            text = tiny_tokenizer().decode(answer[:-1] if answer[-1] % 10 == 1 or answer[-1] == 3 else answer)
            rewards.append(scope["reward"](text, prompt.row["columns"]["wanted"]))
        with torch.no_grad():
            old, values = zip(*(read(model, value_head, sample, temperature) for sample in samples), strict=True)
            reference = [read(start, value_head, sample, temperature)[0] for sample in samples]
        advantages = []
        for n, reward in enumerate(rewards):
            group = torch.tensor(rewards[n // 3 * 3 :][:3])
            earned = (-kl * (old[n] - reference[n])).tolist()
            earned[-1] += reward
            relative = ((reward - group.mean()) / (group.std() + 1e-4)).expand(len(earned))
            advantages.append(relative if task == "grpo" else plain_gae(earned, values[n].tolist(), gamma, lam))
        old, values, reference, advantages = map(torch.cat, (old, values, reference, advantages))
        returns = advantages + values
        if task == "ppo":
            advantages = (advantages - advantages.mean()) / advantages.std(correction=0)
        answer_of = torch.cat([torch.full([x.trained.sum()], n) for n, x in enumerate(samples)])  # each token's
        for _ in range(2 * minibatches):
            own = torch.isin(answer_of, torch.tensor(steps[len(losses)])) if minibatches > 1 else slice(None)
            new, said = map(torch.cat, zip(*(read(model, value_head, x, temperature) for x in samples), strict=True))
            ratio = (new - old).exp()
            loss = -torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)[own].mean()
            if task == "grpo":
                loss += kl * ((reference - new).exp() - (reference - new) - 1).mean()
            else:
                near = values + (said - values).clamp(-0.02, 0.02)
                loss += 0.1 * 0.5 * torch.max((said - returns) ** 2, (near - returns) ** 2)[own].mean()
            optimizer.zero_grad()
            loss.backward()
            losses.append(loss.item())
            norms.append(torch.nn.utils.clip_grad_norm_(weights, 1.0).item())
            optimizer.step()

    assert curve(run, "loss") == pytest.approx(losses, rel=1e-4, abs=1e-5)
    assert curve(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert curve(run, "reward")[-1] == pytest.approx(np.mean(rewards))
    assert curve(run, "ratio")[:: 2 * minibatches] == pytest.approx([1, 1, 1], abs=1e-6)
    assert curve(run, "kl")[0] == pytest.approx(0, abs=1e-7)
    assert abs(curve(run, "kl")[2 * minibatches]) > 1e-3
    assert min(curve(run, "clipped")[2 * minibatches - 1 :: 2 * minibatches]) > 0
    assert len({len(sample.tokens) - len(prompt.tokens) for prompt, sample in sampled[0]}) > 3


@pytest.mark.parametrize("task", ["grpo"])
def test_answers_are_drawn_from_the_policy(flags, talker, sampled):
    flags += ["--data.path", write_rows("one.jsonl", prompts(1)), "--split.val", 0, "--max-steps", 1]
    train_here(*flags, "--grpo.samples", 3000, "--grpo.max-tokens", 1, "--grpo.temperature", 0.5, "grpo.at_a_time=999")
    prompt = torch.tensor(sampled[0][0][0].tokens).long()
    expected = (their_model(talker)(prompt[None]).logits[0, -1] / 0.5).softmax(0).detach().numpy()
    shares = np.bincount([sample.tokens[-1] for _, sample in sampled[0]], minlength=400) / 3000
    assert np.abs(shares - expected).max() < 0.025 < expected.max() / 2


@BOTH
@pytest.mark.parametrize("stop", [4, 5])  # between a rollout's two steps, and before a rollout
def test_a_resume_is_bit_identical(flags, stop):
    flags += ["--max-steps", 8, "--micro-tokens", 1, "--plugins", MISHAP]
    assert result(train_here(*flags, "--mishap.step", stop))["step"] == stop - 1
    assert_same_run(train_here(*flags), train_here(*flags, "--output-dir", "unbroken"))


@BOTH
def test_a_stop_does_not_wait_for_the_sampling(flags):
    run = train_here(*flags, "--split.val", 0, "--plugins", MISHAP, "--mishap.step", 2, "--mishap.in-validation")
    assert (result(run)["status"], saved_steps(run)) == ("preempted", [2])
    assert_same_run(
        train_here(*flags, "--split.val", 0), train_here(*flags, "--split.val", 0, "--output-dir", "unbroken")
    )


@BOTH
@pytest.mark.parametrize(
    ("fault", "message"),
    [("1 / 0", r"reward.py, line 4: ZeroDivisionError"), ("float('nan')", "gave nan for"), ("exit()", "SystemExit")],
)
def test_a_failing_reward_leaves_a_checkpoint_to_go_on_from(flags, fault, message):
    flags += ["--split.val", 0]
    sound = "calls = []\ndef reward(completion):\n    calls.append(1)\n    return len(completion)"
    Path("reward.py").write_text(f"{sound} if len(calls) < 20 else {fault}")
    with pytest.raises(InputError, match=message):
        train_here(*flags)
    assert checkpoint.read_state(checkpoint.listed(Path("run"))[2])["step"] == 2
    Path("reward.py").write_text(f"{sound}  # mended\n")
    assert_same_run(train_here(*flags), train_here(*flags, "--output-dir", "unbroken"))


@BOTH
def test_a_reward_that_fails_in_a_validation_loses_no_step_and_flags_may_change(task, flags):
    Path("reward.py").write_text(
        "n = []\ndef reward(messages):\n    n.append(messages.pop())\n    return 1 / (30 - len(n))"
    )
    with pytest.raises(InputError, match="ZeroDivisionError"):
        train_here(*flags, "--max-steps", 3, f"--{task}.kl", 0)
    assert saved_steps("run") == [3]
    assert len(curve(train_here(*flags, "--max-steps", 4), "loss")) == 4


@pytest.mark.parametrize("task", ["grpo"])
def test_what_a_reward_function_is_given(flags):
    one = curve(train_here(*flags), "reward")
    Path("lists.py").write_text(
        "def count(prompts, completions, wanted, **others):\n"
        "    assert prompts[0][0].isdigit() and others['messages'][0][0]['role'] == 'user'\n"
        "    return [text.count(letter) for text, letter in zip(completions, wanted)]\n"
        "def length(completion, row, spare=4):\n"
        "    assert set(row) == {'prompt', 'wanted'}\n"
        "    return len(completion) % 3 / spare\n"
        "def lacking(completion, answer): ...\n"
    )
    assert curve(train_here(*flags, "--fresh", "--grpo.reward", "lists.py:count", "lists.py:length"), "reward") == one
    with pytest.raises(InputError, match=r"takes answer, which the row of .* lacks. It can take: prompt, wanted"):
        train_here(*flags, "--fresh", "--grpo.reward", "lists.py:lacking")
    with pytest.raises(InputError, match="There is no reward"):
        train_here(*flags, "--fresh", "--grpo.reward")


@pytest.mark.parametrize("task", ["ppo"])
@pytest.mark.parametrize("kind", ["reward", "regression"])
def test_the_reward_comes_from_a_model_trained_here(flags, llama, sampled, kind):
    scored = [{"prompt": row["prompt"], "response": row["chosen"], "size": n % 3} for n, row in enumerate(pairs(24))]
    rows = ["--data.path", write_rows("scored.jsonl", scored)] * (kind == "regression")
    judge = train_here(*task_flags(kind), *rows, "--model.name", llama, "--output-dir", "judge")
    train_here(*flags, "--ppo.reward", judge, "--max-steps", 1, "--split.val", 0)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
    theirs, tokenizer = peft.PeftModel.from_pretrained(base, judge / "adapter").eval(), tiny_tokenizer()
    for prompt, sample in sampled[0]:
        answer = sample.tokens[len(prompt.tokens) :].tolist()
        reply = {"role": "assistant", "content": tokenizer.decode(answer[: -1 if sample.row["ended"] else None])}
        tokens = tokenizer.apply_chat_template([*prompt.row["messages"], reply], return_tensors="pt")
        assert sample.row["reward"] == pytest.approx(theirs(**tokens).logits.item(), abs=1e-4)
        assert sample.row["reward"] != 0
    with pytest.raises(InputError, match="gives no single score"):
        train_here(*flags, "--ppo.reward", llama, "--fresh")


@BOTH
def test_it_learns_and_the_export_is_a_plain_language_model(task, flags, talker, capsys):
    Path("reward.py").write_text("def reward(completion_ids):\n    return completion_ids[0] < 100\n")
    val = write_rows("val.jsonl", prompts(80)[24:])
    flags += ["--data.val-path", val, "--max-steps", 30, "--batch-size", 8, "--optim.lr", 0.01, "--export.what", "both"]
    run = train_here(*flags, f"--{task}.max-tokens", 2, f"--{task}.samples", 8)
    before, after = curve(run, "val_reward")
    assert after > before + 0.3
    assert json.loads(command(capsys, "eval", run, "--data.path", val))["reward"] == pytest.approx(after, abs=0.02)
    assert all("lora_" in key for key in adapter_weights(run))
    merged, report = transformers.AutoModelForCausalLM.from_pretrained(run / "model", output_loading_info=True)
    assert not any(report.values())
    tokens, adapted = torch.arange(20)[None], peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter")
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits, atol=1e-3, rtol=1e-3)
    command(capsys, "generate", checkpoint.listed(run)[30], "--prompt", "cat", "--max-tokens", 2)
