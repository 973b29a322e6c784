"""Decoding a quantized weight: into memory, or in registers for a product with a few rows.

`weight` is the tuple that `describe` in linear.py makes. KIND is "int8", "fp8", "fp8-e5m2",
"int4" or "nibbles".
"""

import triton
import triton.language as tl

from bitlean.backends.triton.elements import load_floats, store_floats
from bitlean.backends.triton.rounding_kernels import rotate, with_signs


@triton.jit
def _byte_values(codes: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """fp8 is read as part of a half, since older devices have no such type."""
    if KIND == "int8":
        values = codes.to(tl.float32)
    elif KIND == "fp8":
        halves = (codes.to(tl.int32) & 128) << 8 | (codes.to(tl.int32) & 127) << 7
        values = halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:
        tl.static_assert(KIND == "fp8-e5m2", "no decoder for this kind of weight")
        values = (codes.to(tl.int32) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return values


@triton.jit
def _int4_values(
    weight: tl.tuple, row: tl.tensor, column: tl.tensor, width: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """In the strips of formats/grouped_weights.py."""
    group, lane = (row >> 4) * (width >> 5) + (column >> 5), row & 15
    place = group * 256 + (column & 12) * 16 + lane * 4 + (column & 3)
    codes = tl.load(weight[0] + place, mask, other=0).to(tl.int32) >> ((column & 16) >> 2)
    # The 16 values are the bytes of four words.
    low = tl.where(codes & 4 == 0, -0x4052677F, -0x9152231)
    high = tl.where(codes & 4 == 0, 0x26190D01, 0x71594535)
    values = tl.where(codes & 8 == 0, low, high) << (24 - 8 * (codes & 3)) >> 24
    scales = tl.load(weight[1] + group * 16 + lane, mask, other=0.0)
    return values.to(tl.float32) * scales.to(tl.float32)


@triton.jit
def _block_scales(weight: tl.tuple, blocks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    _, scales, _, _, _, scale_codes, scale_table, scale_offset = weight
    if scale_codes is None:
        found = tl.load(scales + blocks, mask, other=0.0)
    else:
        shares = tl.load(scale_table + tl.load(scale_codes + blocks, mask, other=0).to(tl.int32))
        found = shares * tl.load(scales + (blocks >> 8), mask, other=0.0) + tl.load(scale_offset)
    return found


@triton.jit
def _nibble_groups(
    weight: tl.tuple, starts: tl.tensor, mask: tl.tensor, block_shift: tl.tensor
) -> tl.tuple:
    """Of the 32 weights from each of `starts`, the even and the odd ones, and their scale."""
    # A thread then holds as many weights as inputs, and none passes through shared memory.
    bytes = tl.max_contiguous((starts >> 5) * 16 + tl.arange(0, 16)[None, None, :], (1, 1, 4))
    pairs = tl.load(weight[0] + bytes, mask, other=0).to(tl.int32)
    even, odd = tl.load(weight[4] + (pairs >> 4)), tl.load(weight[4] + (pairs & 15))
    return even, odd, _block_scales(weight, starts >> block_shift, mask)


@triton.jit(do_not_specialize=["first_row", "rows", "block_shift", "float_count"])
def decode_rows(
    weight: tl.tuple,
    first_row: tl.tensor,
    rows: tl.tensor,
    stored_rows: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    block_shift: tl.tensor,
    float_count: tl.tensor,
    target: tl.tensor,
    KIND: tl.constexpr,
    WHOLE_GROUPS: tl.constexpr,
    ROTATION: tl.constexpr,
    SIGNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    spans = tl.cdiv(width, SPAN)
    row = (tl.program_id(0) // spans).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    first = tl.program_id(0) % spans * SPAN
    column, stored, has_row = first + tl.arange(0, SPAN), first_row + row, row < rows
    places = stored[:, None] * width + column[None, :]
    mask = has_row[:, None] & (column < width)[None, :]
    if KIND == "int4":
        values = _int4_values(weight, stored[:, None], column[None, :], width, mask)
    elif KIND != "nibbles":
        values = _byte_values(tl.load(weight[0] + places, mask, other=0), KIND)
        if ROTATION > 1:
            values = rotate(values, ROTATION, tl.float16)  # which holds any code
        if SIGNS:
            values = with_signs(values, column)
        values *= tl.load(weight[1] + stored, has_row, other=0.0)[:, None]
    elif WHOLE_GROUPS:
        group = first + 32 * tl.arange(0, SPAN // 32)[None, :, None]
        has_group = has_row[:, None, None] & (group < width)
        starts = stored[:, None, None] * width + group
        even, odd, scales = _nibble_groups(weight, starts, has_group, block_shift)
        values = tl.join(even * scales, odd * scales).reshape(HEIGHT, SPAN)
    else:
        pairs = tl.load(weight[0] + (places >> 1), mask, other=0).to(tl.int32)
        values = tl.load(weight[4] + tl.where(places & 1 == 0, pairs >> 4, pairs & 15))
        values *= _block_scales(weight, places >> block_shift, mask)
    if weight[2] is not None:
        for i in tl.static_range(8):
            place = tl.load(weight[2] + i, i < float_count, other=-1)
            if (place >= first) & (place < first + SPAN):
                exact = tl.load(weight[3] + i * stored_rows + stored, has_row, other=0.0)
                values = tl.where((column == place)[None, :], exact[:, None], values)
    outputs = target + row[:, None] * columns + column[None, :]
    store_floats(outputs, values, has_row[:, None] & (column < columns)[None, :])


@triton.jit(do_not_specialize=["count", "first_row", "block_shift", "float_count"])
def multiply_few_rows(
    weight: tl.tuple,
    first_row: tl.tensor,
    rows: tl.tensor,
    stored_rows: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    block_shift: tl.tensor,
    float_count: tl.tensor,
    input: tl.tensor,
    prepared: tl.tensor,
    count: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    KIND: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`prepared` is the input as the stored rows were treated. `width` is a multiple of 32."""
    # Neighbouring programs take the same weights, which the second then finds in the cache.
    token = (tl.program_id(0) % count).to(tl.int64)
    row = (tl.program_id(0) // count).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    stored, has_row, values = first_row + row, row < rows, prepared + token * width
    if KIND == "nibbles":
        partial = tl.zeros((HEIGHT, DEPTH // 32, 16), tl.float32)
        for first in range(0, width, DEPTH):
            group = first + 32 * tl.arange(0, DEPTH // 32)[None, :, None]
            starts = stored[:, None, None] * width + group
            has_group = has_row[:, None, None] & (group < width)
            even, odd, scales = _nibble_groups(weight, starts, has_group, block_shift)
            inputs = load_floats(values + group + tl.arange(0, 32)[None, None, :], group < width)
            even_inputs, odd_inputs = inputs.reshape(1, DEPTH // 32, 16, 2).split()
            partial += (even * even_inputs + odd * odd_inputs) * scales
        sums = tl.sum(tl.sum(partial, 2), 1)
    elif KIND == "int4":
        products = tl.zeros((HEIGHT, DEPTH), tl.float32)
        for first in range(0, width, DEPTH):
            column = first + tl.arange(0, DEPTH)[None, :]
            mask = has_row[:, None] & (column < width)
            decoded = _int4_values(weight, stored[:, None], column, width, mask)
            products += decoded * load_floats(values + column, column < width)
        sums = tl.sum(products, 1)
    else:
        products = tl.zeros((HEIGHT, DEPTH), tl.float32)
        for first in range(0, width, DEPTH):
            column = first + tl.arange(0, DEPTH)[None, :]
            mask = has_row[:, None] & (column < width)
            places = tl.max_contiguous(
                stored[:, None] * width + column,
                (1, 128 // values.dtype.element_ty.primitive_bitwidth),
            )
            codes = tl.load(weight[0] + places, mask, other=0)
            products += _byte_values(codes, KIND) * load_floats(values + column, column < width)
        sums = tl.sum(products, 1) * tl.load(weight[1] + stored, has_row, other=0.0)
    if weight[2] is not None:
        each = tl.arange(0, 8)[None, :]
        numbers = tl.load(weight[2] + each, each < float_count, other=0)
        kept = load_floats(input + token * columns + numbers, each < float_count)
        exact = weight[3] + each * stored_rows + stored[:, None]
        sums += tl.sum(kept * tl.load(exact, has_row[:, None] & (each < float_count), other=0.0), 1)
    if bias is not None:
        sums += load_floats(bias + row, has_row)
    store_floats(output + token * rows + row, sums, has_row)
