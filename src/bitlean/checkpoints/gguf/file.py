"""A GGUF file's keys and tensors, with every size checked before it is believed.

The gguf package's reader trusts sizes, and takes 10 s and a gigabyte for a vocabulary.
"""

import ctypes
import math
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bitlean.checkpoints.gguf.blocks import TYPES, BlockType, from_blocks
from bitlean.checkpoints.rounding import quantized
from bitlean.errors import CheckpointError, UserError, blaming
from bitlean.files.mapping import MappedFile
from bitlean.formats.floats import Array, dtype_named, is_finite
from bitlean.formats.layouts import STRIP, tiles_of
from bitlean.formats.quantized import Quantized, Weight
from bitlean.native.library import select_kernels

# Far above any real model's.
_MOST_KEYS, _MOST_TENSORS, _MOST_ITEMS = 2**12, 2**14, 2**22
# The types of values, by their numbers: each number's as a format of `struct`.
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_PAST_THE_END = "its header runs past its end"


class Stored(NamedTuple):
    type: BlockType
    shape: tuple[int, ...]
    offset: int
    size: int


class _Cursor:
    """Reads one value of the header after another."""

    def __init__(self, data: Any) -> None:
        self._data, self.place, self._items = data, 0, 0

    def numbers(self, format: str) -> tuple[Any, ...]:
        start, self.place = self.place, self.place + struct.calcsize(f"<{format}")
        if self.place > len(self._data):
            raise ValueError(_PAST_THE_END)
        return struct.unpack_from(f"<{format}", self._data, start)

    def string(self) -> str:
        (length,) = self.numbers("Q")
        if length > len(self._data) - self.place:
            raise ValueError(_PAST_THE_END)
        start, self.place = self.place, self.place + length
        return str(self._data[start : self.place], "utf-8", "replace")

    def strings(self, count: int) -> list[str]:
        """All at once, unless one has a zero, or there is no native library."""
        if count > 1 and (kernels := select_kernels()).library:
            rest = np.frombuffer(self._data, np.uint8, offset=self.place)
            join, size = kernels.functions.bitlean_join_strings, ctypes.c_int64(len(rest))
            if not join(rest.ctypes.data, size, count, None):
                raise ValueError(_PAST_THE_END)
            joined = ctypes.create_string_buffer(size.value - 7 * count)
            join(rest.ctypes.data, size, count, joined)
            *found, _ = joined.raw.decode("utf-8", "replace").split("\0", count + 1)
            if len(found) == count:
                self.place += size.value
                return found
        return [self.string() for _ in range(count)]

    def value(self) -> Any:
        (kind,), count = self.numbers("I"), 1
        if is_array := kind == _ARRAY:
            kind, count = self.numbers("IQ")
            self._items += count
            _check_count(self._items, _MOST_ITEMS, "strings" if kind == _STRING else "numbers")
        if kind != _STRING and kind not in _NUMBERS:
            raise ValueError(f"it has a value of the type {kind}")
        values = (
            self.strings(count) if kind == _STRING else self.numbers(f"{count}{_NUMBERS[kind]}")
        )
        return list(values) if is_array else values[0]


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(f"it claims {count:,} {what}, over the limit of {most:,}")


class GgufFile:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise CheckpointError(f"{path} does not start as a GGUF file does: fetch it again")
        self.path, self.mapped = path, MappedFile(path)
        self.keys: dict[str, Any] = {}
        self.stored: dict[str, Stored] = {}
        with blaming(path):
            self._read_header(_Cursor(self.mapped.data))

    def _read_header(self, cursor: _Cursor) -> None:
        _, version, tensor_count, key_count = cursor.numbers("4sIQQ")
        if version and not version & 0xFFFF:
            raise CheckpointError(f"{self.path} is big-endian: fetch a little-endian file")
        if version not in (2, 3):
            raise ValueError(f"it has GGUF's version {version}, and not 2 or 3")
        _check_count(key_count, _MOST_KEYS, "keys")
        _check_count(tensor_count, _MOST_TENSORS, "tensors")
        for _ in range(key_count):
            if (key := cursor.string()) in self.keys:
                raise ValueError(f"it has the key {key[:80]} twice")
            self.keys[key] = cursor.value()
        listed = []
        for _ in range(tensor_count):
            name, (dimensions,) = cursor.string(), cursor.numbers("I")
            _check_count(dimensions, 4, "dimensions")
            *sides, number, offset = cursor.numbers(f"{dimensions}QIQ")
            listed.append((offset, name[:200], number, tuple(sides[::-1])))
        alignment = self.keys.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r:.40}")
        end = start = cursor.place + -cursor.place % alignment
        for offset, name, number, shape in sorted(listed):
            type_ = self._checked_type(name, number, shape)
            if start + offset < end or name in self.stored:
                raise ValueError(f"{name} overlaps another tensor")
            size, length = math.prod(shape) // type_.weights * type_.size, len(self.mapped.data)
            if (end := start + offset + size) > length:
                raise ValueError(f"{name} ends at byte {end:,}, and the file at {length:,}")
            self.stored[name] = Stored(type_, shape, start + offset, size)

    def _checked_type(self, name: str, number: int, shape: tuple[int, ...]) -> BlockType:
        if number not in TYPES:
            raise CheckpointError(
                f"{self.path} has {name} in the type {number}, and bitlean reads "
                f"{', '.join(t.name for t in TYPES.values())}: fetch another file, such as a Q4_K_M"
            )
        found = TYPES[number]
        dimensions = (2, 3) if found.weights > 1 else (1, 2, 3)
        if len(shape) not in dimensions or not all(shape) or shape[-1] % found.weights:
            raise CheckpointError(
                f"{self.path} has {name} as {shape} in {found.name}, which no language model "
                "has: fetch another file"
            )
        return found

    def data(self, name: str) -> Array:
        """The bytes of each row, or of each number of a vector."""
        _, shape, offset, size = self.stored[name]
        return self.mapped.view(offset, size).reshape(*(shape[:-1] or shape), -1)

    def tensor(self, name: str) -> Weight:
        """A vector or a matrix."""
        type, shape, *_ = self.stored[name]
        with blaming(self.path, name):
            weight = weight_of(type, self.data(name))
        return weight if isinstance(weight, Quantized) else weight.reshape(shape)


def weight_of(type: BlockType, rows: Array) -> Weight:
    """From the bytes of each row. A type without a kernel is rounded to one that has one."""
    if type.is_foreign:
        return _decoded(type, rows)
    if not type.read:
        return np.asarray(rows.view(dtype_named(type.kind)))
    matrix = from_blocks(type, rows)
    matrix.check()
    return matrix


def _decoded(type: BlockType, rows: Array) -> Quantized:
    try:
        import gguf
    except ImportError:
        raise UserError(
            f"reading {type.name} needs the extra gguf: pip install 'bitlean[gguf]'"
        ) from None
    if type.name not in gguf.GGMLQuantizationType.__members__:
        raise UserError(f"reading {type.name} needs a newer gguf: pip install --upgrade gguf")
    pieces = []
    for tile in tiles_of(len(rows), rows.shape[1], STRIP):
        with np.errstate(all="ignore"):
            floats = gguf.dequantize(
                np.ascontiguousarray(rows[tile]), gguf.GGMLQuantizationType[type.name]
            )
        if not is_finite(floats):
            raise ValueError("it is not all finite")
        pieces.append(quantized(floats, type.kind))
    parts = {name: np.concatenate([p.parts[name] for p in pieces]) for name in pieces[0].parts}
    return Quantized(replace(pieces[0].layout, rows=len(rows)), parts)
