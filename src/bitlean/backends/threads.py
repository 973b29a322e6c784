"""Where torch's threads cannot serve: in a forked child, and where they outnumber the cores."""

import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch

Result = TypeVar("Result")

_MOST_THREADS = 256  # of a team, as in thread_team.cpp
# OpenMP believes that this thread still has its parent's pool, and would wait for it for ever.
_forked_thread: int | None = None


def _note_fork() -> None:
    global _forked_thread
    _forked_thread = threading.get_ident()
    usable_cores.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def safe_from_fork(work: Callable[[], Result]) -> Result:
    """Do work that uses torch. A new thread gets a new pool."""
    if threading.get_ident() != _forked_thread:
        return work()
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(work).result()


def team() -> tuple[int, bool]:
    """How many threads may wait for each other, and whether they can be torch's."""
    wanted = torch.get_num_threads()
    count = min(wanted, usable_cores(), _MOST_THREADS)
    # torch wakes all of its own for any parallel work.
    return count, wanted <= 2 * count and threading.get_ident() != _forked_thread


@cache
def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Within the process's affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(
                int, " ".join((cgroup / name).read_text() for name in names).split()
            )
        except (OSError, ValueError):  # no such file, or "max"
            continue
        if quota > 0:
            return min(cores or 1, math.ceil(quota / period))
    return cores or 1
