"""Two sites on one machine: network namespaces, joined by a link that may be slow. Needs root and iproute2.

Not every kernel has netem, so the slow link is this file run as a process, which carries packets between two tun
devices.
"""

import collections
import contextlib
import fcntl
import os
import select
import shutil
import struct
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

DEVICE = "link0"
TUNSETIFF = 0x400454CA  # from linux/if_tun.h
TUN_WITHOUT_HEADER = 0x1001  # IFF_TUN | IFF_NO_PI
QUEUE_SECONDS = 0.1  # a router's buffer: packets that would wait longer are dropped


@dataclass
class Site:
    namespace: str
    address: str

    def inside(self) -> list[str]:
        """Goes before a command."""
        return ["ip", "netns", "exec", self.namespace]


def is_possible() -> bool:
    return os.geteuid() == 0 and bool(shutil.which("ip"))


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)


@contextlib.contextmanager
def two_sites(delay_ms: float = 0, mbit: float = 0) -> Iterator[list[Site]]:
    """The delay and the rate hold in each direction. With no rate, the link is a plain veth pair."""
    sites = [Site(f"lt{uuid.uuid4().hex[:10]}", f"10.77.0.{number}") for number in (1, 2)]
    names = [site.namespace for site in sites]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
        if mbit:
            command = [sys.executable, "-I", __file__, str(delay_ms), str(mbit), *names]
            carrier = cleanup.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            cleanup.callback(carrier.kill)
            is_ready = carrier.stdout and carrier.stdout.readline()
            assert is_ready, "no tun device could be made"
            for name in names:
                ip("link", "set", name, "netns", name, "name", DEVICE, "txqueuelen", "10000")
        else:
            ip("-n", names[0], "link", "add", DEVICE, "type", "veth", "peer", DEVICE, "netns", names[1])
        for site in sites:
            ip("-n", site.namespace, "address", "add", f"{site.address}/24", "dev", DEVICE)
            for device in ("lo", DEVICE):
                ip("-n", site.namespace, "link", "set", device, "up")
        yield sites


class _Direction:
    """Packets on their way from one tun device to the other."""

    def __init__(self, source: int, target: int, delay: float, bytes_per_s: float) -> None:
        self.source = source
        self.target = target
        self.delay = delay
        self.bytes_per_s = bytes_per_s
        self.in_flight: collections.deque[tuple[float, bytes]] = collections.deque()  # with the time of arrival
        self.busy_until = 0.0

    def take_in(self, now: float) -> None:
        with contextlib.suppress(BlockingIOError):
            while packet := os.read(self.source, 2048):
                if self.busy_until < now + QUEUE_SECONDS:
                    self.busy_until = max(self.busy_until, now) + len(packet) / self.bytes_per_s
                    self.in_flight.append((self.busy_until + self.delay, packet))

    def deliver(self, now: float) -> None:
        while self.in_flight and self.in_flight[0][0] <= now:
            _, packet = self.in_flight.popleft()
            with contextlib.suppress(OSError):  # the other end is not up yet
                os.write(self.target, packet)


def _open_tun(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), TUN_WITHOUT_HEADER))
    return device


def carry(delay: float, bytes_per_s: float, names: list[str]) -> None:
    first, second = map(_open_tun, names)
    print("ready", flush=True)
    directions = [_Direction(first, second, delay, bytes_per_s), _Direction(second, first, delay, bytes_per_s)]
    while True:
        if any(direction.in_flight for direction in directions):
            time.sleep(0.002)  # packets go in bursts, which leaves the cores to training
        else:
            select.select([first, second], [], [])
        now = time.monotonic()
        for direction in directions:
            direction.take_in(now)
            direction.deliver(now)


if __name__ == "__main__":
    carry(float(sys.argv[1]) / 1000, float(sys.argv[2]) * 1e6 / 8, sys.argv[3:])
