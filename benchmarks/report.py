"""Timing and printing, for all benchmarks."""

import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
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
    peers = (
        "torch",
        "triton",
        "transformers",
        "bitsandbytes",
        "torchao",
        "onnxruntime",
        "openvino",
        "ctranslate2",
    )
    print(", ".join(f"{name} {version(name)}" for name in peers if find_spec(name)))


def print_table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


@contextmanager
def new_plot(name: str, columns: int = 1):
    """Yield axes, and save their figure among the docs."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 * columns, 3.6), layout="constrained")
    yield figure.subplots(1, columns)
    (path := Path(__file__).parents[1] / "docs" / "plots" / f"{name}.svg").parent.mkdir(
        exist_ok=True
    )
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def time_in_turns(
    calls: dict[str, Callable],
    rounds: int = 120,
    slow: float = 0.4,
    warm_ups: int = 2,
    pause: float = 0.0,
) -> dict[str, dict[int, float]]:
    """Return each call's seconds by round. One that takes over `slow` joins every 30th round."""
    times: dict[str, dict[int, float]] = {name: {} for name in calls}
    for call in [*calls.values()] * warm_ups:  # the first calls make state, and may compile
        call()
    for round_number in range(rounds):
        # Shuffled, so that no call always follows the same other.
        for name in random.Random(round_number).sample([*calls], len(calls)):
            if round_number % 30 and min(times[name].values()) > slow:
                continue
            if pause:  # for the threads of another runtime to stop spinning
                time.sleep(pause)
            started = time.perf_counter()
            calls[name]()
            times[name][round_number] = time.perf_counter() - started
    return times


def speedup(times: dict[str, dict[int, float]], peer: str, ours: str = "bitlean") -> float:
    """The median of the peer's times over bitlean's in the same round."""
    return statistics.median(
        times[peer][turn] / times[ours][turn] for turn in times[peer] if turn in times[ours]
    )


def ratio(times: dict[str, dict[int, float]], peer: str, ours: str) -> str:
    return f"{speedup(times, peer, ours):.2f}x"


def milliseconds(times: dict[int, float]) -> str:
    median = statistics.median(times.values()) * 1e3
    return f"{median:,.{3 if median < 0.1 else 2 if median < 10 else 1}f} ms"


def beside_bitlean(times: dict[str, dict[int, float]], name: str) -> str:
    if name not in times:
        return ""
    median = f"{statistics.median(times[name].values()) * 1e3:,.1f} ms"
    return median if name == "bitlean" else f"{median} ({speedup(times, name):.2f}x)"
