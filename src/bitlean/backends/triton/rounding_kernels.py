"""Rotating rows and rounding them to int8 or fp8, with one scale for each row."""

import triton
import triton.language as tl

from bitlean.backends.triton.elements import bits_of, from_bits
from bitlean.backends.triton.update_rules import maximum


@triton.jit
def _parity_signs(bytes: tl.tensor) -> tl.tensor:
    """-1 where an odd number of bits is set, else 1."""
    return from_bits(
        tl.full((1,), 0x6996, tl.int32) >> ((bytes ^ bytes >> 4) & 15) << 31 | 0x3F800000
    )


@triton.jit
def hadamard(SIZE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    sides = tl.arange(0, SIZE)
    return _parity_signs(sides[:, None] & sides[None, :]).to(DTYPE)


@triton.jit
def signs_of(column: tl.tensor) -> tl.tensor:
    """As in numerics/rotation.py."""
    return _parity_signs(column & (column & 127) >> 1)


@triton.jit
def rotate(values: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """On the tensor cores."""
    SIZE: tl.constexpr = matrix.shape[0]
    blocks = values.reshape(values.numel // SIZE, SIZE)
    return (tl.dot(blocks, matrix) * SIZE**-0.5).reshape(values.shape)


@triton.jit(do_not_specialize=["float_count"])
def round_rows(
    source: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    peaks: tl.tensor,
    factors: tl.tensor,
    float_columns: tl.tensor,
    float_count: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    ROTATION: tl.constexpr,
    SIGNS: tl.constexpr,
    DOT: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Rows are multiplied by any `factors`, lose their float columns, and are padded to `width`.

    Without `scales` they are only rotated. Rows that SPAN does not cover are rounded in two
    launches: one without a target, which raises `peaks`, and one that reads those.
    """
    spans = tl.cdiv(width, SPAN)
    column = tl.program_id(0) % spans * SPAN + tl.arange(0, SPAN)
    if factors is not None:
        multipliers = tl.load(factors + column, column < columns, other=0.0)
    else:
        multipliers = tl.full((SPAN,), 1.0, tl.float32)
    if SIGNS:
        multipliers *= signs_of(column)
    if float_columns is not None:
        for i in range(float_count):
            multipliers = tl.where(column == tl.load(float_columns + i), 0.0, multipliers)
    if factors is None:
        multipliers = multipliers.to(DOT)
    if ROTATION > 1:
        matrix = hadamard(ROTATION, DOT)

    # A program takes many tiles, since all that takes longer than one of them.
    first, step = tl.program_id(0) // spans * HEIGHT, tl.num_programs(0) // spans * HEIGHT
    for top in tl.range(first, rows, step, num_stages=STAGES):
        row = top + tl.arange(0, HEIGHT).to(tl.int64)
        places = row[:, None] * row_stride + column[None, :].to(tl.int64) * column_stride
        has_row = row < rows
        values = tl.load(source + places, has_row[:, None] & (column < columns)[None, :], other=0.0)
        if SIGNS or (factors is not None or float_columns is not None):
            values = values.to(multipliers.dtype) * multipliers[None, :]
        if ROTATION > 1:
            values = rotate(values.to(DOT), matrix)
        values = values.to(tl.float32)

        if target is None:
            peak = bits_of(tl.reduce(tl.abs(values), 1, maximum)) & 0x7FFFFFFF
            tl.atomic_max(peaks + row, peak, has_row, sem="relaxed")
        else:
            if scales is not None:
                if peaks is None:
                    peak = bits_of(tl.reduce(tl.abs(values), 1, maximum)) & 0x7FFFFFFF
                else:
                    peak = tl.load(peaks + row, has_row, other=0)
                values, scale = _codes(values, peak, target.dtype.element_ty)
                tl.store(
                    scales + row, scale, row < tl.where(tl.program_id(0) % spans == 0, rows, 0)
                )
            outputs = target + row[:, None] * width + column[None, :]
            tl.store(outputs, values, has_row[:, None] & (column < width)[None, :])


@triton.jit
def _codes(values: tl.tensor, peak: tl.tensor, CODE: tl.constexpr) -> tl.tuple:
    """As in numerics/int8_codes.py, a row beyond 2 ** 126 is lost, and one below 2 ** -118 zero."""
    LEVELS: tl.constexpr = 127.0 if CODE == tl.int8 else 448.0
    is_lost, is_zero = peak > 253 << 23, peak < 9 << 23
    scaled = values * tl.where(is_lost | is_zero, 0.0, LEVELS / from_bits(peak))[:, None]
    if CODE == tl.int8:  # a sum this large has no bits left for a fraction
        codes = bits_of(scaled + 12582912.0).to(tl.int8)
    else:
        codes = scaled.to(CODE)
    return codes, from_bits(tl.where(is_lost, 0x7FC00000, tl.where(is_zero, 0, peak))) / LEVELS
