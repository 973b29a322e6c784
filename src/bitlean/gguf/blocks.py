"""Between GGUF's blocks and the parts of a GroupedFormat. No value changes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bitlean.backends.matrix import Matrix
from bitlean.formats.grouped_weights import STRIP, GroupedFormat, codes_of, planes_of
from bitlean.formats.weight_format import Parts, tiles_of


def _fields(data: Tensor, width: int) -> Tensor:
    """From [..., n] bytes to fields of `width` bits, the lowest first: [..., 8 / width, n]."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8)[:, None]
    return data[..., None, :] >> shifts & (1 << width) - 1


def _in_runs(data: Tensor, width: int, run: int) -> Tensor:
    """Each `run` bytes hold as many codes in their lowest field, and then in each higher one."""
    return _fields(data.unflatten(-1, (-1, run)), width).flatten(-3)


def _from_runs(codes: Tensor, width: int, run: int) -> Tensor:
    shifts = torch.arange(0, 8, width, dtype=torch.uint8)[:, None]
    fields: Tensor = codes.unflatten(-1, (-1, 8 // width, run)) << shifts
    return fields.sum(-2, dtype=torch.uint8).flatten(-2)


def _halves(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _planes(codes: Tensor, bits: int) -> Tensor:
    return planes_of(codes.unflatten(-1, (-1, 32)), bits)


def _four_bits(blocks: Tensor) -> Parts:
    return {"scales": _halves(blocks[:, :-16]), "codes": blocks[:, -16:]}


def _five_bits(blocks: Tensor) -> Parts:
    codes = _in_runs(blocks[:, -16:], 4, 16) | _in_runs(blocks[:, -20:-16], 1, 1) << 4
    return {"scales": _halves(blocks[:, :-20]), "codes": _planes(codes, 5)}


def _q8_0(blocks: Tensor) -> Parts:
    return {"scales": _halves(blocks[:, :2]), "codes": blocks[:, 2:] ^ 128}


def _iq4_xs(blocks: Tensor) -> Parts:
    shares = _in_runs(blocks[:, 4:8], 4, 1) | _in_runs(blocks[:, 2:4], 2, 1) << 4
    return {
        "scales": _halves(blocks[:, :2]),
        "scale_codes": shares.to(torch.int8) - 32,
        "codes": blocks[:, 8:],
    }


def _with_minima(bits: int, blocks: Tensor) -> Parts:
    low, rest = blocks[:, 4:12].unflatten(1, (2, 4)), _fields(blocks[:, 12:16], 4)
    shares = torch.cat([low & 63, rest | low >> 6 << 4], 2).mT
    codes = _in_runs(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= _in_runs(blocks[:, 16:48], 1, 32) << 4
    scales = _halves(blocks[:, :4])
    scales[:, 1].neg_()
    return {"scales": scales, "scale_codes": shares.to(torch.int8), "codes": _planes(codes, bits)}


def _q6_k(blocks: Tensor) -> Parts:
    codes = _in_runs(blocks[:, :128], 4, 64) | _in_runs(blocks[:, 128:192], 2, 32) << 4
    return {
        "scales": _halves(blocks[:, 208:]),
        "scale_codes": blocks[:, 192:208].view(torch.int8),
        "codes": _planes(codes, 6),
    }


_READERS: dict[str, Callable[[Tensor], Parts]] = {
    **dict.fromkeys(("Q4_0", "Q4_1", "IQ4_NL"), _four_bits),
    **dict.fromkeys(("Q5_0", "Q5_1"), _five_bits),
    "Q8_0": _q8_0,
    "IQ4_XS": _iq4_xs,
    "Q4_K": partial(_with_minima, 4),
    "Q5_K": partial(_with_minima, 5),
    "Q6_K": _q6_k,
}
SCHEME_OF = {name: "int4" if name == "IQ4_NL" else name.lower() for name in _READERS}
TYPE_OF = {scheme: name for name, scheme in SCHEME_OF.items()}


def from_blocks(kind: str, blocks: Tensor, columns: int) -> Matrix:
    """`blocks` are [rows, blocks, bytes]."""
    format = GroupedFormat(SCHEME_OF[kind], len(blocks), columns)
    parts = format.empty_parts(blocks.device, zeroed=False)
    for tile in tiles_of(len(blocks), max(columns // 16, 1), STRIP):
        format.put_rows(parts, tile.start, _READERS[kind](blocks[tile].flatten(0, 1)))
    return Matrix.whole(format, parts)


def to_blocks(matrix: Matrix, rows: Tensor) -> Tensor:
    """The bytes of the rows with these numbers, in a type that bitlean can round to."""
    format = matrix.format
    assert isinstance(format, GroupedFormat)
    by_row = format.rows_of(matrix.parts, rows + matrix.first_row)
    scales, planes = by_row["scales"].flatten(2).contiguous().view(torch.uint8), by_row["codes"]
    if format.scheme != "q6_k":
        codes = planes.flatten(2) ^ (128 if format.scheme == "q8_0" else 0)
        return torch.cat([scales, codes], 2).flatten(1)
    codes = codes_of(planes).reshape(len(rows), -1, 256)
    shares = by_row["scale_codes"].reshape(len(rows), -1, 16).view(torch.uint8)
    fields = [_from_runs(codes & 15, 4, 64), _from_runs(codes >> 4, 2, 32), shares, scales]
    return torch.cat(fields, 2).flatten(1)
