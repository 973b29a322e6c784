"""The limits of this machine, on torch's threads."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from bitlean.backends.cpu.tensors import training_runtime
from bitlean.errors import UserError
from bitlean.native.abi import check_status
from bitlean.native.library import select_kernels


class Limits(NamedTuple):
    """Each is for one second."""

    int8_products: float
    float_products: float  # by torch
    memory_bytes: float


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _rate(amount: float, *ways: Callable[[], object]) -> float:
    return amount / min(seconds_of(way) for way in ways * 5)


def memory_speed() -> float:
    """A product reads several streams at once, which some processors need to go fastest."""
    data = torch.ones(2**13, 2**14, dtype=torch.float32, device="cpu")
    return _rate(data.nbytes, lambda: data @ data[0], data.sum)


def limits() -> Limits:
    if not (kernels := select_kernels()).library:
        raise UserError(f"there are no native kernels to measure: {kernels.reason}")
    runtime, square = training_runtime(kernels), torch.ones(1024, 1024, device="cpu")
    floats = _rate(2**30, lambda: square @ square)
    count = int(floats / (100 if kernels.name == "scalar" else 5))
    peak = _rate(count, lambda: check_status(kernels.functions.bitlean_run_at_peak(runtime, count)))
    return Limits(peak, floats, memory_speed())
