"""Saved under each backend and number of ranks, and resumed under each other."""

import itertools

import pytest

from helpers import (
    MISHAP,
    assert_same_run,
    curve,
    many_runs,
    result,
    saved_steps,
    train_here,
    two_nodes,
    uneven_chats,
    write_rows,
)

pytestmark = pytest.mark.slow

BACKENDS = {
    "ddp": "--backend ddp",
    "fsdp": "--backend fsdp",
    "zero2": "--backend deepspeed",
    "zero3": "--backend deepspeed --deepspeed.stage 3",
}
RANKS = (1, 2, 3)
# Each ordered pair of backends, and among them each ordered pair of rank counts.
MOVES = [
    (*pair, *ranks)
    for pair, ranks in zip(itertools.permutations(BACKENDS, 2), itertools.cycle(itertools.product(RANKS, RANKS)))
]
BEST = ["--plugins", "export_best", "--export-best.mode", "max", "--split.test", 0.2]
SAME_LAYOUT = [(backend, ["--lora.dropout", 0.2, *BEST]) for backend in BACKENDS] + [("fsdp", ["--data.stream"])]
EIGHT_BIT = ["--lora.r", 0, "--optim.type", "adamw8bit", "--optim.lr", 1e-3]
SAME_LAYOUT += [(backend, EIGHT_BIT) for backend in ("fsdp", "zero2", "zero3")]
# Saved on 2 ranks under the first backend, and resumed on 3 under the second.
OTHERS = {
    "full": ("zero3", "fsdp", ["--lora.r", 0], 1e-4),
    "8-bit": ("fsdp", "zero2", ["--lora.r", 0, "--optim.type", "adamw8bit", "--optim.lr", 1e-3], 1e-2),
    "8-bit-zero": ("zero2", "zero3", ["--lora.r", 0, "--optim.type", "adamw8bit", "--optim.lr", 1e-3], 1e-2),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, llama):
    folder = tmp_path_factory.mktemp("moves")
    common = ["--model.name", llama, "--data.path", write_rows(folder / "rows.jsonl", uneven_chats(20)), "--lora.r", 5]
    settings = "--batch-size 5 --max-steps 9 --micro-tokens 300 --split.val 0.1 --eval-every 4 --optim.lr 1e-2"
    common += settings.split()

    def flags(backend, name, *more):
        return [*common, "--plugins", MISHAP, *BACKENDS[backend].split(), "--output-dir", folder / name, *more]

    def saving(ranks):
        return [flags(move[0], str(move), "--mishap.step", 6) for move in MOVES if move[2] == ranks]

    def resuming(ranks, saved_on):
        return [flags(move[1], str(move)) for move in MOVES if move[3] == ranks and move[2] in saved_on]

    same = [
        flags(backend, f"{name}-{number}", *more, "--mishap.step", step)
        for number, (backend, more) in enumerate(SAME_LAYOUT)
        for name, step in (("unbroken", 0), ("broken", 6), ("broken", 0))
    ]
    many_runs(1, folder, saving(1))
    many_runs(
        2,
        folder,
        saving(2) + same + [flags(a, name, *more, "--mishap.step", 6) for name, (a, _, more, _) in OTHERS.items()],
    )
    many_runs(
        3, folder, saving(3) + resuming(3, RANKS) + [flags(b, name, *more) for name, (_, b, more, _) in OTHERS.items()]
    )
    many_runs(2, folder, resuming(2, RANKS))
    many_runs(
        1,
        folder,
        [
            *resuming(1, RANKS),
            flags("ddp", "unbroken"),
            *(flags("ddp", f"unbroken-{name}", *case[2]) for name, case in OTHERS.items()),
        ],
    )
    return folder


@pytest.mark.parametrize("move", MOVES, ids=str)
def test_the_curve_goes_on_under_another_backend(runs, move):
    run = runs / str(move)
    assert (result(run)["status"], result(run)["ranks"], len(saved_steps(run))) == ("finished", move[3], 2)
    assert not list(run.glob("earlier-*"))
    for name in ("step", "loss", "grad_norm", "val_loss"):
        assert curve(run, name) == pytest.approx(curve(runs / "unbroken", name), rel=1e-4), name


@pytest.mark.parametrize("number", range(len(SAME_LAYOUT)))
def test_on_the_same_layout_it_goes_on_bit_for_bit(runs, number):
    assert_same_run(runs / f"broken-{number}", runs / f"unbroken-{number}")


@pytest.mark.parametrize("name", OTHERS)
def test_all_weights_and_8_bit_moments_move_too(runs, name):
    assert curve(runs / name, "loss") == pytest.approx(curve(runs / f"unbroken-{name}", "loss"), rel=OTHERS[name][3])
    assert saved_steps(runs / name) == [6, 9]  # the stop came in step 6's only pass


def test_the_best_weights_come_back_for_the_test_under_each_backend(runs):
    first, *others = (result(runs / f"broken-{number}") for number in range(len(BACKENDS)))
    assert first["exported_step"] < 9
    for other in others:
        assert other["test"] == pytest.approx(first["test"], rel=1e-4)


def test_nodes_with_disks_of_their_own_resume_even_when_they_swap_places(tiny):
    flags = [*tiny, "--max-steps", 6, "--backend", "fsdp", "--micro-tokens", 200, "--plugins", MISHAP]
    disks = [["--output-dir", f"{disk}/run", "--data.cache-dir", f"{disk}/cache"] for disk in "ab"]
    two_nodes(1, *([*flags, *disk, "--mishap.step", 3] for disk in disks))
    two_nodes(1, *([*flags, *disk, "--mishap.step", 5] for disk in disks))
    assert (saved_steps("a/run"), saved_steps("b/run")) == ([3, 4], [])  # step 3 is a single pass, which ends
    assert two_nodes(1, *([*flags, *disk] for disk in reversed(disks))) == [0, 0]
    whole = train_here(*flags, "--backend", "ddp")
    assert curve("a/run", "loss") + curve("b/run", "loss") == pytest.approx(curve(whole, "loss"), rel=1e-4)
