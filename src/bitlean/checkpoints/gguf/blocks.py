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
    """From groups of 32 codes of 2 to 6 bits to the planes of docs/formats.md."""
    groups, low = codes.reshape(-1, 32), 4 if bits >= 4 else 2
    high = (_from_runs(groups >> bit & 1, 1, 4) for bit in range(low, bits))
    return np.concatenate([_from_runs(groups & 2**low - 1, low, 4 * low), *high], 1)


def _four_bits(blocks: Array) -> Parts:
    return {"scales": _halves(blocks[:, :-16]), "codes": blocks[:, -16:]}


def _five_bits(blocks: Array) -> Parts:
    codes = _in_runs(blocks[:, -16:], 4, 16) | _in_runs(blocks[:, -20:-16], 1, 1) << 4
    return {"scales": _halves(blocks[:, :-20]), "codes": _planes(codes, 5)}


def _q8_0(blocks: Array) -> Parts:
    return {"scales": _halves(blocks[:, :2]), "codes": blocks[:, 2:] ^ 128}


def _mxfp4(blocks: Array) -> Parts:
    """A scale is a power of two. One below float16's 2^-24 stands for weights under 4e-7."""
    with np.errstate(over="ignore"):  # one above its range is refused as infinite
        scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128).astype(np.float16)
    return {"scales": scales, "codes": blocks[:, 1:]}


def _q2_k(blocks: Array) -> Parts:
    scales = _halves(blocks[:, 80:])
    scales[:, 1] = -scales[:, 1]  # GGUF subtracts the minimum
    shares = _fields(blocks[:, :16].reshape(-1, 8, 2), 4).view(np.int8)
    return {
        "scales": scales,
        "scale_codes": shares,
        "codes": _planes(_in_runs(blocks[:, 16:80], 2, 32), 2),
    }


def _q3_k(blocks: Array) -> Parts:
    codes = _in_runs(blocks[:, 32:96], 2, 32) | _in_runs(blocks[:, :32], 1, 32) << 2
    shares = _in_runs(blocks[:, 96:104], 4, 8) | _in_runs(blocks[:, 104:108], 2, 4) << 4
    return {
        "scales": _halves(blocks[:, 108:]),
        "scale_codes": shares.view(np.int8) - 32,
        "codes": _planes(codes, 3),
    }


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

    @property
    def is_foreign(self) -> bool:
        """It has no kernel, and is rounded to `kind`."""
        return self.weights > 1 and not self.read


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
    10: BlockType("Q2_K", "q2_k", 256, 84, _q2_k),
    11: BlockType("Q3_K", "q3_k", 256, 110, _q3_k),
    12: BlockType("Q4_K", "q4_k", 256, 144, partial(_with_minima, 4)),
    13: BlockType("Q5_K", "q5_k", 256, 176, partial(_with_minima, 5)),
    14: BlockType("Q6_K", "q6_k", 256, 210, _q6_k),
    20: BlockType("IQ4_NL", "int4", 32, 18, _four_bits),
    23: BlockType("IQ4_XS", "iq4_xs", 256, 136, _iq4_xs),
    39: (MXFP4 := BlockType("MXFP4", "mxfp4", 32, 17, _mxfp4)),
}
NUMBER_OF_KIND = {type.kind: number for number, type in TYPES.items()}
TYPES |= {
    16: BlockType("IQ2_XXS", "int4", 256, 66),
    17: BlockType("IQ2_XS", "int4", 256, 74),
    18: BlockType("IQ3_XXS", "int4", 256, 98),
    19: BlockType("IQ1_S", "int4", 256, 50),
    21: BlockType("IQ3_S", "int4", 256, 110),
    22: BlockType("IQ2_S", "int4", 256, 82),
    29: BlockType("IQ1_M", "int4", 256, 56),
    # Models are trained to these values, so 4 bits would add the only error that they have.
    34: BlockType("TQ1_0", "q8_0", 256, 54),
    35: BlockType("TQ2_0", "q8_0", 256, 66),
    40: BlockType("NVFP4", "q8_0", 64, 36),
}


def _strips(matrix: Quantized) -> Parts:
    """Each part as [strip, what a row has, row], with the four bytes of a plane as one number."""
    parts = matrix.parts | {"codes": matrix.parts["codes"].view(np.uint32)}
    count = -(-matrix.layout.rows // STRIP)
    return {name: part.reshape(count, -1, STRIP) for name, part in parts.items()}


def from_codes(scheme: str, codes: Array, scales: Array) -> Quantized:
    """For q4_0, q5_0 or q8_0: from a byte for each weight, and a float16 for each group."""
    layout = GroupedLayout(scheme, *codes.shape)
    bits = layout.group_type.bits

    def parts_of(tile: slice) -> Parts:
        some = np.ascontiguousarray(codes[tile])
        planes = some if bits == 8 else _planes(some, bits)
        return {"codes": planes, "scales": np.ascontiguousarray(scales[tile])}

    return _from_tiles(layout, parts_of)


def from_blocks(type: BlockType, rows: Array) -> Quantized:
    """`rows` are the bytes of each row."""
    read = type.read
    assert read
    layout = GroupedLayout(type.kind, len(rows), rows.shape[1] // type.size * type.weights)
    return _from_tiles(layout, lambda tile: read(rows[tile].reshape(-1, type.size)))


def _from_tiles(layout: GroupedLayout, parts_of: Callable[[slice], Parts]) -> Quantized:
    """`parts_of` gives those of some rows, row after row."""
    matrix = Quantized.zeros(layout)
    for tile in tiles_of(layout.rows, max(layout.columns // 4, 1), STRIP):
        by_block, count = parts_of(tile), tile.stop - tile.start
        for name, strips in _strips(matrix).items():
            by_row = by_block[name].view(strips.dtype).reshape(count, -1)
            if count % STRIP:
                by_row = np.pad(by_row, ((0, -count % STRIP), (0, 0)))
            target = strips[tile.start // STRIP :][: len(by_row) // STRIP]
            target[:] = by_row.reshape(len(target), STRIP, -1).swapaxes(1, 2)
    return matrix


def to_blocks(matrix: Quantized) -> Array:
    """The bytes of each row, in MXFP4 or in a type that bitlean can round to."""
    scheme, rows = matrix.layout.scheme, matrix.layout.rows
    blocks = rows * matrix.layout.columns // TYPES[NUMBER_OF_KIND[scheme]].weights
    by_block = {
        name: np.ascontiguousarray(strips.swapaxes(1, 2).reshape(-1, strips.shape[1])[:rows])
        .view(np.uint8)
        .reshape(blocks, -1)
        for name, strips in _strips(matrix).items()
    }
    scales, planes = by_block["scales"], by_block["codes"]
    if scheme == "mxfp4":
        mantissas, exponents = np.frexp(scales.view(np.float16).astype(np.float32))
        scales = np.where(mantissas, exponents + 127, 0).astype(np.uint8)
    if scheme != "q6_k":
        fields = [scales, planes ^ 128 if scheme == "q8_0" else planes]
        return np.concatenate(fields, 1).reshape(rows, -1)
    planes = planes.reshape(-1, 24)
    low = _in_runs(planes[:, :16], 4, 16)
    high = _in_runs(planes[:, 16:20], 1, 4) | _in_runs(planes[:, 20:], 1, 4) << 1
    codes = _from_runs(low.reshape(blocks, -1), 4, 64), _from_runs(high.reshape(blocks, -1), 2, 32)
    return np.concatenate([*codes, by_block["scale_codes"], scales], 1).reshape(rows, -1)
