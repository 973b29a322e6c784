"""The block codes of optimizer state, as formats/state_codes.py and rounding.py specify them.

Values are [blocks, 256] and grids [blocks, 1]. KIND is "linear", "log" or "minifloat".
"""

import triton
import triton.language as tl

from bitlean.backends.triton.elements import bits_of, from_bits

_OCTAVE = tl.constexpr(1 << 23)


@triton.jit
def _hash(words: tl.tensor) -> tl.tensor:
    words = (words ^ words >> 16) * 0x61C88647
    words = (words ^ words >> 15) * 0x2C1B3C6D
    return words ^ words >> 16


@triton.jit
def noise_of(seeded_starts: tl.tensor, lanes: tl.tensor, phase: tl.tensor) -> tl.tensor:
    keys = _hash(seeded_starts.to(tl.uint32))
    return _hash((keys & 255) + lanes.to(tl.uint32) + 1) + keys + phase.to(tl.uint32)


@triton.jit
def _log_shift_and_origin(grids: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    shift = (13 if BITS == 16 else 20 if BITS == 8 else 23) - (grids & 7)
    top_code = tl.full((1, 1), 32767 if BITS == 16 else (1 << BITS) - 1, tl.int32)
    return shift, (grids >> 3 << 20) - (top_code << shift)


@triton.jit
def _minifloat_grids(high: tl.tensor, BITS: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    reach = (((1 << BITS - 1) - 1) << 28 - BITS + WIDE) - _OCTAVE
    return tl.maximum(high - reach + (_OCTAVE - 1) >> 23, 27) << 1 | WIDE


@triton.jit
def choose_grids(
    values: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    WHOLE_TENSOR: tl.constexpr,
) -> tl.tensor:
    """`low` and `high` are the bits of the least nonzero magnitude and of the greatest."""
    if KIND == "linear":
        grids = tl.maximum(high + ((1 << 25 - BITS) - 1) >> 23, 93) - (BITS - 2)
    elif KIND == "log":
        UNIT: tl.constexpr = 1 << (23 if BITS == 4 else 20)
        COARSEST: tl.constexpr = 13 if BITS == 16 else 20 if BITS == 8 else 23
        STEPS: tl.constexpr = 32766 if BITS == 16 else (1 << BITS) - 2
        top = tl.maximum((high + (UNIT - 1) & -UNIT) >> 20, 256)
        span = (top << 20) - tl.minimum(low, high)
        grids = top << 3
        for refinement in tl.static_range(1, 8):
            grids += (span <= STEPS << COARSEST - refinement).to(tl.int32)
    else:
        grids = _minifloat_grids(high, BITS, 1)
        if not WHOLE_TENSOR:
            narrow = _minifloat_grids(high, BITS, 0)
            normal = (tl.abs(values) >= from_bits((narrow >> 1) * _OCTAVE)).to(tl.int32)
            balance = tl.sum(2 * normal - (values != 0).to(tl.int32), 1, keep_dims=True)
            grids = tl.where(balance < 0, grids, narrow)
    return grids


@triton.jit
def encode(
    values: tl.tensor, grids: tl.tensor, noise: tl.tensor, KIND: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    if KIND == "linear":
        fixed_point = (values * from_bits((254 + 16 - grids) * _OCTAVE)).to(tl.int32)
        codes = fixed_point + (noise & 0xFFFF).to(tl.int32) >> 16
    elif KIND == "log":
        shift, origin = _log_shift_and_origin(grids, BITS)
        dither = (noise >> (32 - shift).to(tl.uint32)).to(tl.int32)
        codes = tl.where(values == 0, 0, tl.maximum(bits_of(values) + dither - origin >> shift, 1))
    else:
        shift, least_normal = 28 - BITS + (grids & 1), (grids >> 1) * _OCTAVE
        dither = (noise >> (32 - shift).to(tl.uint32)).to(tl.int32)
        lifted = tl.abs(values) + tl.maximum(tl.abs(values), from_bits(least_normal))
        codes = bits_of(lifted) - least_normal + dither >> shift
        codes = tl.where(values < 0, -codes, codes)
    return codes


@triton.jit
def decode(codes: tl.tensor, grids: tl.tensor, KIND: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    if KIND == "linear":
        values = codes.to(tl.float32) * from_bits(grids * _OCTAVE)
    elif KIND == "log":
        shift, origin = _log_shift_and_origin(grids, BITS)
        values = from_bits(tl.where(codes == 0, 0, (codes << shift) + origin))
    else:
        least_normal = (grids >> 1) * _OCTAVE
        lifted = from_bits((tl.abs(codes) << 28 - BITS + (grids & 1)) + least_normal)
        values = tl.minimum(lifted - from_bits(least_normal), lifted * 0.5)
        values = tl.where(codes < 0, -values, values)
    return values


@triton.jit
def round_stochastically(values: tl.tensor, noise: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    addend = ((noise & 0xFFFF) >> 16 - DROPPED).to(tl.int32)
    rounded = from_bits(bits_of(values) + addend >> DROPPED << DROPPED)
    return tl.where(values != values, values, rounded)
