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


def median_seconds(calls: dict[str, Callable], rounds: int = 60) -> dict[str, float]:
    """Time the calls in turns. One that takes over a quarter second joins every tenth round."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in [*calls.values()] * 3:  # the first calls make state, and may compile
        call()
    for round_number in range(rounds):
        # Rotated, so that no call always follows the same other.
        first = round_number % len(calls)
        for name in [*calls][first:] + [*calls][:first]:
            if round_number % 10 and min(times[name]) > 0.25:
                continue
            started = time.perf_counter()
            calls[name]()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(values) for name, values in times.items()}
