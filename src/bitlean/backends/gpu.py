"""Whether a device runs the Triton kernels. Each kind is first checked against the reference."""

import importlib
import warnings
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch

from bitlean.backends import gpu_checks
from bitlean.backends.step import ParamStep
from bitlean.backends.uploads import is_capturing
from bitlean.formats.schemes import SCHEMES
from bitlean.native.library import select_kernels
from bitlean.numerics.weight_format import WeightFormat

FAMILIES = ("optimizers", "layers", "attention")

_passed: set[tuple[str, torch.device, Hashable]] = set()
_failures: dict[tuple[str, torch.device], str] = {}


def checked_device(name: torch.device | str, usual_index: int | None = None) -> torch.device:
    """Raise ValueError unless this machine has the device. One without a number gets one."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"{name!r} is no device: name one such as cpu, cuda or cuda:1") from None
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.index is None and usual_index is not None:
        device = torch.device(device.type, usual_index)
    present = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if present and present.type == device.type else 0
    if (device.index or 0) >= count:
        raise ValueError(
            f"there is no {device}: torch {torch.__version__} finds {count} of that kind. Choose "
            "another device, or install a build of torch for it"
        )
    return torch.device(
        device.type,
        torch.accelerator.current_device_index() if device.index is None else device.index,
    )


def wants_triton(device: torch.device) -> bool:
    kernels = select_kernels()
    if device.type == "cuda":
        return not kernels.is_forced
    return device.type == "cpu" and kernels.name == "triton"


def optimizer_backend(job: ParamStep) -> Any:
    """Return the module, or None for the reference."""
    device = job.param.device
    kind = job.update.rule, len(job.update.coefficients), job.storage, job.param.dtype
    if not (wants_triton(device) and _works("optimizers", device, kind, gpu_checks.check_step)):
        return None
    backend = _module("optimizers")
    return backend if backend.accepts(job) else None


def linear_backend(device: torch.device, format: WeightFormat, dtype: torch.dtype) -> Any:
    if format.scheme not in SCHEMES:  # GGUF's types have kernels only on a CPU
        return None
    kind = format.scheme, format.signs, dtype
    works = wants_triton(device) and _works("layers", device, kind, gpu_checks.check_products)
    return _module("layers") if works else None


def has_packed_attention(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    fits = dtype.itemsize == 2 and head_size % 8 == 0 and head_size <= 256
    kind = dtype, head_size
    return (
        fits
        and wants_triton(device)
        and _works("attention", device, kind, gpu_checks.check_attention)
    )


def failure_of(family: str, device: torch.device) -> str | None:
    return _failures.get((family, device))


@cache
def _module(family: str) -> Any:
    names = {
        "optimizers": "bitlean.backends.triton.optimizer_step",
        "layers": "bitlean.backends.triton.linear",
        "attention": "torch.nn.attention.varlen",
    }
    return importlib.import_module(names[family])


def _works(family: str, device: torch.device, kind: Any, check: Callable[..., None]) -> bool:
    if (family, device) in _failures:
        return False
    if (family, device, kind) in _passed:
        return True
    if is_capturing(device):
        raise RuntimeError("bitlean checks a kernel at its first use: run once before capturing")
    # Whatever goes wrong, from a missing compiler to a wrong result, the reference still works.
    try:
        with torch.no_grad(), torch.device("cpu"), torch.autocast(device.type, enabled=False):
            check(_module(family), device, *kind)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        _failures[family, device] = f"{type(error).__name__}: {cause}"
        warnings.warn(
            f"on {device}, bitlean's {family} run on plain PyTorch, which is far slower, since "
            f"their kernels failed a check ({_failures[family, device]}). They need Triton 3.6 or "
            "later, a C compiler and compute capability 8.0",
            stacklevel=2,
        )
        return False
    _passed.add((family, device, kind))
    return True
