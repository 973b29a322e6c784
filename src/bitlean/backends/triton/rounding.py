"""Rotating and rounding matrices on a CUDA device."""

from functools import cache
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from bitlean.backends.triton.launching import Launcher, cdiv, power_of_two_from
from bitlean.backends.triton.rounding_kernels import round_rows
from bitlean.formats.layouts import padded_width

_TILE = 2**13  # values: 64 for each thread of four warps
_LONGEST_WHOLE_ROW = 2**15  # bytes. It is rounded in registers, and so read only once.
_PROGRAMS_PER_PROCESSOR = 3


class Rounded(NamedTuple):
    codes: Tensor  # [rows, padded columns] of int8 or e4m3
    scales: Tensor


def rounded(
    rows: Tensor,
    rotation: int,
    float_columns: Tensor | None = None,
    factors: Tensor | None = None,
    code: torch.dtype = torch.int8,
    signs: bool = False,
) -> Rounded:
    """`rows` may have any strides. `factors` has one for each column."""
    count, width = len(rows), padded_width(rows.shape[1])
    codes = rows.new_empty((count, width), dtype=code)
    scales, peaks = rows.new_empty(count, dtype=torch.float32), None
    is_whole = rows.stride(1) == 1 and width * rows.itemsize <= _LONGEST_WHOLE_ROW
    settings = rows, rotation, signs, float_columns, is_whole, factors is not None
    # A Launcher each: the two passes are compiled apart.
    if not is_whole:
        peaks = rows.new_zeros(count, dtype=torch.int32)
        rounder(*settings)(rows, None, None, peaks, factors)
    rounder(*settings)(rows, codes, scales, peaks, factors)
    return Rounded(codes, scales)


def rounder(
    rows: Tensor,
    rotation: int,
    signs: bool,
    float_columns: Tensor | None,
    whole_rows: bool,
    has_factors: bool = False,
) -> Launcher:
    """Of `round_rows`, for rows laid out as these are. It takes that kernel's first five."""
    count, columns = rows.shape
    width = padded_width(columns)
    dot = tl.bfloat16 if rows.dtype is torch.bfloat16 else tl.float32
    if rows.dtype is torch.float16 and not has_factors:  # which can take it out of its range
        dot = tl.float16
    if whole_rows:
        span = power_of_two_from(width)
        tile = max(span, _TILE)
    elif rows.stride(1) == 1:
        span, tile = 2048, 2048 if count <= 64 else _TILE
    else:
        span, tile = 128, _TILE
    spans, height = cdiv(width, span), tile // span
    programs = cdiv(_PROGRAMS_PER_PROCESSOR * _processors(rows.device), spans)
    return Launcher(
        round_rows,
        spans * min(cdiv(count, height), programs),
        rows.device,
        *(float_columns, 0 if float_columns is None else len(float_columns)),
        *(*rows.stride(), count, columns, width),
        ROTATION=rotation,
        SIGNS=signs,
        DOT=dot,
        HEIGHT=height,
        SPAN=span,
        STAGES=1 if dot is tl.float32 else 2,  # what fits into shared memory beside the rotation
        num_warps=max(tile // 2048, 4),
    )


@cache
def _processors(device: torch.device) -> int:
    is_cuda = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if is_cuda else 1
