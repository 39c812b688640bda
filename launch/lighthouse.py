"""`loratrain lighthouse`: the server that tells DiLoCo replicas who else is there. No weights pass through it."""

import contextlib
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tyro

from loratrain import InputError
from loratrain.plugins.diloco._roster import host_and_port, torchft


@dataclass
class Lighthouse:
    """Serve one group of DiLoCo replicas until Ctrl-C. It keeps no state, so it can be restarted at any time."""

    address: str = "127.0.0.1:29510"
    """Where to listen. Whoever reaches it can join or stop the group: use a private network."""
    dead_seconds: float = 10.0
    """A replica that is silent for this long counts as gone, and the others go on."""
    straggler_seconds: float = 600.0
    """How long a majority waits at a sync for a replica that is alive but late. It is healed when it comes."""

    @contextlib.contextmanager
    def serving(self) -> Iterator[str]:
        """Yields HOST:PORT. Port 0 takes a free one."""
        host, port = host_and_port(self.address, "The lighthouse's address")
        if self.dead_seconds < 1 or self.straggler_seconds < 0:
            raise InputError("--dead-seconds must be at least 1, and --straggler-seconds at least 0.")
        coordination = torchft("coordination")
        try:
            server = coordination.LighthouseServer(
                bind=f"{socket.gethostbyname(host)}:{port}",
                min_replicas=1,
                join_timeout_ms=int(1000 * self.straggler_seconds),
                quorum_tick_ms=100,
                heartbeat_timeout_ms=int(1000 * self.dead_seconds),
            )
        except (OSError, RuntimeError) as error:
            raise InputError(f"The lighthouse can't listen on {self.address}: {error}. Choose another.") from None
        try:
            yield f"{host}:{server.address().rpartition(':')[2]}"
        finally:
            server.shutdown()


def main(argv: Sequence[str], prog: str) -> None:
    lighthouse = tyro.cli(Lighthouse, args=argv, prog=prog)
    with lighthouse.serving() as address, contextlib.suppress(KeyboardInterrupt):
        print(f"Listening. Give each replica --diloco.lighthouse {address}", flush=True)
        while True:  # signal.pause() would miss a Ctrl-C that came just before it
            time.sleep(1)
