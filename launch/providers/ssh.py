"""A host of your own, and the way into the machines that are rented."""

import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from loratrain import InputError, limits
from loratrain.launch.providers import AGENT, SLOWEST_UPLOAD, UNPACK, Fault, Machine, Provider, Unavailable

ALWAYS = ("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=10", "StrictHostKeyChecking=accept-new")


@dataclass
class OverSsh(Provider):
    ssh_options: tuple[str, ...] = ()
    """For ssh's -o, such as ProxyJump=gateway. They overrule ours."""
    folder: str = "loratrain-jobs"
    """Where it works on the machine, from the home folder."""

    def check(self) -> None:
        if not shutil.which("ssh") or not shutil.which("ssh-keygen"):
            raise InputError("This provider needs the ssh and ssh-keygen programs. Install OpenSSH's client.")

    def new_key(self, machine: Machine) -> str:
        """The public half of a key for this machine alone."""
        command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", machine.name, "-f", str(machine.folder / "key")]
        subprocess.run(command, check=True)
        return (machine.folder / "key.pub").read_text().strip()

    def way_in(self, machine: Machine) -> list[str]:
        """ssh's arguments, with the host last."""
        options = _as_flags(
            f'UserKnownHostsFile="{machine.folder}/known_hosts"',
            f"Port={machine.facts.get('port', 22)}",
            "IdentitiesOnly=yes",
            "User=ubuntu",
            "ForwardAgent=no",
        )
        return [*options, "-i", str(machine.folder / "key"), "--", machine.facts["address"]]

    def shell(self, machine: Machine, script: str, content: IO[bytes] | None = None, seconds: float = 120) -> bytes:
        """Runs a script on the machine, with `content` as its input. Returns its output."""
        options = _as_flags(*self.ssh_options, *ALWAYS, "LogLevel=ERROR")  # ssh takes the first value of each
        command = ["ssh", *options, *self.way_in(machine), f"sh -c {shlex.quote(script)}"]
        stdin = content or subprocess.DEVNULL
        try:
            done = subprocess.run(command, stdin=stdin, capture_output=True, timeout=seconds, start_new_session=True)
        except subprocess.TimeoutExpired:
            raise Fault(f"ssh got no answer in {seconds:g} seconds") from None
        if done.returncode:
            raise Fault(done.stderr.decode(errors="replace").strip()[-300:] or f"ssh ended with {done.returncode}")
        return done.stdout

    def workspace(self, machine: Machine) -> str:
        """Quoted for the shell."""
        return shlex.quote(f"{self.folder.removeprefix('~/')}/{machine.workspace}")

    def lets_us_in(self, machine: Machine) -> bool:
        try:
            self.shell(machine, "true")
        except Fault:
            return False
        return True

    def put(self, machine: Machine, file: Path, name: str) -> None:
        size = file.stat().st_size
        steps = [
            "umask 077",
            f"mkdir -p {self.workspace(machine)}",
            f"cd {self.workspace(machine)}",
            f"cat > {name}.part",
            f'[ "$(wc -c < {name}.part)" -eq {size} ]',  # a broken connection looks like the end of the input
            f"mv {name}.part {name}",
        ]
        with file.open("rb") as content:
            self.shell(machine, " && ".join(steps), content, seconds=120 + size / SLOWEST_UPLOAD)

    def get(self, machine: Machine, name: str) -> bytes:
        """The file is printed after a mark, since a login script may print too."""
        output = self.shell(machine, f"echo {machine.name}; cat {self.workspace(machine)}/{name} 2>/dev/null; true")
        _, _, content = output.partition(f"{machine.name}\n".encode())
        return content

    def start(self, machine: Machine) -> None:
        agent = f"(setsid nohup python3 -I {AGENT} . </dev/null >agent.log 2>&1 &)"
        self.shell(machine, f"cd {self.workspace(machine)} && command -v python3 && {UNPACK} && {agent}", seconds=3600)


@dataclass
class Ssh(OverSsh):
    max_hours: float | None = limits(None, 1e-6)
    """Over all attempts at this version."""
    host: str = ""
    """NAME or USER@NAME, as your own ssh knows it. It must let you in without a password."""
    price: float = limits(0.0, 0)
    """Dollars an hour, if you count any."""

    is_rented = False

    def check_settings(self) -> None:
        if not re.fullmatch(r"(\w[\w.-]*@)?\w[\w.:-]*", self.host):
            raise InputError("compute.ssh.host must be NAME or USER@NAME. A port goes in ssh_options: [Port=2222].")

    def hourly(self) -> float:
        return self.price

    def way_in(self, machine: Machine) -> list[str]:
        return ["--", self.host]

    def create(self, machine: Machine) -> None:
        try:
            self.shell(machine, "true")
        except Fault as error:
            raise Unavailable(str(error)) from None

    def destroy(self, machine: Machine) -> None:
        """Only our workspace. Its run folder stays while it may hold the only copy of a checkpoint."""
        workspace = self.workspace(machine)
        target = workspace if machine.facts.get("is_settled") else f"{workspace}/secrets.json"
        self.shell(machine, f"rm -rf {target}")


def _as_flags(*options: str) -> list[str]:
    flags = []
    for option in options:
        flags += ["-o", option]
    return flags
