"""The choices that test_pairwise.py combines, the pairs that are refused, and cases in which all other pairs meet."""

import functools
import itertools
import random

import gguf_models

FAMILIES = ["llama", *gguf_models.FIRST[1:-1], "mistral", "neox"]  # the last through the transformers plugin
MIXTURES_OF_EXPERTS = ["mixtral", "granitemoe", "qwen3_moe-normalised", "qwen3_5_moe-square", "gpt_oss-rounded"]
MIXTURES_OF_EXPERTS += ["gemma4-everything"]
RECURRENT = ["qwen3_5-square", "qwen3_5_moe-square", "lfm2"]
TASKS = {  # the task, and its further flags
    "sft": ("sft", ""),
    "pretrain": ("pretrain", ""),
    "dpo": ("dpo", ""),
    "orpo": ("dpo", "--dpo.loss orpo"),
    "kto": ("kto", ""),
    "distill": ("distill", ""),
    "classification": ("classification", ""),
    "regression": ("regression", ""),
    "reward": ("reward", ""),
    "grpo": ("grpo", ""),
    "gspo": ("grpo", "--grpo.loss gspo --grpo.passes 1 --grpo.minibatches 2"),
    "tools": ("grpo", "--grpo.tool-turns 2 --grpo.tool-workers 1 --grpo.max-tokens 60"),
    "ppo": ("ppo", "--ppo.passes 1 --ppo.minibatches 2"),
    "own": ("distill", "--distill.answers student --distill.max-tokens 6 --distill.loss jsd"),
}
SAMPLING = ["grpo", "gspo", "tools", "ppo", "own"]
WITH_A_HEAD = ["classification", "regression", "reward"]

# The first value of each is the cheapest.
CHOICES = {
    "task": list(TASKS),
    "family": FAMILIES,
    "ranks": [1, 2, 3],
    "backend": ["ddp", "fsdp", "zero1", "zero2", "zero3"],
    "quant": ["none", "nf4", "fp4", "int8"],
    "precision": ["fp32", "bf16", "fp16"],
    "weights": ["lora", "dora", "plus", "full"],
    "optimizer": ["adamw", "muon", "adamw8bit"],
    "kernels": ["torch", "reference", "triton"],
    "export": ["adapter", "model", "gguf", "gguf-adapter"],
    "dropout": [False, True],
    "checkpointed": [False, True],
    "tiled": [False, True],
    "split": [False, True],
    "extended": [False, True],
    "compiled": [False, True],
    "mixed": [False, True],
    "stream": [False, True],
    "resume": [False, True],
}
# With these, a run equals one plain process.
PROMISED = {"precision": ["fp32"], "dropout": [False], "stream": [False], "optimizer": ["adamw", "muon"]}
PROMISED["task"] = [task for task in TASKS if task not in SAMPLING]


def each(one, name, values, reason):
    return [(one | {name: value}, reason) for value in values]


CANT_SPLIT = "--context-parallel 2 can't split rows"
REFUSED = [
    *each({"weights": "full"}, "quant", CHOICES["quant"][1:], "so none can be quantised"),
    *each({"weights": "dora"}, "family", MIXTURES_OF_EXPERTS, "--lora.dora"),
    *each({"export": "gguf-adapter"}, "weights", ["dora", "full"], "--export.gguf adapter"),
    *each({"export": "gguf"}, "task", WITH_A_HEAD, "--export.gguf is for models that write text"),
    *each({"export": "gguf-adapter"}, "task", WITH_A_HEAD, "--export.gguf is for models that write text"),
    *each({"family": "neox"}, "export", ["gguf", "gguf-adapter"], "--export.gguf can't write"),
    *each({"family": "neox"}, "task", ["distill", "own"], "needs the head of a built-in family"),
    *each({"split": True}, "ranks", [1, 3], "--context-parallel 2 must divide the number of ranks"),
    *each({"split": True}, "task", SAMPLING, CANT_SPLIT),
    *each({"split": True}, "family", [*RECURRENT, "neox"], CANT_SPLIT),
    *each({"split": True}, "backend", ["zero1", "zero2", "zero3"], CANT_SPLIT),
    *each({"extended": True}, "family", ["gpt2", "phi3-longrope", "gemma4-everything"], "rope-factor can't extend"),
]
_REFUSED_PAIRS = {frozenset(pair.items()) for pair, _ in REFUSED}


def pairs_of(case):
    return set(map(frozenset, itertools.combinations(case.items(), 2)))


def is_allowed(case):
    """For a part of a case too."""
    needs = {"ranks": 2} if case.get("split") else {}
    return not pairs_of(needs | case) & _REFUSED_PAIRS


def is_promised(case):
    return all(case[name] in values for name, values in PROMISED.items())


def all_pairs(choices):
    items = [(name, value) for name, values in choices.items() for value in values]
    pairs = (dict(pair) for pair in itertools.combinations(items, 2))
    return {frozenset(pair.items()) for pair in pairs if len(pair) == 2 and is_allowed(pair)}


def covering(choices, wanted):
    """Greedily: a case starts from a pair that has not met. Each other choice meets most new pairs, or costs least."""
    chance, cases, unmet = random.Random(0), [], set(wanted)

    def gain(case, name, value):
        return sum(frozenset([item, (name, value)]) in unmet for item in case.items())

    starts = sorted(map(sorted, wanted), key=repr)
    chance.shuffle(starts)
    starts.sort(key=lambda pair: -len(choices[pair[0][0]]) * len(choices[pair[1][0]]))  # the scarcest first
    for start in starts:
        if frozenset(start) not in unmet:
            continue
        case = dict(start)
        for name in [name for name in choices if name not in case]:
            allowed = [value for value in choices[name] if is_allowed(case | {name: value})]
            case[name] = max(allowed, key=functools.partial(gain, case, name))
        cases.append({name: case[name] for name in CHOICES})
        unmet -= pairs_of(case)
    return cases


@functools.cache
def cases():
    """All pairs meet. Those that are promised the same curve meet in such a case, except a task and a family."""
    promised = CHOICES | PROMISED
    first = covering(promised, {pair for pair in all_pairs(promised) if dict(pair).keys() != {"task", "family"}})
    return first + covering(CHOICES, all_pairs(CHOICES).difference(*map(pairs_of, first)))
