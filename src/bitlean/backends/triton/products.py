"""Multiplying rounded matrices on a CUDA device, by whichever way is faster there."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitlean.backends.triton import product_kernel
from bitlean.backends.triton.launching import cdiv, launch
from bitlean.backends.triton.rounding import Rounded
from bitlean.backends.uploads import is_capturing

MAX_DEPTH = 2**17  # 127 * 128 times this fits 32 bits
_TIMED_CALLS = 5
# From here on, a second pass over the sums is short beside cuBLAS's product.
_LARGE_FP8_PRODUCT = 2**36
_torch_is_faster: dict[tuple[Any, ...], bool] = {}


class FloatColumns(NamedTuple):
    input: Tensor  # contiguous rows
    numbers: Tensor
    values: Tensor  # [numbers, outputs]


def product(
    left: Rounded,
    right: Rounded,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    floats: FloatColumns | None = None,
) -> Tensor:
    """Return left * right^T."""
    (rows, depth), columns = left.codes.shape, len(right.codes)
    if depth > MAX_DEPTH:
        lefts, rights = (
            [side._replace(codes=piece.contiguous()) for piece in side.codes.split(MAX_DEPTH, 1)]
            for side in (left, right)
        )
        total = product(lefts[0], rights[0], torch.float32, bias, floats)
        for pieces in zip(lefts[1:], rights[1:], strict=True):
            total += product(*pieces, torch.float32)
        return total.to(dtype)
    run = partial(multiply, left, right, dtype, bias, floats)
    device = left.codes.device
    # torch's products want more than 16 rows, and columns in sixteens.
    if device.type != "cuda" or rows <= 16 or columns % 16 or right.codes.data_ptr() % 16:
        return run(False)
    # Timing chooses only between ways that give the same bits, which those of fp8 do not.
    if left.codes.dtype is not torch.int8:
        return run(rows * columns * depth >= _LARGE_FP8_PRODUCT)
    key = device, dtype, *(size.bit_length() for size in (rows, columns, depth))
    if key not in _torch_is_faster and not is_capturing(device):
        _torch_is_faster[key] = _seconds(partial(run, True), device) < _seconds(
            partial(run, False), device
        )
    try:
        return run(_torch_is_faster.get(key, False))
    except RuntimeError:  # cuBLAS has no int8 kernel for some sizes
        _torch_is_faster[key] = False
        return run(False)


def _seconds(call: Callable[[], Any], device: torch.device) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    try:
        call()
    except RuntimeError:
        return float("inf")
    start.record(stream := torch.cuda.current_stream(device))
    for _ in range(_TIMED_CALLS):
        call()
    end.record(stream)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def multiply(
    left: Rounded,
    right: Rounded,
    dtype: torch.dtype,
    bias: Tensor | None,
    floats: FloatColumns | None,
    sums_by_torch: bool,
) -> Tensor:
    (rows, depth), columns, sums = left.codes.shape, len(right.codes), None
    output = left.scales.new_empty((rows, columns), dtype=dtype)
    tile = {"HEIGHT": 128, "WIDTH": 128, "DEPTH": 128, "num_warps": 8, "num_stages": 3}
    if rows <= 16:
        tile = {"HEIGHT": 16, "WIDTH": 32, "DEPTH": 256, "num_warps": 2, "num_stages": 4}
    if sums_by_torch and left.codes.dtype is torch.int8:
        sums = torch._int_mm(left.codes, right.codes.T)
    elif sums_by_torch:
        one = left.scales.new_ones(())
        narrow = torch.bfloat16 if dtype is torch.bfloat16 else torch.float32
        sums = torch._scaled_mm(left.codes, right.codes.T, one, one, out_dtype=narrow)
    if sums_by_torch:
        tile = {"HEIGHT": 32, "WIDTH": 128, "DEPTH": 32, "num_warps": 4}
    exact: tuple[Any, ...] = (None, 0, None, None, 0, 0)
    if floats:
        input, numbers, values = floats
        exact = input, input.stride(0), numbers, values, values.stride(0), len(numbers)
    launch(
        product_kernel.multiply,
        cdiv(rows, tile["HEIGHT"]) * cdiv(columns, tile["WIDTH"]),
        output.device,
        *(*left, *right, sums, rows, columns, depth, *exact),
        *(None if bias is None else bias.contiguous(), output),
        **tile,
    )
    return output
