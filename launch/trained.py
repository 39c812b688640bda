"""What eval, predict, generate and merge have in common: finding a run's result."""

import sys
from collections.abc import Sequence
from pathlib import Path

from loratrain import printable, train
from loratrain.arguments import Extended, parse
from loratrain.config import Config
from loratrain.plugins import Run
from loratrain.prepare.origin import Origin


def parse_command(argv: Sequence[str], prog: str, kind: type[Extended]) -> Extended:
    """A folder may come first: a run, whose settings then apply, an adapter, or a model."""
    argv, results = list(argv), ("adapter", "model")
    if argv and not argv[0].startswith("-") and "=" not in Path(argv[0]).name:
        folder = argv.pop(0)
    else:  # a run's config.yaml, or its --output-dir, stands for its result too, and not for its base
        config = parse(argv, prog, kind)
        named = [Path(word.removeprefix("--config=")).parent for word in argv if word.endswith("config.yaml")]
        named += [config.folder()] * bool(config.output_dir)
        folder = next((str(run) for run in named if is_run(run)), "")
        if not folder or any(word.lstrip("-").startswith("model.adapter") for word in argv):
            return config
    if not is_run(Path(folder)):
        return parse(["--model.adapter", folder, *argv], prog, kind)
    # The result has the tokenizer and the template as trained, and knows its base from wherever it is used.
    only_merged = [name for name in results if Path(folder, name).is_dir()] == ["model"]
    flags = [
        "--config",
        str(Path(folder, "config.yaml")),
        "--model.adapter",
        folder,
        *["quant.type=none"] * only_merged,
    ]
    flags += [f"{key}=None" for key in ("data.tokenizer", "data.chat_template", "output_dir")]
    config = parse([*flags, *argv], prog, kind)
    if getattr(config, "only", "all") == "all":  # the run's own splits depend on it
        config = parse([*flags, "data.max_samples=None", *argv], prog, kind)
    config.given -= set() if any("model.name" in word for word in argv) else {"model.name"}
    return config


def is_run(folder: Path) -> bool:
    has = {
        name
        for name in ("config.yaml", "result.json", "config.json", "adapter_config.json")
        if (folder / name).is_file()
    }
    return has == {"config.yaml", "result.json"}


def start(config: Config) -> Run:
    run = train.join(config, train.meet())
    run.origin, run.trains = Origin(config), False
    model, quant = config.model, config.quant.type
    if run.rank == 0:
        used = f"Model: {model.name}{f' in {quant}' * (quant != 'none')}, with {model.adapter or 'no adapter'}."
        print(printable(used), file=sys.stderr)
    return run
