"""Rounding matrices on a CUDA device, and multiplying them by whichever way is faster there."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv

from bitlean.backends.triton import product_kernel, rounding_kernels
from bitlean.backends.triton.elements import IS_INTERPRETED, as_elements, launch
from bitlean.backends.uploads import is_capturing
from bitlean.formats.layouts import padded_width

MAX_DEPTH = 2**17  # 127 * 128 times this fits 32 bits
_FP8 = torch.float8_e4m3fn
_TIMED_CALLS = 5
# From here on, a second pass over the sums is short beside cuBLAS's product.
_LARGE_FP8_PRODUCT = 2**36
_torch_is_faster: dict[tuple[Any, ...], bool] = {}


class Rounded(NamedTuple):
    codes: Tensor  # [rows, padded columns] of int8 or e4m3
    scales: Tensor


class FloatColumns(NamedTuple):
    input: Tensor  # contiguous rows
    numbers: Tensor
    values: Tensor  # [numbers, outputs]


def _pass(
    name: str,
    rows: Tensor,
    rotation: int,
    signs: bool,
    float_columns: Tensor | None,
    factors: Tensor | None,
    *results: Tensor | None,
) -> None:
    count, columns = rows.shape
    width, span = padded_width(columns), rotation if rotation > 1 else 128
    # Factors can take a float16 out of its range, and the interpreter cannot multiply bfloat16.
    dot = tl.float16 if rows.dtype is torch.float16 and factors is None else tl.float32
    dot = tl.bfloat16 if rows.dtype is torch.bfloat16 and not IS_INTERPRETED else dot
    height = 64 if dot is tl.float32 else 128  # what fits into shared memory beside the rotation
    launch(
        rounding_kernels.round_rows,
        cdiv(count, height) * cdiv(width, span),
        rows.device,
        *(as_elements(rows), *rows.stride(), count, columns, width, factors),
        *(float_columns, 0 if float_columns is None else len(float_columns)),
        *results,
        PASS=name,
        ROTATION=rotation,
        SIGNS=signs,
        DOT=dot,
        HEIGHT=height,
        SPAN=span,
        num_warps=8,
    )


def rotated(rows: Tensor, rotation: int, signs: bool, float_columns: Tensor | None) -> Tensor:
    """Return the rows as a weight's were stored, in float32."""
    target = rows.new_empty((len(rows), padded_width(rows.shape[1])), dtype=torch.float32)
    _pass("floats", rows, rotation, signs, float_columns, None, None, target, None)
    return target


def rounded(
    rows: Tensor,
    rotation: int,
    float_columns: Tensor | None = None,
    factors: Tensor | None = None,
    kind: str = "int8",
    signs: bool = False,
) -> Rounded:
    """`rows` may have any strides. `factors` has one for each column."""
    count, columns = rows.shape
    peaks = rows.new_zeros(count, dtype=torch.int32)
    codes = rows.new_empty((count, padded_width(columns)), dtype=torch.int8)
    scales = rows.new_empty(count, dtype=torch.float32)
    _pass("peaks", rows, rotation, signs, float_columns, factors, peaks, None, None)
    _pass(kind, rows, rotation, signs, float_columns, factors, peaks, codes, scales)
    return Rounded(codes if kind == "int8" else codes.view(_FP8), scales)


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
        sums = as_elements(torch._scaled_mm(left.codes, right.codes.T, one, one, out_dtype=narrow))
    if sums_by_torch:
        tile = {"HEIGHT": 32, "WIDTH": 128, "DEPTH": 32, "num_warps": 4}
    exact: tuple[Any, ...] = (None, 0, None, None, 0, 0)
    if floats:
        input, numbers, values = floats
        exact = as_elements(input), input.stride(0), numbers, values, values.stride(0), len(numbers)
    launch(
        product_kernel.multiply,
        cdiv(rows, tile["HEIGHT"]) * cdiv(columns, tile["WIDTH"]),
        output.device,
        *(*left, *right, sums, rows, columns, depth, *exact),
        *(None if bias is None else as_elements(bias.contiguous()), as_elements(output)),
        **tile,
    )
    return output
