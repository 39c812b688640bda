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

EVERY = 20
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
    quiet = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": link.DEVICE, "TORCH_CPP_LOG_LEVEL": "ERROR"}
    flags = [*flags, "--speed.threads", 1, "--eval-every", 0, "--save-every", 0, "--without", "compile", "export"]
    meeting, started = f"{sites[0].address}:29510", []
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(number)) for number in range(2)]
        for number, (site, share) in enumerate(zip(sites, jobs.shares(2, 1, "auto"), strict=True)):
            own = ["--plugins", HERE / "link_meter.py", "--output-dir", folders[number], "--batch-size", batch]
            if method == "ddp":
                own += ["--batch-size", 2 * batch]
                share |= {"RANK": str(number), "WORLD_SIZE": "2", "GROUP_RANK": str(number)}
                share |= {"MASTER_ADDR": sites[0].address, "MASTER_PORT": "29500"}
            elif method == "alone":
                own += ["--link-meter.alone", number, 2]
            else:
                own += [f"diloco.{word}" for word in method.split(",") if word]
                own += ["--plugins", "diloco", "--diloco.replica", number, "--diloco.lighthouse", meeting]
                own += ["--diloco.address", site.address]
            command = [*site.inside(), *jobs.train_command(1), *flags, *own]
            started.append(jobs.Job(command, folders[number].with_suffix(".log"), quiet | share))
        command = [*sites[0].inside(), sys.executable, "-m", "loratrain", "lighthouse", "--address", meeting]
        lighthouse = jobs.Job(command, Path(scratch, "lighthouse.log"), {})
        try:
            while None in (codes := [job.process.poll() for job in started]) and not any(codes):
                time.sleep(0.2)
            for job in (job for job in started if job.process.returncode):
                raise RunError(job.output()[-2000:].rpartition("error: ")[2])
        finally:
            for job in (*started, lighthouse):
                job.process.kill()
                job.process.wait()
        return list(filter(None, map(jobs.result_in, folders)))


def compare_losses(bench: Bench, part: str, flags: list[Any], steps: int, batch: int) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    flags = [*flags, "--data.path", bench.data, "--max-steps", steps, "--seed", bench.seed]
    for method in ("ddp", "", *bench.also, "alone"):
        with link.two_sites() as sites:
            results = train(sites, method, flags, batch)
        meter, last = results[0]["meter"], (steps - 1) // EVERY * EVERY  # whole cycles, less the start and the end
        row: dict[str, Any] = {"part": part, "method": method or "diloco"}
        row["val_loss"] = statistics.mean(result["last"]["val_loss"] for result in results)
        row["bytes_per_step"] = (meter[last][1] - meter[EVERY][1]) / (last - EVERY)
        ddp = rows[0] if rows else row
        row["loss_over_ddp"] = row["val_loss"] / ddp["val_loss"] - 1
        row["fewer_bytes"] = None if method == "alone" else ddp["bytes_per_step"] / row["bytes_per_step"]
        rows.append(row)
    return rows


def compare_speeds(bench: Bench) -> list[dict[str, Any]]:
    rows = []
    for method in (*bench.on_link, "ddp"):
        steps, first, last = (10, 2, 10) if method == "ddp" else (bench.link_steps, 11, bench.link_steps - 9)
        row: dict[str, Any] = {"part": "link", "method": method}
        for name, slowness in (("fast", (0.0, 0.0)), ("slow", (bench.delay_ms, bench.mbit))):
            with link.two_sites(*slowness) as sites:
                flags = ["--model.name", bench.model, "--split.val", 0, "--max-steps", steps]
                meter = train(sites, method, flags, 1)[0]["meter"]
            row[f"{name}_step_s"] = (meter[last][0] - meter[first][0]) / (last - first)
        rows.append(row | {"share": row["fast_step_s"] / row["slow_step_s"]})
    return rows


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
        return print(json.dumps(rows, indent=2))
    for row in rows:
        if row["part"] == "link":
            text = "{fast_step_s:.2f} s a step on the fast link, {slow_step_s:.2f} s on the slow one: {share:.0%}"
        else:
            text = "val_loss {val_loss:.4f} ({loss_over_ddp:+.1%})  {bytes_per_step:>13,.0f} bytes a step"
            text += "  {fewer_bytes:.1f}x fewer" * bool(row["fewer_bytes"])
        print(f"{row['part']:9}{row['method']:40}{text.format(**row)}")
