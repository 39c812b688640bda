"""A plugin's optimizer trains by its own rates and resumes exactly, or is refused before training."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from loratrain import InputError
from loratrain.checkpoint.format import path_of, read_state

from helpers import (
    MISHAP,
    ROOT,
    adapter_weights,
    assert_same_run,
    contents,
    curve,
    many_runs,
    result,
    saved_steps,
    torchrun,
    train_here,
    uneven_chats,
    words,
    write_rows,
)

LION = ROOT / "examples" / "lion.py"
ACCURACY = ROOT / "examples" / "token_accuracy.py"
OPTIMIZERS = ROOT / "tests" / "optimizers.py"
GRADIENTS = ROOT / "tests" / "gradients.py"
BACKENDS = {
    "ddp": [],
    "fsdp": ["--backend", "fsdp"],
    "zero1": ["--backend", "deepspeed", "--deepspeed.stage", 1],
    "zero2": ["--backend", "deepspeed"],
    "zero3": ["--backend", "deepspeed", "--deepspeed.stage", 3],
}
PER_ELEMENT = ["SGD", "RMSprop", "NAdam", "Adagrad", "Hoarder"]
OTHERS = ["Factored", "Counting", *(["Muon"] if hasattr(torch.optim, "Muon") else [])]
STOP = ["--mishap.step", 4]  # in the fourth step, which is dropped if it has passes left


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("optimizers")


@pytest.fixture(scope="module")
def flags(folder, llama):
    rows = write_rows(folder / "rows.jsonl", uneven_chats(20))
    common = ["--model.name", llama, "--data.path", rows, "--plugins", MISHAP, "--without", "report", "memory"]
    common += ["--lora.r", 3, "--lora.targets", "q_proj", "down_proj", "--data.max-length", 48, "--micro-tokens", 60]
    common += ["--batch-size", 4, "--max-steps", 5, "--split.val", 0.15, "--optim.lr", 1e-2, "--export.what", "adapter"]
    return lambda name, *more: [*common, "--output-dir", folder / name, *more]


def using(kind):
    return ["--plugins", OPTIMIZERS, "--optimizers.kind", kind]


def plugin(name, body):
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    Path(f"{name}.py").write_text(f"import torch\nfrom loratrain.plugins import Plugin\nclass Mine(Plugin):\n{lines}")
    return ["--plugins", f"{name}.py"]


def assert_close_run(run, expected, tolerance=1e-4, names=("loss", "grad_norm", "val_loss")):
    for name in names:
        assert curve(run, name) == pytest.approx(curve(expected, name), rel=tolerance), name


# --- On one rank


def test_lion_is_its_formula_and_resumes_exactly(flags):
    spy = plugin(
        "spy",
        "def on_gradients(self, run):\n"
        "    gradients = run.get_gradients()\n"
        "    weights = dict(zip(gradients, run.get_weights(list(gradients))))\n"
        "    torch.save([weights, gradients], f'{run.step}.pt')",
    )
    lion = ["--plugins", LION, "--optim.weight-decay", 0.5, "--optim.clip", 0]
    run = train_here(*flags("lion-spied", *lion, *spy))
    weights = torch.load("0.pt")[0]
    momenta = dict.fromkeys(weights, 0.0)
    for step, rate in enumerate(curve(run, "lr")[:-1]):
        for name, grad in torch.load(f"{step}.pt")[1].items():
            weights[name] = weights[name] - rate * ((0.9 * momenta[name] + 0.1 * grad).sign() + 0.5 * weights[name])
            momenta[name] = 0.99 * momenta[name] + 0.01 * grad
    torch.testing.assert_close(torch.load("4.pt")[0], weights, atol=1e-6, rtol=0)

    assert saved_steps(train_here(*flags("lion-broken", *lion, *STOP))) == [3]
    assert_same_run(train_here(*flags("lion-broken", *lion)), run)
    assert len(LION.read_text().splitlines()) < 40


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind in ("Hoarder", "Adafactor") else pytest.param(kind, marks=pytest.mark.slow)
        for kind in [*PER_ELEMENT, *OTHERS, "Adafactor", "Adam", "Adadelta", "Adamax", "ASGD", "RAdam", "Rprop"]
    ],
)
def test_any_optimizer_resumes_exactly(flags, kind):
    unbroken = train_here(*flags(f"{kind}-unbroken", *using(kind)))
    for stop in (["--mishap.step", 1], STOP):  # first with no state yet
        assert result(train_here(*flags(f"{kind}-broken", *using(kind), *stop)))["status"] == "preempted"
    assert_same_run(train_here(*flags(f"{kind}-broken", *using(kind))), unbroken)


def test_the_plugin_in_the_guide_trains(flags):
    guide = (ROOT / "docs/add-an-optimizer.md").read_text()
    Path("sgd.py").write_text(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1])
    run = train_here(*flags("guide", "--plugins", "sgd.py", "--max-steps", 1))
    assert read_state(path_of(run, 1))["optimizer"]["class"] == "SGD"


def test_the_schedule_multiplies_each_groups_own_rate_and_idle_flags_get_a_notice(flags, capsys):
    own = plugin(
        "own",
        "def build_optimizer(self, run, weights):\n"
        "    first, *rest = weights.values()\n"
        "    groups = [{'params': rest}, {'params': [first], 'lr': 4.0}]\n"
        "    self.optimizer = torch.optim.SGD(groups, 1e-3, momentum=run.config.optim.beta1)\n"
        "    return self.optimizer\n"
        "def on_step(self, run, metrics): return {'second': self.optimizer.param_groups[1]['lr']}",
    )
    given = ["--optim.schedule", "linear", "--optim.warmup", 0, "--optim.beta1", 0.5, "--optim.eps", 1]
    run = train_here(*flags("rates", *own, *given))
    assert curve(run, "second") == pytest.approx([4, 3.2, 2.4, 1.6, 0.8])
    assert curve(run, "lr") == pytest.approx([1e-3, 8e-4, 6e-4, 4e-4, 2e-4])
    notices = [line.split()[1] for line in capsys.readouterr().out.splitlines() if "has no effect" in line]
    assert notices == ["--optim.lr", "--optim.eps"]


def test_a_released_plugin_that_steers_the_rate_still_does(flags):
    steering = plugin(
        "steering",
        "def on_optimizer(self, run, optimizer):\n"
        "    def triple(optimizer, *rest): optimizer.param_groups[0]['lr'] *= 3\n"
        "    self.optimizer = optimizer\n"
        "    self.idle = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)\n"
        "    optimizer.register_step_pre_hook(triple)\n"
        "def on_step(self, run, metrics):\n"
        "    run.config.optim.lr /= 2\n"
        "    return {'used': self.optimizer.param_groups[0]['lr']}",
    )
    run = train_here(*flags("steering", *steering, "--optim.schedule", "constant", "--max-steps", 3))
    assert curve(run, "used") == pytest.approx([3e-2, 1.5e-2, 0.75e-2])
    state = read_state(path_of(run, 3))
    released = json.loads((ROOT / "tests/format-1/run/checkpoints/step-000002/checkpoint.json").read_text())
    assert [*state, "checksum"] == list(released)
    assert state["fingerprints"].keys() == released["fingerprints"].keys()
    keys = load_file(path_of(run, 3) / "optimizer-00000.safetensors")
    assert {key.rpartition(".")[2] for key in keys} == {"exp_avg", "exp_avg_sq"}


def test_resuming_with_another_optimizer_is_refused(flags, capsys):
    run = train_here(*flags("other", *using("RMSprop"), "--max-steps", 1))
    before = contents(run)
    built_in = [([], "the built-in AdamW"), (["--optim.type", "muon"], "the built-in Muon")]
    for other, now in (*built_in, (["--plugins", LION], "that of the plugin lion")):
        with pytest.raises(InputError, match=f"optimizer differs: it was that of the plugin optimizers.*now {now}"):
            train_here(*flags("other", *other))
    assert contents(run) == before
    with pytest.raises(InputError, match="optimizer differs: it was RMSprop, and is now SGD"):
        train_here(*flags("other", *using("SGD")))
    with pytest.raises(InputError, match="optimizer differs: it kept no grad_avg"):
        train_here(*flags("other", *using("RMSprop"), "--optimizers.options", '{"centered": true}'))
    assert "notice: --optimizers.options was" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "message"),
    [("LBFGS", "needs a closure"), ("Opaque", "keeps a object as 'projector'"), ("Wrapper", "holds another optimizer")],
)
def test_an_optimizer_that_cannot_work_is_refused_by_name(flags, kind, message):
    with pytest.raises(InputError, match=f"The optimizer {kind} {message}"):
        train_here(*flags(kind, *using(kind)))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [("list(weights.values())[1:]", "leaves out"), ("[*weights.values(), torch.ones(1)]", "was not given")],
)
def test_an_optimizer_must_hold_just_the_weights(flags, tensors, message):
    partial = plugin("partial", f"def build_optimizer(self, run, weights): return torch.optim.SGD({tensors})")
    with pytest.raises(InputError, match=f"plugin partial .*{message}"):
        train_here(*flags("partial", *partial))


# --- The examples on two ranks, in one launch

BEST = ["--plugins", ACCURACY, "export_best", "--export-best.metric", "val_token_accuracy", "--eval-every", 1]
BEST += ["--optim.lr", 0.03, "--optim.schedule", "constant", "--max-steps", 8]
BEST += ["--lora.r", 16, "--split.val", 0.4]


@pytest.fixture(scope="module")
def examples_on_two_ranks(folder, flags):
    lion = ["--plugins", LION, "--lora.dropout", 0.1, *BACKENDS["fsdp"]]
    runs = [flags("2-lion", *lion), flags("2-lion-broken", *lion, *STOP), flags("2-lion-broken", *lion)]
    runs += [flags("2-best", *BEST, *BACKENDS["fsdp"])]
    runs += [flags(f"2-gradients-{name}", "--plugins", GRADIENTS, *BACKENDS[name]) for name in ("ddp", "fsdp")]
    return many_runs(2, folder, runs)


def test_lion_resumes_exactly_under_fsdp(folder, examples_on_two_ranks):
    assert "Resuming from" in examples_on_two_ranks
    assert_same_run(folder / "2-lion-broken", folder / "2-lion")


def test_a_metric_of_ones_own_chooses_the_best_checkpoint_on_one_rank_and_on_two(folder, flags, examples_on_two_ranks):
    alone = train_here(*flags("best", *BEST))
    accuracies = curve(alone, "val_token_accuracy")
    best = accuracies.index(max(accuracies[1:]), 1)
    assert len(set(accuracies)) > 2
    assert best < 8, "or the last step would be exported anyway"
    for run in (alone, folder / "2-best"):
        assert curve(run, "val_token_accuracy") == accuracies
        assert result(run)["exported_step"] == best
        saved = load_file(path_of(run, best) / "adapter_model.safetensors")
        torch.testing.assert_close(adapter_weights(run), saved, atol=0, rtol=0)


@pytest.fixture(scope="module")
def changed_gradients(flags):
    plain = train_here(*flags("plain", "--max-steps", 1))
    run = train_here(*flags("gradients", "--plugins", GRADIENTS))
    assert curve(run, "seen")[0] == pytest.approx(curve(plain, "grad_norm")[0], rel=1e-5)
    assert curve(run, "left") == pytest.approx(curve(run, "grad_norm"), rel=1e-5)
    assert max(curve(run, "seen")) > 1, "clipping must be at work"
    return run


@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_gradients_are_read_and_changed_whole(folder, examples_on_two_ranks, changed_gradients, backend):
    assert_close_run(folder / f"2-gradients-{backend}", changed_gradients, names=("seen", "grad_norm", "loss"))


@pytest.mark.slow
def test_in_fp16_the_gradients_are_shown_at_their_true_scale(flags, changed_gradients):
    run = train_here(*flags("gradients-fp16", "--plugins", GRADIENTS, "--precision", "fp16", "--max-steps", 1))
    for name in ("seen", "grad_norm"):
        assert curve(run, name) == pytest.approx(curve(changed_gradients, name)[:1], rel=2e-2)


# --- Under each backend

SAME_LAYOUT = [(kind, "fsdp") for kind in [*PER_ELEMENT, *OTHERS]]
SAME_LAYOUT += [(kind, backend) for kind in PER_ELEMENT for backend in ("zero2", "zero3")]
SAME_LAYOUT.remove(("Hoarder", "zero3"))  # it is refused
SAME_LAYOUT += [("Hoarder", "zero1"), ("Adafactor", "ddp")]
# Saved on 2 ranks under the first backend, and resumed on 3 under the second.
MOVES = [("NAdam", "fsdp", "zero3"), ("Adagrad", "zero3", "zero2"), ("Hoarder", "zero2", "fsdp")]
MOVES += [("SGD", "ddp", "zero2"), ("Factored", "ddp", "fsdp"), ("Factored", "fsdp", "ddp")]
TOLERANCES = {"Muon": 2e-2}  # it multiplies in bf16


@pytest.fixture(scope="module")
def under_each_backend(folder, flags):
    runs = []
    for kind, backend in SAME_LAYOUT:
        for name, stop in (("unbroken", []), ("broken", STOP), ("broken", [])):
            runs.append(flags(f"2-{kind}-{backend}-{name}", *using(kind), *BACKENDS[backend], *stop))
    runs += [flags("-".join(move), *using(move[0]), *BACKENDS[move[1]], *STOP) for move in MOVES]
    runs += [flags(f"2-gradients-{x}", "--plugins", GRADIENTS, *BACKENDS[x]) for x in ("zero1", "zero2", "zero3")]
    many_runs(2, folder, runs)
    many_runs(3, folder, [flags("-".join(move), *using(move[0]), *BACKENDS[move[2]]) for move in MOVES])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "backend"), SAME_LAYOUT)
def test_on_two_ranks_it_resumes_exactly_and_equals_one_process(folder, flags, under_each_backend, kind, backend):
    unbroken = folder / f"2-{kind}-{backend}-unbroken"
    assert_same_run(folder / f"2-{kind}-{backend}-broken", unbroken)
    assert_close_run(unbroken, train_here(*flags(f"{kind}-unbroken", *using(kind))), TOLERANCES.get(kind, 1e-4))


@pytest.mark.slow
@pytest.mark.parametrize("move", MOVES, ids="-".join)
def test_it_goes_on_under_another_backend_on_more_ranks(folder, flags, under_each_backend, move):
    kind = move[0]
    alone = train_here(*flags(f"{kind}-unbroken", *using(kind)))
    assert_close_run(folder / "-".join(move), alone, TOLERANCES.get(kind, 1e-4))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["zero1", "zero2", "zero3"])
def test_gradients_are_read_and_changed_whole_under_deepspeed(folder, under_each_backend, changed_gradients, backend):
    assert_close_run(folder / f"2-gradients-{backend}", changed_gradients, names=("seen", "grad_norm", "loss"))


REFUSALS = """
import json, runpy, sys
train = runpy.run_path(sys.argv[1])
from loratrain import InputError
store = train["meet"]()
for flags in json.loads(sys.argv[2]):
    try:
        train["Trainer"](train["join"](train["parse"](flags), store))()
    except InputError as error:
        if store.add(flags[-1], 1) == 1:
            print(f"refused {flags[-1]}: {error}", flush=True)
"""


@pytest.mark.slow
def test_what_a_backend_cannot_do_is_refused_by_name(flags):
    Path("refusals.py").write_text(REFUSALS)
    Path("offload.json").write_text('{"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}')
    cases = {
        "The optimizer Adafactor does not treat each element alone": [*using("Adafactor"), *BACKENDS["zero3"]],
        "The optimizer Counting ": [*using("Counting"), *BACKENDS["zero2"]],
        "The optimizer Hoarder changes its gain": [*using("Hoarder"), *BACKENDS["zero3"]],
        "The optimizer Local computes or keeps something else": [*using("Local"), *BACKENDS["fsdp"]],
        "The optimizer Adafactor fails when tried on FSDP's DTensors": [*using("Adafactor"), *BACKENDS["fsdp"]],
        "A plugin has on_gradients": ["--plugins", GRADIENTS, *BACKENDS["zero2"], "--deepspeed.config", "offload.json"],
    }
    if "Muon" in OTHERS:
        cases["The optimizer Muon fails on DeepSpeed's flat slices"] = [*using("Muon"), *BACKENDS["zero2"]]
    plan = [words(flags(f"refused-{n}", *more, "--notes", n)) for n, more in enumerate(cases.values())]
    done = torchrun(2, "refusals.py", ROOT / "train.py", json.dumps(plan))
    for number, message in enumerate(cases):
        assert f"refused {number}: {message}" in done.stdout, done.stdout
    assert "step 1/" not in done.stdout
