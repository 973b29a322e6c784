"""Between GGUF's blocks and the parts of a GroupedLayout. No value changes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from bitlean.formats.floats import Array
from bitlean.formats.layouts import STRIP, GroupedLayout, tiles_of
from bitlean.formats.quantized import Quantized

Parts = dict[str, Array]


def _fields(data: Array, width: int) -> Array:
    """From [..., n] bytes to fields of `width` bits, the lowest first: [..., 8 / width, n]."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    return data[..., None, :] >> shifts & (1 << width) - 1


def _in_runs(data: Array, width: int, run: int) -> Array:
    """Each `run` bytes hold as many codes in their lowest field, and then in each higher one."""
    return _fields(data.reshape(len(data), -1, run), width).reshape(len(data), -1)


def _from_runs(codes: Array, width: int, run: int) -> Array:
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    fields = codes.reshape(len(codes), -1, 8 // width, run) << shifts
    return np.asarray(fields.sum(-2, dtype=np.uint8)).reshape(len(codes), -1)


def _halves(data: Array) -> Array:
    return data.view(np.float16).copy()


def _planes(codes: Array, bits: int) -> Array:
    """From groups of 32 codes of 4 to 6 bits to the planes of docs/formats.md."""
    groups = codes.reshape(-1, 32)
    high = (_from_runs(groups >> bit & 1, 1, 4) for bit in range(4, bits))
    return np.concatenate([_from_runs(groups & 15, 4, 16), *high], 1)


def _four_bits(blocks: Array) -> Parts:
    return {"scales": _halves(blocks[:, :-16]), "codes": blocks[:, -16:]}


def _five_bits(blocks: Array) -> Parts:
    codes = _in_runs(blocks[:, -16:], 4, 16) | _in_runs(blocks[:, -20:-16], 1, 1) << 4
    return {"scales": _halves(blocks[:, :-20]), "codes": _planes(codes, 5)}


def _q8_0(blocks: Array) -> Parts:
    return {"scales": _halves(blocks[:, :2]), "codes": blocks[:, 2:] ^ 128}


def _iq4_xs(blocks: Array) -> Parts:
    shares = _in_runs(blocks[:, 4:8], 4, 1) | _in_runs(blocks[:, 2:4], 2, 1) << 4
    return {
        "scales": _halves(blocks[:, :2]),
        "scale_codes": shares.view(np.int8) - 32,
        "codes": blocks[:, 8:],
    }


def _with_minima(bits: int, blocks: Array) -> Parts:
    low, rest = blocks[:, 4:12].reshape(-1, 2, 4), _fields(blocks[:, 12:16], 4)
    shares = np.concatenate([low & 63, rest | low >> 6 << 4], 2).swapaxes(1, 2)
    codes = _in_runs(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= _in_runs(blocks[:, 16:48], 1, 32) << 4
    scales = _halves(blocks[:, :4])
    scales[:, 1] = -scales[:, 1]  # GGUF subtracts the minimum
    return {"scales": scales, "scale_codes": shares.astype(np.int8), "codes": _planes(codes, bits)}


def _q6_k(blocks: Array) -> Parts:
    codes = _in_runs(blocks[:, :128], 4, 64) | _in_runs(blocks[:, 128:192], 2, 32) << 4
    return {
        "scales": _halves(blocks[:, 208:]),
        "scale_codes": blocks[:, 192:208].view(np.int8),
        "codes": _planes(codes, 6),
    }


class BlockType(NamedTuple):
    name: str
    kind: str  # a dtype's name, or a scheme's
    weights: int  # of a block
    size: int  # its bytes
    read: Callable[[Array], Parts] | None = None  # takes [blocks, bytes]


# By their numbers in a file.
TYPES = {
    0: BlockType("F32", "float32", 1, 4),
    1: BlockType("F16", "float16", 1, 2),
    30: BlockType("BF16", "bfloat16", 1, 2),
    2: BlockType("Q4_0", "q4_0", 32, 18, _four_bits),
    3: BlockType("Q4_1", "q4_1", 32, 20, _four_bits),
    6: BlockType("Q5_0", "q5_0", 32, 22, _five_bits),
    7: BlockType("Q5_1", "q5_1", 32, 24, _five_bits),
    8: BlockType("Q8_0", "q8_0", 32, 34, _q8_0),
    12: BlockType("Q4_K", "q4_k", 256, 144, partial(_with_minima, 4)),
    13: BlockType("Q5_K", "q5_k", 256, 176, partial(_with_minima, 5)),
    14: BlockType("Q6_K", "q6_k", 256, 210, _q6_k),
    20: BlockType("IQ4_NL", "int4", 32, 18, _four_bits),
    23: BlockType("IQ4_XS", "iq4_xs", 256, 136, _iq4_xs),
}
NUMBER_OF_KIND = {type.kind: number for number, type in TYPES.items()}


def _strips(matrix: Quantized) -> Parts:
    """Each part as [strip, what a row has, row], with the four bytes of a plane as one number."""
    parts = matrix.parts | {"codes": matrix.parts["codes"].view(np.uint32)}
    count = -(-matrix.layout.rows // STRIP)
    return {name: part.reshape(count, -1, STRIP) for name, part in parts.items()}


def from_blocks(type: BlockType, rows: Array) -> Quantized:
    """`rows` are the bytes of each row."""
    assert type.read
    columns = rows.shape[1] // type.size * type.weights
    matrix = Quantized.zeros(GroupedLayout(type.kind, len(rows), columns))
    for tile in tiles_of(len(rows), max(columns // 4, 1), STRIP):
        by_block, count = type.read(rows[tile].reshape(-1, type.size)), tile.stop - tile.start
        for name, strips in _strips(matrix).items():
            by_row = by_block[name].view(strips.dtype).reshape(count, -1)
            if count % STRIP:
                by_row = np.pad(by_row, ((0, -count % STRIP), (0, 0)))
            target = strips[tile.start // STRIP :][: len(by_row) // STRIP]
            target[:] = by_row.reshape(len(target), STRIP, -1).swapaxes(1, 2)
    return matrix


def to_blocks(matrix: Quantized) -> Array:
    """The bytes of each row, in a type that bitlean can round to."""
    scheme, rows = matrix.layout.scheme, matrix.layout.rows
    blocks = rows * matrix.layout.columns // TYPES[NUMBER_OF_KIND[scheme]].weights
    by_block = {
        name: np.ascontiguousarray(strips.swapaxes(1, 2).reshape(-1, strips.shape[1])[:rows])
        .view(np.uint8)
        .reshape(blocks, -1)
        for name, strips in _strips(matrix).items()
    }
    scales, planes = by_block["scales"], by_block["codes"]
    if scheme != "q6_k":
        fields = [scales, planes ^ 128 if scheme == "q8_0" else planes]
        return np.concatenate(fields, 1).reshape(rows, -1)
    planes = planes.reshape(-1, 24)
    low = _in_runs(planes[:, :16], 4, 16)
    high = _in_runs(planes[:, 16:20], 1, 4) | _in_runs(planes[:, 20:], 1, 4) << 1
    codes = _from_runs(low.reshape(blocks, -1), 4, 64), _from_runs(high.reshape(blocks, -1), 2, 32)
    return np.concatenate([*codes, by_block["scale_codes"], scales], 1).reshape(rows, -1)
