"""The kernels that a fused model runs on, and the memory that its passes share."""

import ctypes
import math
import threading
import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitlean.backends.cpu.tensors import DTYPES, training_runtime
from bitlean.native import abi
from bitlean.native import training_abi as jobs
from bitlean.native.library import Kernels

_LINE = 64  # bytes; attention reads up to one past its last row


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _allocate(count: int) -> NDArray[np.uint8]:
    """NumPy asks for huge pages, which spares a large tensor most of its page faults."""
    memory = np.empty(count + 2 * _LINE, np.uint8)
    return memory[(first := -memory.ctypes.data % _LINE) : first + count]


def new_bytes(count: int) -> Tensor:
    return torch.from_numpy(_allocate(count))


def kept_rows(kept: Tensor | None, count: int) -> abi.Rows:
    """Describe what `room_to_keep` gave, if anything, to the library."""
    if kept is None:
        return abi.Rows(None, 0, count)
    return abi.Rows(kept.data_ptr(), DTYPES.get(kept.dtype, jobs.KEPT_INT8), count)


class Buffers(threading.local):
    """Reused from block to block and from step to step, so that they stay in the cache."""

    def __init__(self) -> None:
        self._by_name: dict[str, Tensor] = {}
        self._views: dict[tuple[str, int], Tensor] = {}
        self._spare: dict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def __reduce__(self) -> tuple[type["Buffers"], tuple[()]]:
        return Buffers, ()

    def bytes(self, name: str, count: int) -> Tensor:
        if name not in self._by_name or self._by_name[name].shape[0] < count:
            self._by_name.pop(name, None)
            self._views.clear()
            with torch.inference_mode(False):
                self._by_name[name] = new_bytes(count)
        return self._by_name[name][:count]

    def floats(self, name: str, rows: int, width: int) -> Tensor:
        """Each block asks for the same few, and making a view takes three calls of torch."""
        view = self._views.get(key := (name, width))
        if view is None or view.shape[0] != rows:
            with torch.inference_mode(False):
                view = self.bytes(name, 4 * rows * width).view(torch.float32).view(rows, width)
            self._views[key] = view
        return view

    def gradient(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A tensor of its own. Once it is freed its memory serves the next, since having the system
        clear new pages for all gradients would take a tenth of a step."""
        spare = self._spare[count := dtype.itemsize * math.prod(shape)]
        memory = spare.pop() if spare else _allocate(count)
        weakref.finalize(lent := memory[:], spare.append, memory)
        return torch.from_numpy(lent).view(dtype).view(shape)


class Workspace:
    """What one call of a fused model computes with.

    With `is_faithful`, the forward pass multiplies by quantized weights as they are stored, where
    int8 would round them a second time.
    """

    def __init__(
        self, kernels: Kernels, buffers: Buffers, is_int8: bool, is_faithful: bool = False
    ) -> None:
        self.kernels, self.buffers = kernels, buffers
        self.is_int8, self.is_faithful = is_int8, is_faithful
        self._runtime = training_runtime(kernels)

    def run(self, kernel: str, job: ctypes.Structure) -> None:
        function = getattr(self.kernels.functions, f"bitlean_{kernel}")
        abi.check_status(function(self._runtime, job))

    def room_to_keep(self, rows: int, width: int, is_sensitive: bool = False) -> Tensor:
        """A softmax magnifies the rounding of its queries and keys, so they are sensitive."""
        if self.is_int8 and not is_sensitive:
            size = -(-width // jobs.KEPT_BLOCK) * jobs.KEPT_BLOCK_BYTES
            return torch.empty((rows, size), dtype=torch.int8, device="cpu")
        dtype = torch.bfloat16 if self.is_int8 else torch.float32
        return torch.empty((rows, width), dtype=dtype, device="cpu")
