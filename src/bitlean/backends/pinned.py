"""Pinned host memory of a tensor's own size. torch's allocator rounds up to a power of two."""

import mmap
import weakref

import torch
from torch import Tensor

_LEAST_BYTES = 2**20  # below this, the rounding costs less than a registration
_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


def pinned(tensor: Tensor) -> Tensor:
    """Return its values, contiguous and pinned."""
    if tensor.nbytes < _LEAST_BYTES or (tensor.is_contiguous() and tensor.is_pinned()):
        return tensor.contiguous().pin_memory()
    # Pages of its own, since none may be registered twice.
    pages = mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_COPY)
    result = torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
    address = result.data_ptr()
    torch.cuda.check_error(
        torch.cuda.cudart().cudaHostRegister(address, tensor.nbytes, _FOR_ALL_DEVICES)
    )
    weakref.finalize(result.untyped_storage(), _release, address, pages).atexit = False
    return result


def _release(address: int, pages: mmap.mmap) -> None:
    """Holding `pages` keeps them mapped until no copy can be under way."""
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(address)
