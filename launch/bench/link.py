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
TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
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
            assert carrier.stdout and carrier.stdout.readline(), "no tun device could be made"
            for name in names:
                ip("link", "set", name, "netns", name, "name", DEVICE, "txqueuelen", "10000")
        else:
            ip("-n", names[0], "link", "add", DEVICE, "type", "veth", "peer", DEVICE, "netns", names[1])
        for site in sites:
            ip("-n", site.namespace, "address", "add", f"{site.address}/24", "dev", DEVICE)
            for device in ("lo", DEVICE):
                ip("-n", site.namespace, "link", "set", device, "up")
        yield sites


def carry(delay: float, bytes_per_s: float, names: list[str]) -> None:
    ends = [os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK) for _ in names]
    for end, name in zip(ends, names, strict=True):
        fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH22x", name.encode(), TUN_WITHOUT_HEADER))
    print("ready", flush=True)
    flying: list[collections.deque[tuple[float, bytes]]] = [collections.deque(), collections.deque()]
    free_at = [0.0, 0.0]
    while True:
        if any(flying):
            time.sleep(0.002)  # packets go in lots, which leaves the cores to training
        else:
            select.select(ends, [], [])
        now = time.monotonic()
        for side, packets in enumerate(flying):
            with contextlib.suppress(BlockingIOError):
                while packet := os.read(ends[side], 2048):
                    if free_at[side] < now + QUEUE_SECONDS:
                        free_at[side] = max(free_at[side], now) + len(packet) / bytes_per_s
                        packets.append((free_at[side] + delay, packet))
            while packets and packets[0][0] <= now:
                with contextlib.suppress(OSError):  # the other end is not up yet
                    os.write(ends[1 - side], packets.popleft()[1])


if __name__ == "__main__":
    carry(float(sys.argv[1]) / 1000, float(sys.argv[2]) * 1e6 / 8, sys.argv[3:])
