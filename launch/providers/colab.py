"""A Colab runtime, by Google's `colab` program. Its kernel waits for the agent, which keeps the runtime alive."""

import re
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loratrain import InputError, limits
from loratrain.launch.providers import (
    AGENT,
    SLOWEST_UPLOAD,
    UNPACK,
    Fault,
    Machine,
    Provider,
    Unavailable,
    start_detached,
)

# The CLI keeps this code in its history, so it holds nothing of the user's.
KERNEL = """
import subprocess, threading
def release():
    from google.colab import runtime
    runtime.unassign()
at_the_cap = threading.Timer({seconds}, release)
at_the_cap.daemon = True
at_the_cap.start()
subprocess.run({script!r}, shell=True)
"""
LONGEST = 24 * 3600  # seconds, for a runtime without a cap
REFUSAL = re.compile(r"(Allocation refused|Backend rejected accelerator).*")


@dataclass
class Colab(Provider):
    """For paid plans: others may not be controlled from outside."""

    gpu: Literal["T4", "L4", "G4", "A100", "H100"] = "A100"
    """The accelerator."""
    high_mem: bool = False
    """Ask for more host memory."""
    auth: Literal["oauth2", "adc"] = "oauth2"
    """How the colab program logs in."""
    price: float | None = limits(None, 0)
    """What an hour of that GPU's compute units costs you, in dollars. Colab does not say."""

    def check(self) -> None:
        if not shutil.which("colab"):
            raise InputError("The colab provider needs Google's program. Run: uv tool install google-colab-cli")

    def check_settings(self) -> None:
        if self.price is None:
            raise InputError("compute.colab.price is missing. Give what an hour's compute units cost you, in dollars.")

    def hourly(self) -> float:
        return self.price or 0.0

    def command(self, machine: Machine, verb: str, *words: object) -> list[str]:
        return ["colab", "--auth", self.auth, verb, "-s", machine.name, *map(str, words)]

    def colab(self, machine: Machine, verb: str, *words: object, seconds: float = 300) -> str:
        """Runs the program, and returns its output."""
        try:
            done = subprocess.run(
                self.command(machine, verb, *words),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=seconds,
                start_new_session=True,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Fault(f"colab {verb}: {error}") from None
        output = done.stdout + done.stderr  # it prints some failures to one, and some to the other
        if done.returncode == 0:
            return output
        if refusal := REFUSAL.search(output):
            raise Unavailable(f"colab {verb}: {refusal[0][:300]}")
        raise Fault(f"colab {verb}: {output.strip()[-300:]}")

    def create(self, machine: Machine) -> None:
        flags = ["--gpu", self.gpu]
        if self.high_mem:
            flags.append("--high-mem")
        self.colab(machine, "new", *flags, seconds=900)

    def put(self, machine: Machine, file: Path, name: str) -> None:
        seconds = 300 + file.stat().st_size / SLOWEST_UPLOAD
        self.colab(machine, "upload", file, f"/content/{name}", seconds=seconds)

    def get(self, machine: Machine, name: str) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "file")
            try:
                self.colab(machine, "download", f"/content/{name}", file)
            except Fault as error:
                if "File or directory not found" in str(error):
                    return b""
                raise
            return file.read_bytes() if file.exists() else b""

    def start(self, machine: Machine) -> None:
        seconds = round(machine.asked_at + (machine.seconds or LONGEST) - time.time())
        script = f"chmod 600 secrets.json && {UNPACK} && python3 -I {AGENT} . >agent.log 2>&1"  # it starts in /content
        code = machine.folder / "kernel.py"
        code.write_text(KERNEL.format(seconds=seconds, script=script))
        self.waiting = start_detached(self.command(machine, "exec", "-f", code, "--timeout", seconds + 600))

    def is_gone(self, machine: Machine) -> bool:
        return f"Session '{machine.name}' not found" in self.colab(machine, "status")  # which exits with 0

    def destroy(self, machine: Machine) -> None:
        self.colab(machine, "stop")
        if not self.is_gone(machine):
            raise Fault(f"the runtime {machine.name} is still there")
        if waiting := getattr(self, "waiting", None):
            waiting.terminate()
