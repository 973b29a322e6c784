"""Decoding a quantized weight into memory."""

import triton
import triton.language as tl

from bitlean.backends.triton import weight_codes
from bitlean.backends.triton.rounding_kernels import hadamard, rotate, signs_of


@triton.jit(do_not_specialize=["first_row", "block_shift", "float_count"])
def decode_rows(
    target: tl.tensor,
    weight: tl.tuple,
    first_row: tl.tensor,
    rows: tl.tensor,
    stored_rows: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    block_shift: tl.tensor,
    float_count: tl.tensor,
    KIND: tl.constexpr,
    WHOLE_GROUPS: tl.constexpr,
    ROTATION: tl.constexpr,
    SIGNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """A program takes TILES tiles, one below the other."""
    # A table in float16 is finer than any target but float32.
    FINE: tl.constexpr = tl.float32 if target.dtype.element_ty == tl.float32 else tl.float16
    spans, end = tl.cdiv(width, SPAN), first_row + rows
    first = tl.program_id(0) % spans * SPAN
    top = first_row // 16 * 16 + (tl.program_id(0) // spans).to(tl.int64) * HEIGHT * TILES
    column, group = first + tl.arange(0, SPAN), first + 32 * tl.arange(0, SPAN // 32)[None, :, None]
    if ROTATION > 1:
        matrix = hadamard(ROTATION, tl.float16)  # which holds any code
    for tile in range(TILES):
        stored = top + tile * HEIGHT + tl.arange(0, HEIGHT)
        row, places = stored[:, None, None], stored[:, None] * width + column[None, :]
        mask = (stored < end)[:, None] & (column < width)[None, :]
        if KIND == "int4":
            has_group = (row < tl.cdiv(end, 16) * 16) & (group < width)
            values, scales = weight_codes.int4_groups(weight, row, group, width, has_group, FINE)
            values = (values.to(tl.float32) * scales).reshape(HEIGHT, SPAN)
        elif KIND != "nibbles":
            codes = tl.load(weight[0] + places, mask, other=0)
            if ROTATION > 1:
                values = rotate(weight_codes.byte_values(codes, KIND, tl.float16), matrix)
            else:
                values = weight_codes.byte_values(codes, KIND, tl.float32)
            if SIGNS:
                values *= signs_of(column)[None, :]
            values *= tl.load(weight[1] + stored, stored < end, other=0.0)[:, None]
        elif WHOLE_GROUPS:
            has_group, starts = (row < end) & (group < width), row * width + group
            places = (starts >> 3) + tl.arange(0, 4)[None, None, :]
            words = tl.load(weight[0].to(tl.pointer_type(tl.int32)) + places, has_group, other=0)
            values = weight_codes.nibble_values(weight, words[:, :, None, :], FINE)
            scales = weight_codes.block_scales(weight, starts >> block_shift, has_group)
            values = values.reshape(HEIGHT, SPAN // 32, 32).to(tl.float32) * scales
            values = values.reshape(HEIGHT, SPAN)
        else:
            pairs = tl.load(weight[0] + (places >> 1), mask, other=0).to(tl.int32)
            values = tl.load(weight[4] + tl.where(places & 1 == 0, pairs >> 4, pairs & 15))
            values *= weight_codes.block_scales(weight, places >> block_shift, mask)
        has_row = (first_row <= stored) & (stored < end)
        outputs = target + (stored - first_row)[:, None] * columns + column[None, :]
        tl.store(outputs, values, has_row[:, None] & (column < columns)[None, :])

    if weight[2] is not None:
        tl.debug_barrier()  # the float columns go over what other warps have stored
        each, own = tl.arange(0, 8)[:, None], top + tl.arange(0, HEIGHT * TILES)[None, :]
        place = tl.load(weight[2] + each, each < float_count, other=-1)
        is_own = (first <= place) & (place < first + SPAN) & (first_row <= own) & (own < end)
        exact = tl.load(weight[3] + each * stored_rows + own, is_own)
        tl.store(target + (own - first_row) * columns + place, exact, is_own)
