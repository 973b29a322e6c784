"""The product of a few rows with a weight that is decoded in registers, on the tensor cores."""

import triton
import triton.language as tl

from bitlean.backends.triton import weight_codes
from bitlean.backends.triton.elements import load_floats


@triton.jit(
    do_not_specialize=["count", "first_row", "block_shift", "float_count"],
    do_not_specialize_on_alignment=["input", "bias", "output"],
)
def multiply_few_rows(
    input: tl.tensor,
    prepared: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    weight: tl.tuple,
    first_row: tl.tensor,
    rows: tl.tensor,
    stored_rows: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    block_shift: tl.tensor,
    float_count: tl.tensor,
    KIND: tl.constexpr,
    TOKENS: tl.constexpr,
    HEIGHT: tl.constexpr,
    RUNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`prepared` is the input as the stored rows were treated.

    The warps share out runs of DEPTH columns, so that a small weight too fills the device. A run
    lies within a row, and has one scale.
    """
    DTYPE: tl.constexpr = prepared.dtype.element_ty
    # Neighbouring programs take the same weights, which the second then finds in the cache.
    tiles = tl.cdiv(count, TOKENS)
    token = (tl.program_id(0) % tiles).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    top = first_row // 16 * 16 + (tl.program_id(0) // tiles).to(tl.int64) * HEIGHT
    stored = top + tl.arange(0, HEIGHT)
    row, end = stored[None, :, None], first_row + rows
    is_stored = row < (tl.cdiv(end, 16) * 16 if KIND == "int4" else end)
    sources = prepared + token[None, :, None] * width
    has_token, along = token < count, tl.arange(0, DEPTH)[None, None, :]

    sums = tl.zeros((RUNS, HEIGHT, TOKENS), tl.float32)
    # With stages named here, the scales too are fetched ahead.
    for first in tl.range(0, width, RUNS * DEPTH, num_stages=3):
        column = first + DEPTH * tl.arange(0, RUNS)[:, None, None]
        mask = is_stored & (column < width)
        inputs = tl.load(
            sources + column + along, has_token[None, :, None] & (column < width), other=0.0
        )
        if KIND == "int4":
            values, scales = weight_codes.int4_groups(weight, row, column, width, mask, DTYPE)
            sums += tl.dot(values, inputs.permute(0, 2, 1), input_precision="tf32x3") * scales
        elif KIND == "nibbles":
            places = (row * (width // 32) + column // 32) * 4
            places += tl.arange(0, DEPTH // 8)[None, None, :]
            words = tl.load(weight[0].to(tl.pointer_type(tl.int32)) + places, mask, other=0)
            values = weight_codes.nibble_values(
                weight, words.reshape(RUNS, HEIGHT, DEPTH // 32, 4), DTYPE
            )
            # In this order of columns, the tensor cores want a word's values from the same thread.
            values = values.permute(0, 1, 2, 4, 3, 5).reshape(RUNS, HEIGHT, DEPTH)
            inputs = inputs.reshape(RUNS, TOKENS, DEPTH // 32, 4, 2, 4).permute(0, 2, 4, 3, 5, 1)
            inputs = inputs.reshape(RUNS, DEPTH, TOKENS)
            scales = weight_codes.block_scales(weight, row * width + column >> block_shift, mask)
            sums += tl.dot(values, inputs, input_precision="tf32x3") * scales
        else:
            codes = tl.load(weight[0] + row * width + column + along, mask, other=0)
            values = weight_codes.byte_values(codes, KIND, DTYPE)
            sums = tl.dot(values, inputs.permute(0, 2, 1), sums, input_precision="tf32x3")

    totals, has_row = tl.sum(sums, 0), (first_row <= stored) & (stored < end)
    if KIND != "int4" and KIND != "nibbles":
        totals *= tl.load(weight[1] + stored, has_row, other=0.0)[:, None]
    if weight[2] is not None:
        each = tl.arange(0, 8)[:, None, None]
        is_float = each < float_count
        places = token[None, None, :] * columns + tl.load(weight[2] + each, is_float, other=0)
        kept = load_floats(input + places, is_float & has_token[None, None, :])
        exact = tl.load(weight[3] + each * stored_rows + row, is_float & (row < end), other=0.0)
        totals += tl.sum(kept * exact, 0)
    if bias is not None:
        totals += load_floats(bias + stored - first_row, has_row)[:, None]
    places = token[None, :] * rows + (stored - first_row)[:, None]
    tl.store(output + places, totals, has_row[:, None] & has_token[None, :])
