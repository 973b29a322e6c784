"""Starting kernels. With few rows, that takes longer than they run."""

from typing import Any

import torch
import triton

IS_INTERPRETED: bool = triton.knobs.runtime.interpret


def cdiv(count: int, size: int) -> int:
    """Triton's own takes microseconds."""
    return -(-count // size)


def power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


def launch(
    kernel: Any, programs: int, device: torch.device, *arguments: Any, **options: Any
) -> Any:
    """Return the compiled kernel, unless it was interpreted."""
    # Triton runs on the current device, wherever the tensors are.
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        return kernel[(programs,)](*arguments, **{"enable_fp_fusion": True} | options)


class Launcher:
    """A kernel with all but its first arguments. After one call, it skips Triton's search for the
    compiled code, so later calls must bring tensors of the same dtypes and alignment."""

    def __init__(
        self, kernel: Any, programs: int, device: torch.device, *last: Any, **options: Any
    ) -> None:
        self._kernel, self._programs, self._device = kernel, programs, device
        self._last, self._options, self._index = last, options, device.index
        self._run: Any = None

    def __call__(self, *first: Any) -> None:
        if self._run and torch._C._cuda_getDevice() == self._index:
            self._run(*first, *self._rest, stream=torch._C._cuda_getCurrentRawStream(self._index))
            return
        arguments = *first, *self._last
        compiled = launch(self._kernel, self._programs, self._device, *arguments, **self._options)
        if self._device.type == "cuda":
            constants = (self._options[name] for name in self._kernel.arg_names[len(arguments) :])
            self._rest: tuple[Any, ...] = (*self._last, *constants)
            self._run = compiled[self._programs, 1, 1]
