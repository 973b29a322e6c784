"""Timing and printing, for all benchmarks."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path

import torch

from bitlean.backends.cpu.library import select_kernels


def print_machine() -> None:
    cpuinfo = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(.+?)\s*: (.+)", cpuinfo.read_text() if cpuinfo.exists() else ""))
    cpu = fields.get("model name", platform.processor())
    if "cpu family" in fields:
        cpu += f" (family {fields['cpu family']}, model {fields['model']})"
    print(f"{cpu}, {torch.get_num_threads()} threads")
    print(
        f"kernels: bitlean {select_kernels().name}, torch {torch.backends.cpu.get_cpu_capability()}"
    )
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "bitsandbytes", "torchao")))


def print_table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def time_in_turns(calls: dict[str, Callable], rounds: int = 120) -> dict[str, dict[int, float]]:
    """Return each call's seconds by round. One that takes over 0.4 s joins every 30th round."""
    times: dict[str, dict[int, float]] = {name: {} for name in calls}
    for call in [*calls.values()] * 2:  # the first calls make state, and may compile
        call()
    for round_number in range(rounds):
        # Rotated, so that no call always follows the same other.
        first = round_number % len(calls)
        for name in [*calls][first:] + [*calls][:first]:
            if round_number % 30 and min(times[name].values()) > 0.4:
                continue
            started = time.perf_counter()
            calls[name]()
            times[name][round_number] = time.perf_counter() - started
    return times


def beside_bitlean(times: dict[str, dict[int, float]], name: str) -> str:
    """The median time, and for a peer the median of its ratios to bitlean's in the same round."""
    if name not in times:
        return ""
    median = f"{statistics.median(times[name].values()) * 1e3:,.1f} ms"
    if name == "bitlean":
        return median
    ratios = [seconds / times["bitlean"][turn] for turn, seconds in times[name].items()]
    return f"{median} ({statistics.median(ratios):.2f}x)"
