"""`loratrain plan`: reads the flags, and prints the answer."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from loratrain import printable
from loratrain.arguments import parse
from loratrain.config_keys import flag
from loratrain.launch.plan.settings import PlanConfig
from loratrain.plugins.memory._plan import GB, Plan

DOES_NOT_FIT = 3  # the exit status
SMALL_STEP_SECONDS = 0.1  # about what launching one pass's kernels takes
PARTS = {
    "base": "The base's weights",
    "trained": "Adapters, gradients, optimizer",
    "reserved": "Teacher, caches, trained head",
    "kept": "Activations kept for backward",
    "working": "Working memory",
    "runtime": "Libraries",
}


def main(argv: Sequence[str], prog: str) -> None:
    config = parse(argv, prog, PlanConfig)
    from loratrain.launch.plan import answer, weightless  # they import torch, which --help can do without

    run = weightless.set_up(config)
    with run.cleanup:
        for notice in _notices(config):
            run.log(f"notice: {notice}")
        found = answer.answer(run, config)
    print(json.dumps(found) if config.json else printable("\n".join(_lines(found))))
    if not found["fits"]:
        sys.exit(DOES_NOT_FIT)


def _notices(config: PlanConfig) -> list[str]:
    unused = [key for key in ("card", "card_gb") if key in config.given and config.device == "cpu"]
    notices = [f"{flag(key)} has no effect: --device is cpu." for key in unused]
    if "memory" in config.without:
        notices.append("these settings are the memory plugin's choice, which training won't make --without memory.")
    if config.device != "cpu" and config.precision == "bf16" and not config.the_card().is_ampere_or_newer:
        notices.append(f"a {config.card} has no bf16, and the plan leaves out attention's copies in fp32. Use fp16.")
    return notices


def _lines(found: dict[str, Any]) -> list[str]:
    chosen = found["chosen"]
    model = found["model"] or "A model from scratch"
    device = found["device"] + (f" ({found['card_bytes'] / GB:.1f} GB)" if found["card_bytes"] else "")
    sequences = found["sequences_in_row"]
    lines = [
        f"{model} on {found['ranks']} x {device}: {chosen['precision']}, {chosen['attention']} attention, "
        f"rows of up to {found['row_tokens']:,} tokens{f' in {sequences} sequences' if sequences > 1 else ''}.",
        f"{'It fits' if found['fits'] else 'It does not fit, even'} with {_described(chosen, found['layers'])}.",
    ]
    if found["row_tokens"] > chosen["micro_tokens"]:
        lines.append("A row that is longer than a pass is not cut: it gets a pass of its own.")
    lines += ["", f"{'Estimated peak of a rank':34}{'GB':>8}"]
    lines += [f"  {PARTS[name]:32}{size / GB:8.2f}" for name, size in found["bytes"].items() if size]
    lines.append(f"  {'All':32}{found['peak_bytes'] / GB:8.2f} of {found['limit_bytes'] / GB:.2f} that a plan may use")
    if found["host_bytes"]:
        limit = "" if found["host_limit_bytes"] is None else f" of {found['host_limit_bytes'] / GB:.2f}"
        lines.append(f"  {'Offloaded to the host':32}{found['host_bytes'] / GB:8.2f}{limit}")

    lines += ["", *_longest_row(found["longest_row"], sequences, found["layers"])]
    if found["fits"]:
        return [*lines, *_time(found["time"])]
    return [*lines, f"{found['shortfall']} What would help:", *(f"  {remedy}" for remedy in found["remedies"])]


def _described(chosen: dict[str, Any], layers: int) -> str:
    return Plan(*(chosen[name] for name in Plan._fields)).describe(layers)


def _longest_row(row: dict[str, Any] | None, sequences: int, layers: int) -> list[str]:
    if row is None:
        return ["No row fits, however short."]
    each = f" in each of {sequences} sequences" if sequences > 1 else ""
    lines = [f"Longest row: {row['tokens']:,} tokens{each}, with {_described(row['chosen'], layers)}."]
    if row["host_bytes"]:
        lines.append(f"  That takes {row['host_bytes'] / GB:.1f} GB of host memory for each rank.")
    if row["to_extend"]:
        lines.append(f"  The model has {row['model_positions']:,} positions. To go that far, {row['to_extend']}.")
    elif row["tokens"] == row["model_positions"]:
        lines.append("  That is all of the model's positions.")
    return lines


def _time(time: dict[str, Any]) -> list[str]:
    total = f", and {tqdm.format_interval(time['seconds'])} for {time['steps']:,} steps" if time["steps"] else ""
    assumed = f"{time['teraflops']:g} TFLOP/s on each rank"
    if time["host_link_gb_per_s"]:
        assumed += f" and {time['host_link_gb_per_s']:g} GB/s to the host"
    lines = [
        f"Estimated time: {time['step_seconds']:,.2f} s for a step of {time['rows_in_step']:,} row(s){total}.",
        f"  That assumes {assumed}.",
        "  It leaves out sampling, a reference's passes, validation and traffic between ranks.",
    ]
    if time["step_seconds"] < SMALL_STEP_SECONDS:
        lines.append("  Expect more: so small a step is bound by launching kernels, which is not counted.")
    return lines
