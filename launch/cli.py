"""The `loratrain` command."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator

from loratrain import InputError, RunError, __version__, printable, suggestion
from loratrain.plugins._output import relayed
from loratrain.prepare.storage import naming_the_path
from loratrain.redaction import hidden_on_console

COMMANDS = {
    "train": ("loratrain.train", "fine-tune a model; the same as train.py"),
    "plan": ("loratrain.launch.plan.command", "will it fit? Memory, the longest row and time, from a config alone"),
    "prepare": ("loratrain.launch.summary", "check and tokenise the data, and sum it up"),
    "preview": ("loratrain.launch.preview", "show which tokens of each row are trained"),
    "eval": ("loratrain.launch.evaluate", "the metrics of a base, an adapter or a run on a file"),
    "predict": ("loratrain.launch.predict", "write a classifier's predictions for a file"),
    "generate": ("loratrain.launch.generate", "answer a prompt or a file of them, or chat"),
    "merge": ("loratrain.launch.merge", "merge an adapter into its base"),
    "report": ("loratrain.launch.report", "lay runs over each other in one HTML file"),
    "launch": ("loratrain.launch.node", "train on all of a node's GPUs, with an exit status for schedulers"),
    "sweep": ("loratrain.launch.sweep.command", "search settings, by a W&B sweep file"),
    "pipeline": ("loratrain.launch.pipeline.command", "from a manifest to a stored, tested and tagged model"),
    "status": ("loratrain.launch.pipeline.steering", "show a pipeline's step, provider, time and cost"),
    "approve": ("loratrain.launch.pipeline.steering", "end a pipeline's training now, and publish"),
    "reject": ("loratrain.launch.pipeline.steering", "abort a pipeline, and remove its checkpoints from the store"),
    "cleanup": ("loratrain.launch.pipeline.cleanup", "destroy the machines that a killed pipeline left"),
    "diloco": ("loratrain.launch.diloco", "train DiLoCo replicas on this machine"),
    "lighthouse": ("loratrain.launch.lighthouse", "the server at which DiLoCo replicas meet"),
    "plugins": ("loratrain.launch.plugins", "list the plugins and tasks"),
    "bench speed": ("loratrain.launch.bench.speed", "measure speed and memory against TRL + PEFT"),
    "bench grpo": ("loratrain.launch.bench.grpo", "measure GRPO steps against TRL's"),
    "bench trace": ("loratrain.launch.bench.trace", "estimate a pass on a card, from a config.json alone"),
    "bench scaling": ("loratrain.launch.bench.scaling", "plot speed against the number of ranks"),
    "bench data": ("loratrain.launch.bench.data", "measure data preparation against TRL's, and at scale"),
    "bench save": ("loratrain.launch.bench.save", "measure how long a checkpoint holds up training"),
    "bench load": ("loratrain.launch.bench.load", "measure each rank's memory while a large model loads"),
    "bench generate": ("loratrain.launch.bench.generate", "measure generation against transformers'"),
    "bench sampling": ("loratrain.launch.bench.sampling", "measure sampling under FSDP and ZeRO-3 against DDP"),
    "bench diloco": ("loratrain.launch.bench.diloco", "measure DiLoCo's loss, traffic and speed against DDP's"),
    "bench memory": ("loratrain.launch.bench.memory", "measure peak memory by row length and over many steps"),
    "bench context": ("loratrain.launch.bench.context", "measure a rank's memory with a row split over ranks"),
}
PRINT_USERS_DATA = ("preview", "generate", "predict")  # so nothing in their standard output is hidden as a secret
START_JOBS = ("launch", "sweep", "pipeline", "diloco")  # which must go on if the terminal blocks or goes away


def main() -> None:
    arguments = sys.argv[1:]
    if arguments == ["--version"]:
        print(__version__)
        return
    if arguments in ([], ["-h"], ["--help"], ["bench"], ["bench", "--help"]):
        print("usage: loratrain COMMAND [FLAGS...]; each command has its own --help\n")
        print("\n".join(f"  {name:15} {purpose}" for name, (_, purpose) in COMMANDS.items()))
        return
    words = 2 if arguments[0] == "bench" else 1
    name = " ".join(arguments[:words])
    with (
        relayed() if name in START_JOBS else contextlib.nullcontext(),
        hidden_on_console(stdout=name not in PRINT_USERS_DATA),
        one_message(closed_pipe_status=0 if name == "preview" else 1),
    ):
        if name not in COMMANDS:
            raise InputError(
                f"Unknown command {name}.{suggestion(name, COMMANDS)} The commands: {', '.join(COMMANDS)}."
            )
        module, _ = COMMANDS[name]
        importlib.import_module(module).main(arguments[words:], f"loratrain {name}")


@contextlib.contextmanager
def one_message(closed_pipe_status: int = 1) -> Iterator[None]:
    """A RunError becomes one line and its exit status, with no traceback."""
    try:
        with naming_the_path():
            yield
            sys.stdout.flush()
    except RunError as error:
        try:
            sys.stdout.flush()
        except OSError:
            _discard_stdout()
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as in `loratrain preview --json | head`
        _discard_stdout()
        sys.exit(closed_pipe_status)


def _discard_stdout() -> None:
    """Or Python would try to write it again as it exits, and add a complaint and a status of its own."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
