"""Reading a quantized weight's codes and scales. `weight` is what `describe` in weights.py makes.

KIND is "int8", "fp8", "fp8-e5m2", "int4" or "nibbles". To keep up with memory, a code of four bits
may take about three instructions. So eight are looked up at once, by permuting the bytes of a
table that lies in registers.
"""

import ml_dtypes
import numpy as np
import triton
import triton.language as tl

from bitlean.formats.layouts import NONLINEAR


def _int4_table(dtype: type) -> tl.constexpr:
    planes = np.array(NONLINEAR, dtype).view(np.uint8).reshape(16, 2).T.copy()
    return tl.constexpr(tuple(planes.view(np.int32).flatten().tolist()))


_INT4_AS_FLOAT16, _INT4_AS_BFLOAT16 = _int4_table(np.float16), _int4_table(ml_dtypes.bfloat16)


@triton.jit
def byte_values(codes: tl.tensor, KIND: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """fp8 is read as part of a half, since older devices have no such type."""
    if KIND == "int8":
        values = codes.to(DTYPE)
    elif KIND == "fp8":
        halves = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
        values = (halves.to(tl.float16, bitcast=True) * 256.0).to(tl.float32).to(DTYPE)
    else:
        tl.static_assert(KIND == "fp8-e5m2", "no decoder for this kind of weight")
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32).to(DTYPE)
    return values


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, picks: tl.tensor) -> tl.tensor:
    """Each of the four lowest nibbles of `picks` chooses one of the eight bytes."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, picks], tl.int32, True, 1
    )


@triton.jit
def _stored_table(weight: tl.tuple, HALF: tl.constexpr) -> tl.tuple:
    lows, highs = (), ()
    # Not a scalar, behind which Triton would pass the decoded weights through shared memory.
    table = weight[4] + tl.arange(0, 1)[:, None, None, None]
    for word in tl.static_range(4):
        low, high = 0, 0
        for byte in tl.static_range(4):
            value = tl.load(table + 4 * word + byte)
            bits = value.to(HALF).to(tl.uint16, bitcast=True).to(tl.int32)
            low, high = low | (bits & 255) << 8 * byte, high | bits >> 8 << 8 * byte
        lows, highs = lows + (low,), highs + (high,)
    return lows + highs


@triton.jit
def _plane(table: tl.tuple, AT: tl.constexpr, places: tl.tensor, sides: tl.tensor) -> tl.tensor:
    first = _permute(table[AT], table[AT + 1], places)
    return _permute(first, _permute(table[AT + 2], table[AT + 3], places), sides)


@triton.jit
def _look_up(
    table: tl.tuple,
    words: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """`table` is four words with the low bytes of the 16 values, and four with the high ones.

    Appends three axes of two: which pair, which half of the word, and which of the pair. FIRST and
    SECOND pick each pair from the four low and the four high bytes of a half's values.
    """
    places, sides = words & 0x77777777, words >> 1 & 0x44444444 | 0x32103210
    halves = ()
    for shift in tl.static_range(0, 32, 16):
        lows = _plane(table, 0, places >> shift, sides >> shift)
        highs = _plane(table, 4, places >> shift, sides >> shift)
        halves += (tl.join(_permute(lows, highs, FIRST), _permute(lows, highs, SECOND)),)
    pairs = tl.join(halves[0], halves[1])
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(HALF, bitcast=True)


@triton.jit
def int4_groups(
    weight: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    mask: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """The 32 values from each row and column on, and their scales, in the strips of
    numerics/grouped_weights.py. `row` and `column` have three axes, and the last is free."""
    group, lane = row // 16 * (width // 32) + column // 32, row % 16
    places = group * 64 + lane + 16 * tl.arange(0, 4)[None, None, :]
    words = tl.load(weight[0].to(tl.pointer_type(tl.int32)) + places, mask, other=0)
    if DTYPE == tl.bfloat16:
        values = _look_up(_INT4_AS_BFLOAT16, words, 0x6240, 0x7351, tl.bfloat16)
    else:
        values = _look_up(_INT4_AS_FLOAT16, words, 0x6240, 0x7351, tl.float16).to(DTYPE)
    values = values.permute(0, 1, 3, 2, 4, 5).reshape(words.shape[0], words.shape[1], 32)
    return values, tl.load(weight[1] + group * 16 + lane, mask, other=0.0).to(tl.float32)


@triton.jit
def nibble_values(weight: tl.tuple, words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To the four axes of `words` it appends those of their 2 halves of 4 values."""
    if DTYPE == tl.float32:  # for which halves are too coarse
        shifts = 4 * (tl.arange(0, 8) ^ 1)
        values = tl.load(weight[4] + (words[:, :, :, :, None] >> shifts & 15))
    else:
        values = _look_up(_stored_table(weight, DTYPE), words, 0x4051, 0x6273, DTYPE)
        values = values.permute(0, 1, 2, 3, 5, 4, 6)
    return values.reshape(words.shape[0], words.shape[1], words.shape[2], words.shape[3], 2, 4)


@triton.jit
def block_scales(weight: tl.tuple, blocks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    _, scales, _, _, _, scale_codes, scale_table, scale_offset = weight
    if scale_codes is None:
        found = tl.load(scales + blocks, mask, other=0.0)
    else:
        shares = tl.load(scale_table + tl.load(scale_codes + blocks, mask, other=0).to(tl.int32))
        found = shares * tl.load(scales + (blocks >> 8), mask, other=0.0) + tl.load(scale_offset)
    return found
