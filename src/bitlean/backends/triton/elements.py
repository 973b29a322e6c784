"""Reading and writing floats. bfloat16 goes by its bits, which the interpreter gets right too."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

IS_INTERPRETED: bool = triton.knobs.runtime.interpret
ELEMENTS = {torch.float32: tl.float32, torch.bfloat16: tl.int16, torch.float16: tl.float16}


def as_elements(tensor: Tensor) -> Tensor:
    return tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor


def launch(
    kernel: Any, programs: int, device: torch.device, *arguments: Any, **options: Any
) -> None:
    # Triton runs on the current device, wherever the tensors are.
    with torch.cuda.device(device if device.type == "cuda" else -1):
        kernel[(programs,)](*arguments, **{"enable_fp_fusion": True} | options)


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.load(pointers, mask, other=0)
    if values.dtype == tl.int16:
        floats = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        floats = values.to(tl.float32)
    return floats


@triton.jit
def store_floats(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Rounds to nearest."""
    if pointers.dtype.element_ty == tl.int16:
        bits = values.to(tl.int32, bitcast=True)
        rounded = tl.where(values != values, 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16)
        tl.store(pointers, rounded.to(tl.int16), mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask)
