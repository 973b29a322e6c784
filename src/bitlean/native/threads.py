"""How many threads the engine takes."""

import math
import os
import sys
from contextlib import suppress
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

from bitlean.errors import UserError
from bitlean.native.abi import MAX_THREADS


def checked_threads(threads: Any) -> int | None:
    """None leaves the number to `default_threads`."""
    if threads is None:
        return None
    if type(threads) is bool or not (
        isinstance(threads, Integral) and 1 <= int(threads) <= MAX_THREADS
    ):
        raise UserError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return int(threads)


def default_threads() -> int:
    """One for each CPU that the process may use, unless torch or OpenMP was told to take fewer."""
    threads = min(usable_cpus(), MAX_THREADS)
    if torch_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return min(threads, int(torch_threads()))
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(threads, int(asked)) if asked.isdecimal() and int(asked) else threads


def usable_cpus() -> int:
    """Within the process's affinity, which may change, and its container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cpus or 1, cpu_quota())


def control_groups(controller: str, root: Path) -> set[Path]:
    """This process's, and those above it."""
    groups = {Path()}  # in a container, the mount itself is the process's group
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(name.lstrip("/"))
                groups |= {own, *own.parents}
    return groups


@cache
def cpu_quota(root: Path = Path("/")) -> int:
    """The least of the quotas of its control groups."""
    mount, quotas = root / "sys/fs/cgroup", [MAX_THREADS]
    for group in control_groups("cpu", root):
        older = [mount / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([mount / group / "cpu.max"], older):
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas)
