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
    if "".join(argv[:1]) in ("-h", "--help"):
        print(f"usage: {prog} REPLICAS[xRANKS] [FLAGS...], as in `{prog} 2` or `{prog} 2x4 --backend fsdp`\n")
        parse(["--help"], prog, plugins=["diloco"])
    if not (size := re.fullmatch(r"([1-9]\d{0,2})(?:x([1-9]\d{0,2}))?", "".join(argv[:1]))):
        raise InputError("Give the number of replicas first, such as 2; or 2x4 for two replicas of four ranks each.")
    replicas, ranks = int(size[1]), int(size[2] or 1)
    config: Config = parse(argv[1:], prog, plugins=["diloco"])
    output = config.folder() if config.output_dir else config.folder().with_name(f"{config.folder().name}-diloco")
    shares = jobs.shares(replicas, ranks, config.device)
    wanted = config.sections(Plugin)["diloco"].lighthouse if "diloco.lighthouse" in config.given else "127.0.0.1:0"
    with Lighthouse(wanted).serving() as address, jobs.signals_heard() as heard:
        command = [*jobs.train_command(ranks), *argv[1:], "--plugins", *config.plugins, "diloco"]
        command += ["--diloco.replicas", str(replicas)]
        # By a variable, so that the saved settings are the same at each start, as --fresh needs them to be.
        command += ["--diloco.lighthouse", "${LORATRAIN_LIGHTHOUSE:-127.0.0.1:29510}"]
        shares = [share | {"LORATRAIN_LIGHTHOUSE": address} for share in shares]
        command += ["--speed.threads", str(config.speed.threads or shares[0]["OMP_NUM_THREADS"])]
        supervise([Replica(config, command, number, output, share) for number, share in enumerate(shares)], heard)


class Replica:
    def __init__(self, config: Config, command: list[str], number: int, output: Path, share: dict[str, str]) -> None:
        self.number, self.folder, self.share, self.starts = number, output / f"replica-{number}", share, 0
        self.command = [*command, "--diloco.replica", str(number), *jobs.own_folder(config, self.folder)]
        self.status = ""  # once it has ended
        self.start()

    def start(self) -> None:
        self.job, self.starts = jobs.Job(self.command, self.folder.with_suffix(".log"), self.share), self.starts + 1
        self.is_waiting = True
        self.say(f"Process {self.job.process.pid}.")

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):  # the terminal may have gone
            print(f"[{self.number}] {text}", flush=True)

    def look(self, may_restart: bool) -> None:
        code = self.job.process.poll()
        for line in self.job.new_lines():
            self.say(line)
            self.is_waiting &= not re.match(r"Step \d+: the group is", line)
        if code is None or self.status:
            return
        # A restart may be refused only because the ranks of a killed torchrun are still saving.
        endings = {0: "ended", 75: "preempted"} | ({2: "refused"} if self.starts == 1 else {})
        if status := endings.get(self.job.exit_status()):
            self.status = status
        elif may_restart and not self.job.is_stopping and self.starts <= RESTARTS:
            self.say(f"Ended with status {code}. The others go on, and this one starts again.")
            self.start()
        else:
            self.status = "failed"


def supervise(replicas: list[Replica], heard: list[int]) -> None:
    while not all(replica.status for replica in replicas):
        time.sleep(0.1)
        done = [replica for replica in replicas if replica.status == "ended"]
        for replica in replicas:
            replica.look(may_restart=not heard and not done)
            if done and replica.is_waiting and not jobs.result_in(replica.folder):  # for a group that has ended
                jobs.pass_on([signal.SIGTERM], [replica.job])
        never_met = all(replica.is_waiting for replica in replicas)
        if any(replica.status == "refused" or (replica.status == "failed" and never_met) for replica in replicas):
            jobs.pass_on([signal.SIGTERM], [replica.job for replica in replicas])
        jobs.pass_on(heard, [replica.job for replica in replicas])
    for replica in replicas:
        if replica.status == "ended":
            return print(f"The group's result is in {replica.folder}.")
    for status, kind in (("refused", InputError), ("failed", RunError)):
        for replica in (replica for replica in replicas if replica.status == status):
            raise kind(replica.job.error())
    raise Preempted("The group has stopped. Run the same command to go on.")
