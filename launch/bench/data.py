"""`loratrain bench data`: preparation against TRL's, and how its time and memory grow with the rows."""

import importlib.util
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from loratrain import InputError, cores
from loratrain.arguments import parse
from loratrain.config import DEFAULT_MODEL, EXAMPLE_DATA, Config
from loratrain.launch.bench.measure import HERE, run_process
from loratrain.prepare.dataset import Dataset, prepare
from loratrain.prepare.layouts import Conversation
from loratrain.prepare.sources import Sources
from loratrain.prepare.values import to_row
from loratrain.prepare.windows import Converter


@dataclass
class Data:
    """Measure `loratrain prepare` on chat rows, against TRL on as many cores. Use a quiet machine."""

    data: str = str(EXAMPLE_DATA)
    """A file of conversations. They are numbered and repeated to make up the rows."""
    model: str = DEFAULT_MODEL
    """A Hub id or a folder, for its tokenizer and chat template."""
    rows: tuple[int, ...] = (100_000, 1_000_000)
    """The sizes to try. TRL prepares only the first."""
    repeats: int = 1
    """Alternating runs at the first size. Medians are reported."""
    json: bool = False
    """Print the figures as one JSON object."""


def write_chats(bench: Data, count: int, path: Path) -> None:
    config: Config = parse(["--model.name", bench.model, "--data.path", bench.data])
    converter = Converter(prepare(config).encoder, config.objective)
    file = Sources(config.data, "--data", "train").find([bench.data])[0]
    rows = [to_row(raw) for _, raw in itertools.islice(converter.read(file), count)]
    contents = [converter.encoder.read(row) for row in rows]
    chats = [content.messages for content in contents if isinstance(content, Conversation)]
    if not chats:
        raise InputError(f"{bench.data} holds no conversations. Give --data a file that does.")
    with path.open("w") as output:
        for number, turns in zip(range(count), itertools.cycle(chats)):
            messages = [{"role": turn["role"], "content": turn["content"]} for turn in turns]
            messages[-2]["content"] = f"{number}. {messages[-2]['content']}"  # so that no two rows are the same
            output.write(json.dumps({"messages": messages}) + "\n")


def anonymous_bytes(process: int) -> int:
    """Of a process and its children, with the pages that they share counted once."""
    children = []
    try:
        table = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
        for of_one_thread in Path(f"/proc/{process}/task").glob("*/children"):
            children += of_one_thread.read_text().split()
    except OSError:  # it has just ended
        return 0
    own = sum(1024 * int(line.split()[1]) for line in table if line.startswith("Pss_Anon:"))
    return own + sum(anonymous_bytes(int(child)) for child in children)


def ours(flags: list[str]) -> dict[str, float]:
    """Timed from launch to exit, with the imports and the report."""
    started = time.perf_counter()
    peak = 0
    with subprocess.Popen([sys.executable, "-m", "loratrain", "prepare", *flags], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, anonymous_bytes(process.pid))
            time.sleep(0.1)
    if process.returncode:
        raise ChildProcessError(f"loratrain prepare ended with status {process.returncode}")
    return {"seconds": time.perf_counter() - started, "peak_anonymous_bytes": peak}


def theirs(bench: Data, file: Path, folder: Path, dataset: Dataset) -> float:
    """Timed from loading the file to the prepared rows, without the imports and the model."""
    folder.mkdir()
    run_process([HERE / "trl_data_peer.py", bench.model, file, folder, cores()], {})
    result = json.loads((folder / "result.json").read_text())
    same = [row.tokens.tolist() == tokens for row, tokens in zip(dataset.train, result["sample"], strict=False)]
    print(f"TRL: {result['seconds']:.1f} s, with the same tokens in {np.mean(same):.1%} of a sample", file=sys.stderr)
    return float(result["seconds"])


def measure(bench: Data, count: int, compare: bool) -> dict[str, Any]:
    runs = []
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "chats.jsonl")
        write_chats(bench, count, file)
        time.sleep(2)  # a file that has only just been written is hashed at every start
        for repeat in range(bench.repeats if compare else 1):
            flags = ["--model.name", bench.model, "--data.path", str(file), "--data.cache-dir", f"{scratch}/{repeat}"]
            run = ours(flags)
            config: Config = parse(flags)
            started = time.perf_counter()
            prepare(config)
            run["open_seconds"] = time.perf_counter() - started
            print(f"loratrain: {count:,} rows in {run['seconds']:.1f} s", file=sys.stderr)
            if compare:
                whole = prepare(parse([*flags, "--split.val", "0"]))
                run["trl_seconds"] = theirs(bench, file, Path(scratch, f"trl-{repeat}"), whole)
            runs.append(run)
    medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    return {"rows": count} | medians


def main(argv: Sequence[str], prog: str) -> None:
    bench = tyro.cli(Data, args=argv, prog=prog)
    if not importlib.util.find_spec("trl"):
        raise InputError('The benchmark needs trl. In the checkout, run: pip install -e ".[bench]"')
    if not bench.rows or min(*bench.rows, bench.repeats) < 1:
        raise InputError("--rows and --repeats must be at least 1.")
    sizes = [measure(bench, count, compare=index == 0) for index, count in enumerate(bench.rows)]
    if bench.json:
        print(json.dumps({"cores": cores(), "sizes": sizes}))
        return
    print(f"{'rows':>10}{'seconds':>10}{'rows/s':>10}{'anonymous GB':>14}{'open s':>9}")
    for size in sizes:
        speed = size["rows"] / size["seconds"]
        memory = size["peak_anonymous_bytes"] / 1e9
        print(f"{size['rows']:10,}{size['seconds']:10.1f}{speed:10,.0f}{memory:14.2f}{size['open_seconds']:9.2f}")
    first = sizes[0]
    print(f"TRL takes {first['trl_seconds']:.1f} s for {first['rows']:,} rows on {cores()} cores: ", end="")
    print(f"loratrain is {first['trl_seconds'] / first['seconds']:.2f}x as fast.")
