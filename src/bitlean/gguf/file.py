"""A GGUF file's keys and tensors, with every size checked before it is believed."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from bitlean.convert.files import CheckpointError, blaming
from bitlean.gguf.blocks import SCHEME_OF, from_blocks
from bitlean.nn.quantized_weight import QuantizedWeight, unknown_error

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Far above any real model's.
_MOST_KEYS, _MOST_TENSORS, _MOST_STRINGS = 2**12, 2**14, 2**22


class Stored(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    offset: int
    size: int


class _Header(gguf.GGUFReader):  # type: ignore[misc]
    """The package's own reader trusts sizes, and takes 10 s and a gigabyte for a vocabulary."""

    def __init__(self, path: Path) -> None:
        self.path, self.stored, self.arrays = path, dict[str, Stored](), dict[int, list[Any]]()
        self._strings = 0
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise ValueError("its header runs past its end")
        return np.asarray(super()._get(offset, dtype, count, override_order))

    def _build_fields(self, offset: int, count: int) -> Any:
        if self.byte_order != "I":
            raise CheckpointError(f"{self.path} is big-endian: fetch a little-endian file")
        _check_count(count, _MOST_KEYS, "keys")
        return super()._build_fields(offset, count)

    def _build_tensor_info(self, offset: int, count: int) -> Any:
        _check_count(count, _MOST_TENSORS, "tensors")
        return super()._build_tensor_info(offset, count)

    def _get_field_parts(self, offset: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(offset, raw_type)
        kind, count = struct.unpack("<IQ", self._get(offset, np.uint8, 12))
        if (kind := gguf.GGUFValueType(kind)) == gguf.GGUFValueType.STRING:
            self._strings += count
            _check_count(self._strings, _MOST_STRINGS, "strings")
            data, end, values = memoryview(self.data), offset + 12, []
            for _ in range(count):
                start = end + 8
                if (end := start + int.from_bytes(data[end:start], "little")) > len(data):
                    raise ValueError("its header runs past its end")
                values.append(str(data[start:end], "utf-8", "replace"))
        elif kind == gguf.GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        else:
            _check_count(count, _MOST_STRINGS, "numbers in an array")
            numbers = self._get(offset + 12, self.gguf_scalar_to_np[kind], count)
            values, end = numbers.tolist(), offset + 12 + numbers.nbytes
        self.arrays[len(self.fields)] = values
        return end - offset, [], [], [gguf.GGUFValueType.ARRAY]

    def _build_tensors(self, start: int, fields: list[Any]) -> None:
        end = int(start)
        for field in sorted(fields, key=lambda field: int(field.parts[5][0])):
            name, shape = field.name, tuple(field.parts[3].tolist()[::-1])
            number, offset = int(field.parts[4][0]), int(start) + int(field.parts[5][0])
            kind = {k.value: k.name for k in gguf.GGMLQuantizationType}.get(number, f"{number}")
            if kind not in (known := [*_FLOATS, *SCHEME_OF]):
                raise CheckpointError(
                    f"{self.path} has {name} in the type {kind}, and bitlean reads "
                    f"{', '.join(known)}: fetch another file, such as a Q4_K_M"
                )
            weights, size = gguf.GGML_QUANT_SIZES[number]
            dimensions = (1, 2) if kind in _FLOATS else (2,)
            if len(shape) not in dimensions or not all(shape) or shape[-1] % weights:
                raise CheckpointError(
                    f"{self.path} has {name} as {shape[:5]} in {kind}, which no dense language "
                    "model has: fetch another file"
                )
            if offset < end or name in self.stored:
                raise ValueError(f"{name} overlaps another tensor")
            if (end := offset + math.prod(shape) // weights * size) > len(self.data):
                raise ValueError(f"{name} ends at byte {end:,}, and the file at {len(self.data):,}")
            self.stored[name] = Stored(kind, shape, offset, end - offset)


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(f"it claims {int(count):,} {what}, over the limit of {most:,}")


class File:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise CheckpointError(f"{path} does not start as a GGUF file does: fetch it again")
        with blaming(path), np.errstate(all="ignore"):
            try:
                header = _Header(path)
            except (KeyError, OverflowError) as error:  # a key twice, or a wild alignment
                raise ValueError(error) from None
            self.keys: dict[str, Any] = {
                name: header.arrays[index] if index in header.arrays else field.contents()
                for index, (name, field) in enumerate(header.fields.items())
            }
        self.path, self.stored = path, header.stored

    def tensor(self, name: str, rows: Tensor | None = None) -> Tensor:
        """It is read, not mapped, so that it leaves the memory once it is packed."""
        kind, shape, offset, size = self.stored[name]
        data = torch.from_numpy(np.fromfile(self.path, np.uint8, size, offset=offset))
        with blaming(self.path, name):
            if len(data) < size:
                raise ValueError("it has shrunk while it was read")
            data = data.view(shape[0], -1) if rows is None else data.view(shape[0], -1)[rows]
            if kind in _FLOATS:
                return data.view(_FLOATS[kind]).view(shape)
            _, block = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
            matrix = from_blocks(kind, data.unflatten(1, (-1, block)), shape[1])
            matrix.format.check_values(matrix.parts)
        return QuantizedWeight(matrix, torch.float32, False, unknown_error(data.device))
