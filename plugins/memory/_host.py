"""The host's memory: what this process holds, what is free, and what glibc does with memory that is freed."""

import ctypes
import os
import sys
from pathlib import Path

TRIM_THRESHOLD = -1  # the options' numbers in malloc.h
MMAP_THRESHOLD = -3
LARGEST_ON_HEAP = 2**25  # bytes; glibc allows no more
SMALLEST_MAPPED = 2**22  # below that come the loss's and attention's scratch arrays, which are made all the time
LONG_PASS = 1536  # tokens, from which the holes in the heap are over a tenth of the peak
# As shares of a long pass's activations, measured with SmolLM2-135M in fp32.
HOLES = 0.5  # if all are on the heap
HOLES_WITHIN_A_BLOCK = 0.15  # if the heap is trimmed after each block that recomputes


def release_freed_memory() -> None:
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the system, and faults the next in page by page."""
    _mallopt(MMAP_THRESHOLD, LARGEST_ON_HEAP)
    _mallopt(TRIM_THRESHOLD, 2**31 - 1)


def map_tensors_from(size: int) -> None:
    """Tensors of so many bytes get pages of their own. On the heap they leave holes, which a later one doesn't fit."""
    _mallopt(MMAP_THRESHOLD, min(max(size, SMALLEST_MAPPED), LARGEST_ON_HEAP))


def _mallopt(option: int, value: int) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(option, value)


def resident_bytes() -> int:
    if sys.platform != "linux":
        return 0
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def free_host_bytes(root: Path = Path("/")) -> int:
    """What the system can give, or less where a container's or a batch job's control group sets a limit."""
    if not (root / "proc/meminfo").exists():
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = [1024 * _table(root / "proc/meminfo")["MemAvailable:"]]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):  # version 2, version 1
            continue
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / str(level).lstrip("/")
            limit = folder / ("memory.limit_in_bytes" if controllers else "memory.max")
            if limit.exists() and limit.read_text().strip().isdigit():
                used = _table(folder / "memory.stat")  # cached files don't count: they give way
                free.append(int(limit.read_text()) - used.get("anon", used.get("total_rss", 0)))
    return min(free)


def _table(path: Path) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}
