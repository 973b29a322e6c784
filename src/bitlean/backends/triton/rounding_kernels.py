"""Rotating rows and rounding them to int8 or fp8, with one scale for each row."""

import triton
import triton.language as tl

from bitlean.backends.triton.elements import bits_of, from_bits, load_floats, store_floats


@triton.jit
def rotate(values: tl.tensor, SIZE: tl.constexpr, DOT: tl.constexpr) -> tl.tensor:
    """On the tensor cores. DOT is a type that holds the values."""
    sides = tl.arange(0, SIZE)
    # An entry is negative where row and column share an odd number of bits.
    shared = sides[:, None] & sides[None, :]
    parities = tl.full((1, 1), 0x6996, tl.int32) >> ((shared ^ shared >> 4) & 15)
    matrix = from_bits(parities << 31 | 0x3F800000)
    return tl.dot(values.to(DOT), matrix.to(DOT)) * SIZE**-0.5


@triton.jit
def with_signs(values: tl.tensor, column: tl.tensor) -> tl.tensor:
    """As in formats/rotation.py."""
    pairs = column & (column & 127) >> 1
    parities = tl.full((1,), 0x6996, tl.int32) >> ((pairs ^ pairs >> 4) & 15)
    return values * from_bits(parities << 31 | 0x3F800000)[None, :]


@triton.jit
def _nearest(values: tl.tensor) -> tl.tensor:
    """Ties go to even. A sum this large has no bits left for a fraction."""
    return bits_of(values + 12582912.0) - 0x4B400000


@triton.jit
def _e4m3(values: tl.tensor) -> tl.tensor:
    magnitudes = tl.minimum(tl.abs(values), 448.0)
    bits = bits_of(magnitudes)
    normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
    codes = tl.where(magnitudes < 2.0**-6, _nearest(magnitudes * 512.0), normal)
    return codes | bits_of(values) >> 24 & 128


@triton.jit(do_not_specialize=["rows", "float_count"])
def round_rows(
    source: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    factors: tl.tensor,
    float_columns: tl.tensor,
    float_count: tl.tensor,
    peaks: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    PASS: tl.constexpr,
    ROTATION: tl.constexpr,
    SIGNS: tl.constexpr,
    DOT: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Rows are multiplied by any `factors`, lose their float columns, and are padded to `width`.

    PASS "peaks" raises `peaks`, and "int8" or "fp8" then writes codes. "floats" only rotates.
    """
    spans = tl.cdiv(width, SPAN)
    row = (tl.program_id(0) // spans).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    column = tl.program_id(0) % spans * SPAN + tl.arange(0, SPAN)
    places = row[:, None] * row_stride + column[None, :].to(tl.int64) * column_stride
    values = load_floats(source + places, (row < rows)[:, None] & (column < columns)[None, :])
    if factors is not None:
        values *= tl.load(factors + column, column < columns, other=0.0)[None, :]
    if float_columns is not None:
        is_float = column < 0
        for i in tl.static_range(8):
            is_float |= column == tl.load(float_columns + i, i < float_count, other=-1)
        values = tl.where(is_float[None, :], 0.0, values)
    if SIGNS:
        values = with_signs(values, column)
    if ROTATION > 1:
        values = rotate(values, ROTATION, DOT)

    if PASS == "peaks":
        tl.atomic_max(
            peaks + row, tl.max(bits_of(values) & 0x7FFFFFFF, 1), row < rows, sem="relaxed"
        )
    else:
        outputs = target + row[:, None] * width + column[None, :]
        mask = (row < rows)[:, None] & (column < width)[None, :]
        if PASS == "floats":
            store_floats(outputs, values, mask)
        else:
            # As in formats/int8_codes.py, a row beyond 2 ** 126 is lost, one below 2 ** -118 zero.
            peak = tl.load(peaks + row, row < rows, other=0)
            is_lost, is_zero = peak > 253 << 23, peak < 9 << 23
            LEVELS: tl.constexpr = 127.0 if PASS == "int8" else 448.0
            inverse = 1.0 / from_bits(tl.where(is_lost | is_zero, 127 << 23, peak))
            scaled = tl.where((is_lost | is_zero)[:, None], 0.0, values * inverse[:, None] * LEVELS)
            codes = _nearest(scaled) if PASS == "int8" else _e4m3(scaled)
            tl.store(outputs, codes.to(target.dtype.element_ty), mask)
            scale = from_bits(tl.where(is_lost, 0x7FC00000, tl.where(is_zero, 0, peak))) / LEVELS
            tl.store(scales + row, scale, row < tl.where(tl.program_id(0) % spans == 0, rows, 0))
