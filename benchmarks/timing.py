"""Timing contenders in turns, and setting their times side by side."""

import random
import statistics
import time
from collections.abc import Callable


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


def ratio(times: dict[str, dict[int, float]], peer: str, ours: str = "bitlean") -> str:
    return f"{speedup(times, peer, ours):.2f}x"


def milliseconds(times: dict[int, float]) -> str:
    median = statistics.median(times.values()) * 1e3
    return f"{median:,.{3 if median < 0.1 else 2 if median < 10 else 1}f} ms"


def beside_bitlean(times: dict[str, dict[int, float]], name: str) -> str:
    if name not in times:
        return ""
    median = milliseconds(times[name])
    return median if name == "bitlean" else f"{median} ({ratio(times, name)})"
