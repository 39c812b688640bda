"""`loratrain bench diloco`: two replicas against two DDP nodes, each pair across the same link."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from loratrain import InputError, RunError, pretrained
from loratrain.arguments import parse
from loratrain.config import DEFAULT_MODEL, EXAMPLE_DATA
from loratrain.launch import jobs
from loratrain.launch.bench import link
from loratrain.launch.bench.measure import HERE
from loratrain.prepare.origin import Origin

EVERY = 20  # --diloco.every's default
SCRATCH = "model.name=None task=pretrain scratch.width=128 scratch.heads=4 scratch.layers=4 scratch.length=128"


@dataclass
class Bench:
    """Measure DiLoCo against DDP. Needs root, for two network namespaces; `link` needs a quiet machine."""

    parts: tuple[Literal["lora", "scratch", "link"], ...] = ("lora", "scratch", "link")
    """lora and scratch compare loss and bytes at equal tokens; link compares speed on a slow link and a fast one."""
    data: str = str(EXAMPLE_DATA)
    """For lora and scratch. link always takes the shipped example, one row of which is a step of about 0.5 s."""
    model: str = DEFAULT_MODEL
    """A Hub id or a folder."""
    lora_steps: int = 100
    """Of one row on each replica."""
    scratch_steps: int = 1000
    """Of eight blocks of 128 bytes on each replica."""
    val_rows: int = 48
    """Held out for lora."""
    also: tuple[str, ...] = ()
    """Further DiLoCo settings to try, each like outer_lr=0.7,outer_momentum=0.9."""
    link_steps: int = 60
    """Of each DiLoCo run on the link. The first and last ten are not timed."""
    on_link: tuple[str, ...] = ("delay=1", "delay=1,bf16=true", "delay=3")
    """The DiLoCo settings to try on the link."""
    delay_ms: float = 50
    """Of the slow link, each way."""
    mbit: float = 100
    """Of the slow link, each way."""
    seed: int = 0
    """Of the split, the order and the first weights."""
    json: bool = False
    """Print the figures as JSON."""


def train(sites: list[link.Site], method: str, flags: list[Any], batch: int) -> list[dict[str, Any]]:
    """The results of DDP's rank 0, or of both replicas. `method` is ddp, alone, or DiLoCo's settings."""
    print(f"{method or 'diloco'} ...", file=sys.stderr)
    flags = [*flags, "--speed.threads", 1, "--eval-every", 0, "--save-every", 0, "--without", "compile", "export"]
    flags += ["--plugins", HERE / "link_meter.py"]
    quiet = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": link.DEVICE, "TORCH_CPP_LOG_LEVEL": "ERROR"}
    shares = jobs.shares(2, 1, "auto")
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, "0"), Path(scratch, "1")]
        trainers = []
        for number, folder in enumerate(folders):
            own_flags, own_variables = _site_settings(sites, number, method, batch)
            command = [*sites[number].inside(), *jobs.train_command(1), *flags, "--output-dir", folder, *own_flags]
            trainers.append(jobs.Job(command, folder.with_suffix(".log"), quiet | shares[number] | own_variables))
        command = [*sites[0].inside(), sys.executable, "-m", "loratrain", "lighthouse", "--address", _lighthouse(sites)]
        lighthouse = jobs.Job(command, Path(scratch, "lighthouse.log"), {})
        try:
            _wait_for(trainers)
        finally:
            for job in (*trainers, lighthouse):
                job.process.kill()
                job.process.wait()
        results = [jobs.result_in(folder) for folder in folders]
    return [result for result in results if result]


def _lighthouse(sites: list[link.Site]) -> str:
    return f"{sites[0].address}:29510"


def _site_settings(sites: list[link.Site], number: int, method: str, batch: int) -> tuple[list[Any], dict[str, str]]:
    """One site's flags and environment variables."""
    if method == "ddp":
        variables = {"RANK": str(number), "WORLD_SIZE": "2", "GROUP_RANK": str(number)}
        variables |= {"MASTER_ADDR": sites[0].address, "MASTER_PORT": "29500"}
        return ["--batch-size", 2 * batch], variables  # which counts the rows of both
    if method == "alone":
        return ["--batch-size", batch, "--link-meter.alone", number, 2], {}
    flags: list[Any] = ["--batch-size", batch]
    flags += [f"diloco.{setting}" for setting in method.split(",") if setting]
    flags += ["--plugins", "diloco", "--diloco.replica", number, "--diloco.lighthouse", _lighthouse(sites)]
    flags += ["--diloco.address", sites[number].address]
    return flags, {}


def _wait_for(trainers: list[jobs.Job]) -> None:
    """Until all have finished, or one has failed."""
    while True:
        statuses = [job.process.poll() for job in trainers]
        for job, status in zip(trainers, statuses, strict=True):
            if status:
                raise RunError(job.output()[-2000:].rpartition("error: ")[2])
        if None not in statuses:
            return
        time.sleep(0.2)


def _per_step(meter: list[list[float]], first: int, last: int) -> tuple[float, float]:
    """The mean seconds and bytes of a step, from link_meter.py's readings after two of them."""
    first_time, first_bytes, _ = meter[first]
    last_time, last_bytes, _ = meter[last]
    return (last_time - first_time) / (last - first), (last_bytes - first_bytes) / (last - first)


def compare_losses(bench: Bench, part: str, flags: list[Any], steps: int, batch: int) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    flags = [*flags, "--data.path", bench.data, "--max-steps", steps, "--seed", bench.seed]
    last = (steps - 1) // EVERY * EVERY  # bytes are counted over whole cycles, less the first and the last
    for method in ("ddp", "", *bench.also, "alone"):
        with link.two_sites() as sites:
            results = train(sites, method, flags, batch)
        row: dict[str, Any] = {"part": part, "method": method or "diloco"}
        row["val_loss"] = statistics.mean(result["last"]["val_loss"] for result in results)
        # Read one step after a round lands: at its own step, it may still be on its way.
        _, row["bytes_per_step"] = _per_step(results[0]["meter"], EVERY + 1, last + 1)
        rows.append(row)
    ddp = rows[0]
    for row in rows:
        row["loss_over_ddp"] = row["val_loss"] / ddp["val_loss"] - 1
        row["fewer_bytes"] = None if row["method"] == "alone" else ddp["bytes_per_step"] / row["bytes_per_step"]
    return rows


def compare_speeds(bench: Bench) -> list[dict[str, Any]]:
    rows = []
    for method in (*bench.on_link, "ddp"):
        if method == "ddp":  # all of its steps are alike, and slow
            steps = 10
            timed = (2, 10)
        else:
            steps = bench.link_steps
            timed = (11, steps - 9)
        flags = ["--model.name", bench.model, "--split.val", 0, "--max-steps", steps]
        row: dict[str, Any] = {"part": "link", "method": method}
        for name, delay_ms, mbit in (("fast", 0.0, 0.0), ("slow", bench.delay_ms, bench.mbit)):
            with link.two_sites(delay_ms, mbit) as sites:
                results = train(sites, method, flags, 1)
            row[f"{name}_step_s"], _ = _per_step(results[0]["meter"], *timed)
        row["share"] = row["fast_step_s"] / row["slow_step_s"]
        rows.append(row)
    return rows


def _line(row: dict[str, Any]) -> str:
    if row["part"] == "link":
        text = "{fast_step_s:.2f} s a step on the fast link, {slow_step_s:.2f} s on the slow one: {share:.0%}"
    else:
        text = "val_loss {val_loss:.4f} ({loss_over_ddp:+.1%})  {bytes_per_step:>13,.0f} bytes a step"
        if row["fewer_bytes"]:
            text += "  {fewer_bytes:.1f}x fewer"
    return f"{row['part']:9}{row['method']:40}{text.format(**row)}"


def main(argv: Sequence[str], prog: str) -> None:
    bench = tyro.cli(Bench, args=argv, prog=prog)
    if not link.is_possible():
        raise InputError("This makes network namespaces, so it needs root and the `ip` program, from iproute2.")
    if min(bench.lora_steps, bench.scratch_steps) <= 2 * EVERY or bench.link_steps < 30 or bench.mbit <= 0:
        raise InputError(f"Give over {2 * EVERY} steps, at least 30 --link-steps, and a --mbit above 0.")
    rows = []
    if {"lora", "link"} & set(bench.parts):  # the namespaces can't download
        pretrained.weight_files(Origin(parse(["--model.name", bench.model])).base)
    if "lora" in bench.parts:
        samples = 2 * bench.lora_steps + bench.val_rows
        flags = ["--model.name", bench.model, "--data.max-samples", samples, "--split.val", bench.val_rows / samples]
        rows += compare_losses(bench, "lora", flags, bench.lora_steps, 1)
    if "scratch" in bench.parts:
        rows += compare_losses(bench, "scratch", [*SCRATCH.split(), "optim.lr=3e-3"], bench.scratch_steps, 8)
    if "link" in bench.parts:
        rows += compare_speeds(bench)
    if bench.json:
        print(json.dumps(rows, indent=2))
        return
    for row in rows:
        print(_line(row))
