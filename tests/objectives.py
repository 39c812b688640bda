"""Rows and flags for short runs of each objective."""

import random
from pathlib import Path

from helpers import WORDS, save_model, write_rows

REWARD = """
def reward(completion, wanted):
    return completion.count(wanted) + len(completion) % 3 / 4
"""


def sentence(chance, *lengths):
    return " ".join(chance.choices(WORDS, k=chance.choice(lengths)))


def pairs(count):
    chance = random.Random(0)
    prompts = ["the small red cat " + sentence(chance, 1, 5, 30) for _ in range(count)]
    return [
        {"prompt": prompt, "chosen": "yes " + sentence(chance, 1, 9), "rejected": "no " + sentence(chance, 2, 25)}
        for prompt in prompts
    ]


def feedback(count):
    """For KTO: one side of each pair."""
    return [
        {"prompt": pair["prompt"], "completion": pair["chosen" if n % 5 < 3 else "rejected"], "label": n % 5 < 3}
        for n, pair in enumerate(pairs(count))
    ]


def labelled(count):
    """The last word tells the class, and the number."""
    chance, kinds = random.Random(0), ["tree", "cat", "house"]
    texts = [(sentence(chance, 2, 6, 40), chance.choice(kinds)) for _ in range(count)]
    return [{"text": f"{text} {kind}", "label": kind, "size": kinds.index(kind) / 2} for text, kind in texts]


def prompts(count):
    chance = random.Random(0)
    return [{"prompt": f"{n} {sentence(chance, 1, 4, 12)}", "wanted": chance.choice("aeo")} for n in range(count)]


def teacher_in(folder):
    if not (folder / "teacher").exists():
        save_model("llama3", folder / "teacher")
    return folder / "teacher"


def task_flags(task, folder=Path(), count=24):
    """For a model that ends its answers often, see the `talker` fixture."""
    rows = {"dpo": pairs, "kto": feedback, "reward": pairs, "grpo": prompts, "ppo": prompts}.get(task, labelled)(count)
    flags = ["--task", task, "--data.path", write_rows(folder / f"{task}.jsonl", rows), "--split.val", 0.2]
    if task in ("grpo", "ppo"):
        (folder / "reward.py").write_text(REWARD)
        flags += [f"--{task}.reward", folder / "reward.py", f"--{task}.max-tokens", 12, f"--{task}.samples", 3]
        flags += [f"--{task}.passes", 2]
    if task == "distill":
        flags += ["--distill.teacher", teacher_in(folder)]
    flags += ["--data.columns.label", "size"] * (task == "regression")
    return [*flags, "--batch-size", 4, "--max-steps", 5, "--lora.r", 4, "--optim.lr", 3e-3]


def minibatches_of(monkeypatch):
    """A list that gets, for each step of GRPO or PPO, the numbers of its answers within their rollout."""
    from loratrain.data import sequences_of
    from loratrain.plugins.tasks._on_policy import OnPolicy

    steps, minibatch = [], OnPolicy.minibatch

    def recording(self, run, rollout):
        step = minibatch(self, run, rollout)
        answers = [answer.tokens.tolist() for answer in sequences_of(rollout.examples)]
        steps.append(sorted(answers.index(answer.tokens.tolist()) for answer in sequences_of(step.examples)))
        return step

    monkeypatch.setattr(OnPolicy, "minibatch", recording)
    return steps
