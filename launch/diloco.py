"""`loratrain diloco REPLICAS[xRANKS] [FLAGS...]`: a lighthouse and a whole group of replicas on this machine."""

import contextlib
import re
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from loratrain import InputError, Preempted, RunError
from loratrain.arguments import parse
from loratrain.config import Config
from loratrain.launch import jobs
from loratrain.launch.lighthouse import Lighthouse
from loratrain.plugins import Plugin

RESTARTS = 3  # of each replica


def main(argv: Sequence[str], prog: str) -> None:
    first = argv[0] if argv else ""
    flags = argv[1:]
    if first in ("-h", "--help"):
        print(f"usage: {prog} REPLICAS[xRANKS] [FLAGS...], as in `{prog} 2` or `{prog} 2x4 --backend fsdp`\n")
        parse(["--help"], prog, plugins=["diloco"])
    size = re.fullmatch(r"([1-9]\d{0,2})(?:x([1-9]\d{0,2}))?", first)
    if not size:
        raise InputError("Give the number of replicas first, such as 2; or 2x4 for two replicas of four ranks each.")
    count = int(size[1])
    ranks = int(size[2] or 1)
    config: Config = parse(flags, prog, plugins=["diloco"])
    output = config.folder()
    if not config.output_dir:
        output = output.with_name(f"{output.name}-diloco")
    shares = jobs.shares(count, ranks, config.device)

    command = [*jobs.train_command(ranks), *flags, "--plugins", *config.plugins, "diloco"]
    command += ["--diloco.replicas", str(count)]
    # By a variable, so that the saved settings are the same at each start, as --fresh needs them to be.
    command += ["--diloco.lighthouse", "${LORATRAIN_LIGHTHOUSE:-127.0.0.1:29510}"]
    command += ["--speed.threads", str(config.speed.threads or shares[0]["OMP_NUM_THREADS"])]

    wanted = config.sections(Plugin)["diloco"].lighthouse if "diloco.lighthouse" in config.given else "127.0.0.1:0"
    with Lighthouse(wanted).serving() as address, jobs.signals_heard() as heard:
        replicas = [
            Replica(config, command, number, output, share | {"LORATRAIN_LIGHTHOUSE": address})
            for number, share in enumerate(shares)
        ]
        supervise(replicas, heard)


class Replica:
    """One job of the group, started again if it crashes. `share` has its environment variables."""

    def __init__(self, config: Config, command: list[str], number: int, output: Path, share: dict[str, str]) -> None:
        self.number = number
        self.folder = output / f"replica-{number}"
        self.share = share
        self.command = [*command, "--diloco.replica", str(number), *jobs.own_folder(config, self.folder)]
        self.starts = 0
        self.status = ""  # while it runs; then ended, preempted, refused or failed
        self.start()

    def start(self) -> None:
        self.job = jobs.Job(self.command, self.folder.with_suffix(".log"), self.share)
        self.starts += 1
        self.is_waiting = True  # to meet the others
        self.say(f"Process {self.job.process.pid}.")

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):  # the terminal may have gone
            print(f"[{self.number}] {text}", flush=True)

    def look(self, may_restart: bool) -> None:
        """Prints its new lines. If it has exited, sets its status or starts it again."""
        code = self.job.process.poll()
        for line in self.job.new_lines():
            self.say(line)
            if re.match(r"Step \d+: the group is", line):
                self.is_waiting = False
        if code is None or self.status:
            return
        exit_status = self.job.exit_status()
        if exit_status == 0:
            self.status = "ended"
        elif exit_status == Preempted.exit_status:
            self.status = "preempted"
        elif exit_status == InputError.exit_status and self.starts == 1:
            # A restart may be refused only because the ranks of a killed torchrun are still saving.
            self.status = "refused"
        elif may_restart and not self.job.is_stopping and self.starts <= RESTARTS:
            self.say(f"Ended with status {code}. The others go on, and this one starts again.")
            self.start()
        else:
            self.status = "failed"


def supervise(replicas: list[Replica], heard: list[int]) -> None:
    """Until all have ended. Raises unless one of them has the group's result."""
    while not all(replica.status for replica in replicas):
        time.sleep(0.1)
        has_ended = _first_with("ended", replicas) is not None
        for replica in replicas:
            replica.look(may_restart=not heard and not has_ended)
            if has_ended and replica.is_waiting and not jobs.result_in(replica.folder):  # it would wait for ever
                jobs.pass_on([signal.SIGTERM], [replica.job])
        never_met = all(replica.is_waiting for replica in replicas)
        if _first_with("refused", replicas) or (never_met and _first_with("failed", replicas)):
            jobs.pass_on([signal.SIGTERM], [replica.job for replica in replicas])
        jobs.pass_on(heard, [replica.job for replica in replicas])

    if ended := _first_with("ended", replicas):
        print(f"The group's result is in {ended.folder}.")
        return
    if refused := _first_with("refused", replicas):
        raise InputError(refused.job.error())
    if failed := _first_with("failed", replicas):
        raise RunError(failed.job.error())
    raise Preempted("The group has stopped. Run the same command to go on.")


def _first_with(status: str, replicas: list[Replica]) -> Replica | None:
    return next((replica for replica in replicas if replica.status == status), None)
