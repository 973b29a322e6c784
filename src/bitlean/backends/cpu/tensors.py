"""Tensors and torch's threads, as the native library takes them."""

import ctypes
import sys
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from bitlean.backends.threads import is_forked_thread
from bitlean.native import abi
from bitlean.native.library import Kernels
from bitlean.native.threads import default_threads

DTYPES = {getattr(torch, name): number for name, number in abi.DTYPES.items()}
_TORCH_LIBRARY = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}


def rows_of(tensor: Tensor) -> abi.Rows:
    """Of a contiguous tensor that is not empty."""
    return abi.Rows(tensor.data_ptr(), DTYPES[tensor.dtype], tensor.numel() // tensor.shape[-1])


def torch_runtime(kernels: Kernels, threads: int) -> abi.Runtime:
    """On torch's own threads, so that no second pool spins between its operations."""
    return abi.Runtime(_torch_parallel_for(), threads, kernels.number)


def training_runtime(kernels: Kernels) -> abi.Runtime:
    """The same, but on the engine's pool where torch's threads would hang or crawl."""
    threads = default_threads()
    # torch wakes all of its own for any parallel work, however few cores there are.
    if is_forked_thread() or torch.get_num_threads() > 2 * threads:
        return kernels.runtime(threads)
    return torch_runtime(kernels, threads)


@cache
def _torch_parallel_for() -> int | None:
    name = _TORCH_LIBRARY.get(sys.platform, "libtorch_cpu.so")
    bundled = Path(torch.__file__).parent / "lib" / name
    torch_library = ctypes.CDLL(str(bundled) if bundled.exists() else name)
    return ctypes.cast(torch_library.torch_parallel_for, ctypes.c_void_p).value
