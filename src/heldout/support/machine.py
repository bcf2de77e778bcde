"""The cores and memory that this process may use, and what the machine's own programs report."""

import ctypes
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

from heldout.support.errors import require

# True while this process is a user's own, in which a function such as `heldout.train` was called.
EMBEDDED = ContextVar("embedded", default=False)
# The limits of `ulimit -v` and `ulimit -d`, and what counts against each in /proc/self/status.
_ULIMITS = {resource.RLIMIT_AS: "VmSize", resource.RLIMIT_DATA: "VmData"}


def output_of(*command: str) -> str:
    """Return what a program prints, or nothing if it is missing, fails or hangs."""
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return ""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_busy() -> bool:
    """Return whether other processes are using this one's cores. Only Linux can tell."""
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


def memory_bytes(root: Path = Path("/")) -> int:
    """Return the physical memory, or the limit of this job or container where that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [limit for kind in _ULIMITS if (limit := resource.getrlimit(kind)[0]) > 0]
    for file in _limit_files(root):
        with suppress(OSError, ValueError):  # absent at this level, or "max"
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    """Yield the limit files of this cgroup and its parents, since SLURM limits a task's parent."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                if not controllers:  # version 2
                    yield root / "sys/fs/cgroup" / each / "memory.max"
                elif "memory" in controllers.split(","):
                    yield root / "sys/fs/cgroup/memory" / each / "memory.limit_in_bytes"


def available_memory() -> int:
    """Return how many more bytes this process may allocate, given what it already uses."""
    status = ""
    with suppress(OSError):  # only Linux has this file
        status = Path("/proc/self/status").read_text(errors="replace")
    used = {key: 1024 * int(size) for key, size in re.findall(r"(\w+):\s+(\d+) kB", status)}
    # Pages that are mapped from files can be evicted, so only anonymous memory counts.
    headroom = [memory_bytes() - used.get("RssAnon", 0)]
    for kind, key in _ULIMITS.items():
        if (limit := resource.getrlimit(kind)[0]) > 0:
            headroom.append(limit - used.get(key, 0))
    return max(0, min(headroom))


def require_memory(needed: float, what: str, fix: str, available: int | None = None) -> None:
    """Refuse a job that needs more bytes than `available`, by default `available_memory()`."""
    if available is None:
        is_short = sys.platform == "linux" and needed > available_memory()
        if is_short and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.malloc_trim(0)  # the blocks that glibc keeps for reuse count as used
        available = available_memory()
    require(
        needed <= available,
        f"{what} needs about {needed / 1e9:,.2f} GB of memory, and {available / 1e9:,.2f} GB is "
        f"available.\n{fix}",
    )
