"""What this machine has to offer."""

import ctypes
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from heldout.support.errors import require


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def is_busy() -> bool:
    """Whether other processes are using cores that this one would take. Known only on Linux."""
    running = []
    with suppress(OSError, ValueError, IndexError):
        for _ in range(5):
            running.append(int(Path("/proc/loadavg").read_text().split()[3].split("/")[0]))
            time.sleep(0.002)
    return min(running, default=1) - 1 + cores() > (os.cpu_count() or 1)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it returns each to the system, and a training
    step then spends up to a third of its time in page faults."""
    trim_threshold, mmap_max = -1, -4  # mallopt's option numbers
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 1 << 30)


def memory_bytes() -> int:
    """Physical memory, or the container's limit where that is lower."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def require_memory(needed: float, what: str, fix: str, available: int | None = None) -> None:
    available = available or memory_bytes()
    require(
        needed <= available,
        f"{what} needs about {needed / 1e9:,.1f} GB of memory, and there is "
        f"{available / 1e9:,.1f} GB.\n{fix}",
    )
