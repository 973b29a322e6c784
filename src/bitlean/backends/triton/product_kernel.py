"""The product of two rounded matrices, with its scales, float columns and bias."""

import triton
import triton.language as tl

from bitlean.backends.triton.elements import load_floats

_GROUP = tl.constexpr(8)  # tiles go down this far before they go across, for the cache's sake


@triton.jit(do_not_specialize=["rows", "float_count"])
def multiply(
    left: tl.tensor,
    left_scales: tl.tensor,
    right: tl.tensor,
    right_scales: tl.tensor,
    given_sums: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    input: tl.tensor,
    input_stride: tl.tensor,
    float_columns: tl.tensor,
    float_values: tl.tensor,
    float_stride: tl.tensor,
    float_count: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """output = left * right^T. With `given_sums`, from torch, only the rest is done."""
    per_group = _GROUP * tl.cdiv(columns, WIDTH)
    top, place = tl.program_id(0) // per_group * _GROUP, tl.program_id(0) % per_group
    tall = tl.minimum(tl.cdiv(rows, HEIGHT) - top, _GROUP)
    row = (top + place % tall).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    column = (place // tall).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    has_row, has_column = row < rows, column < columns
    places, mask = row[:, None] * columns + column[None, :], has_row[:, None] & has_column[None, :]

    if given_sums is not None:
        values = load_floats(given_sums + places, mask)
    else:
        steps = tl.arange(0, DEPTH)
        lefts = left + (row % rows)[:, None] * depth + steps[None, :]
        rights = right + (column % columns)[None, :] * depth + steps[:, None]
        sums = tl.zeros(
            (HEIGHT, WIDTH), tl.int32 if left.dtype.element_ty == tl.int8 else tl.float32
        )
        for first in range(0, depth, DEPTH):
            a = tl.load(lefts + first, steps[None, :] < depth - first, other=0.0)
            b = tl.load(rights + first, steps[:, None] < depth - first, other=0.0)
            if left.dtype.element_ty == tl.int8:
                sums = tl.dot(a, b, sums, out_dtype=tl.int32)
            else:  # the tensor cores keep few bits of a sum of fp8 products
                sums = tl.dot(a, b, sums, max_num_imprecise_acc=DEPTH)
        values = sums.to(tl.float32)
    values *= tl.load(left_scales + row, has_row, other=0.0)[:, None]
    values *= tl.load(right_scales + column, has_column, other=0.0)[None, :]
    if float_columns is not None:
        each = tl.arange(0, 16)
        is_float = each < float_count
        numbers = tl.load(float_columns + each, is_float, other=0)
        kept_places = row[:, None] * input_stride + numbers[None, :]
        kept = load_floats(input + kept_places, has_row[:, None] & is_float[None, :])
        exact_places = each[:, None] * float_stride + column[None, :]
        exact = load_floats(float_values + exact_places, is_float[:, None] & has_column[None, :])
        values = tl.dot(kept, exact, values)
    if bias is not None:
        values += load_floats(bias + column, has_column)[None, :]
    tl.store(output + places, values, mask)
