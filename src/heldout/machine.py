"""What this machine has to offer."""

import os
from contextlib import suppress
from pathlib import Path

from heldout.errors import require


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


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
