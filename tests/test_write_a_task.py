"""The guide's files and commands, run as they stand on the page."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from helpers import ROOT, command, curve, prepared, their_model, train_here, write_rows
from objectives import REWARD, pairs, prompts

PAGE = (ROOT / "docs" / "write-a-task.md").read_text()
PREVIEW_SIMPO, TRAIN_SIMPO, TRAIN_CISPO = map(shlex.split, re.findall(r"(?m)^\$ loratrain \w+ (.*)", PAGE))
SHORT = ["--split.val", 0.2, "--batch-size", 4, "--max-steps", 4, "--optim.lr", 3e-3, "--data.no-shuffle"]


@pytest.fixture(autouse=True)
def the_pages_files():
    for name, code in re.findall(r"(?s)`(\w+\.py)`:\n\n```python\n(.*?)```", PAGE):
        Path(name).write_text(code)
    write_rows("pairs.jsonl", pairs(24))
    write_rows("prompts.jsonl", prompts(24))
    Path("reward.py").write_text(REWARD)


def test_simpo_is_previewed_as_pairs(llama, capsys):
    assert "--- against" in command(capsys, "preview", *PREVIEW_SIMPO, "--model.name", llama)


def test_simpo_equals_a_plain_computation_at_any_pass_size(llama):
    flags = [*TRAIN_SIMPO, *SHORT, "--model.name", llama]
    run = train_here(*flags, "--output-dir", "run")
    model = their_model(llama)

    def reward(response):
        tokens = torch.tensor(response.tokens).long()[None]
        return -2.0 * model(tokens, labels=tokens.masked_fill(~torch.tensor(response.trained), -100)).loss

    first_pairs = [pair.sequences() for pair in list(prepared(*flags).train)[:4]]
    margins = torch.stack([reward(chosen) - reward(rejected) for chosen, rejected in first_pairs])
    assert curve(run, "loss")[0] == pytest.approx(-(margins - 1).sigmoid().log().mean().item(), rel=1e-4)
    assert curve(run, "accuracy")[0] == (margins > 0).float().mean().item()
    assert curve(run, "val_loss")[-1] < curve(run, "val_loss")[0]
    assert curve(run, "val_accuracy")

    one_by_one = train_here(*flags, "--micro-tokens", 1, "--output-dir", "one-by-one")
    assert curve(one_by_one, "loss") == pytest.approx(curve(run, "loss"), rel=1e-4)


def test_cispo_has_the_gradients_of_unclipped_grpo_until_it_caps_a_ratio(talker):
    flags = [*TRAIN_CISPO, *SHORT, "--model.name", talker, "--cispo.max-tokens", 6]
    grpo = [str(word).replace("./cispo.py", "grpo").replace("--cispo.", "--grpo.") for word in flags]
    expected = pytest.approx(curve(train_here(*grpo, "--grpo.clip", 99, "--output-dir", "grpo"), "grad_norm"), rel=1e-4)
    assert curve(train_here(*flags, "--cispo.cap", 100, "--output-dir", "same"), "grad_norm") == expected
    assert curve(train_here(*flags, "--cispo.cap", 1, "--output-dir", "capped"), "grad_norm") != expected
