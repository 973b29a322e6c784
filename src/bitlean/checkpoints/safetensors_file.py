"""A safetensors file, mapped into memory, with any checksums that bitlean has put into it.

The library's own reader for NumPy copies each tensor, and knows no 8-bit floats.
"""

import json
import math
import shutil
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitlean.errors import blaming
from bitlean.files.atomic import replacing, writing
from bitlean.files.mapping import MappedFile
from bitlean.formats.floats import Array, dtype_named
from bitlean.formats.schemes import FORMAT_VERSION, check_version

_MAX_HEADER_BYTES = 10**8  # as in the library
# Each one's name in NumPy and torch, and its bytes.
_DTYPES = {
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    "BF16": ("bfloat16", 2),
    "BOOL": ("bool", 1),
    "C64": ("complex64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
}


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


class SafetensorsFile:
    """`aliases` lead from the keys of tied tensors to the one that is stored."""

    def __init__(self, path: Path, writable: bool = False) -> None:
        self.path = path
        with blaming(path):
            self.mapped = MappedFile(path, writable)
            try:
                self.stored, metadata = _read_header(self.mapped)
                self._checksums, self.aliases = _read_record(metadata, self.stored)
            except (TypeError, LookupError, AttributeError) as error:
                raise ValueError(f"its header is malformed ({error})") from None

    def bytes_of(self, key: str) -> NDArray[np.uint8]:
        """They are checked, if the file has their checksum."""
        data = self.mapped.view(*self.stored[key][2:])
        with blaming(self.path):
            if key in self._checksums and self._checksums[key] != zlib.crc32(data.data):
                raise ValueError(f"the checksum of {key} is wrong")
        return data

    def array(self, key: str) -> Array:
        dtype, shape, *_ = self.stored[key]
        return self.bytes_of(key).view(dtype_named(dtype)).reshape(shape)


def _read_header(file: MappedFile) -> tuple[dict[str, Stored], dict[str, str]]:
    length = int.from_bytes(file.data[:8], "little")
    if length > min(_MAX_HEADER_BYTES, len(file.data) - 8):
        raise ValueError("its header runs past its end")
    header = json.loads(file.data[8 : (end := 8 + length)])
    metadata, stored = header.pop("__metadata__", None) or {}, {}
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        (dtype, width), shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
        if not all(type(side) is int and 0 <= side < 2**48 for side in shape) or len(shape) > 32:
            raise ValueError(f"{key} has the shape {shape[:5]}")
        start, size = end - 8 - length, math.prod(shape) * width
        if entry["data_offsets"] != [start, start + size]:
            raise ValueError(f"the place of {key} does not fit its shape, or the other tensors")
        stored[key] = Stored(dtype, shape, end, size)
        end += size
    if end != len(file.data):
        raise ValueError(f"its tensors end at byte {end:,}, and the file at {len(file.data):,}")
    return stored, metadata


def _read_record(
    metadata: dict[str, str], stored: dict[str, Stored]
) -> tuple[dict[str, int], dict[str, str]]:
    if "bitlean" not in metadata:
        return {}, {}
    record = json.loads(metadata["bitlean"])
    check_version(record.get("version") if isinstance(record, dict) else None)
    checksums, aliases = record.get("crc32"), record.get("aliases")
    if not (isinstance(checksums, dict) and checksums.keys() == stored.keys()):
        raise ValueError("its list of tensors is wrong")
    if not (isinstance(aliases, dict) and all(str(key) in stored for key in aliases.values())):
        raise ValueError("its list of tied tensors is wrong")
    return checksums, aliases


def record_of(checksums: Mapping[str, int], aliases: Mapping[str, str]) -> dict[str, str]:
    """The entry of a file's metadata that holds them."""
    record = {"version": FORMAT_VERSION, "crc32": checksums, "aliases": aliases}
    return {"bitlean": json.dumps(record)}


def write_file(path: Path, save: Callable[[Path, Any], None], record: dict[str, str]) -> None:
    """`save` takes a name and the metadata. `path` stays as it was unless all goes well."""
    from safetensors import SafetensorError

    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as written:
        try:
            with writing(path):
                save(written, {"format": "pt"} | record)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    from safetensors.numpy import save_file

    dense = {key: np.ascontiguousarray(array) for key, array in arrays.items()}
    checksums = {key: zlib.crc32(array.view(np.uint8).data) for key, array in dense.items()}
    write_file(
        path, lambda name, metadata: save_file(dense, name, metadata), record_of(checksums, {})
    )


def write_one_by_one(
    path: Path, tensors: Mapping[str, tuple[str, tuple[int, ...]]], read: Callable[[str], Array]
) -> None:
    """`tensors` has each one's dtype and shape. The library's writers would hold them all."""
    codes, end = {name: (code, width) for code, (name, width) in _DTYPES.items()}, 0
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    keys = sorted(tensors, key=lambda key: -codes[tensors[key][0]][1])  # so that each is aligned
    for key in keys:
        (code, width), shape = codes[tensors[key][0]], tensors[key][1]
        places = [end, end := end + width * math.prod(shape)]
        header[key] = {"dtype": code, "shape": shape, "data_offsets": places}
    with replacing(path) as written, writing(path), written.open("wb") as target:
        target.write(_header_bytes(header))
        for key in keys:
            target.write(np.ascontiguousarray(read(key)).view(np.uint8).data)


def _header_bytes(header: dict[str, Any]) -> bytes:
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # so that the tensors stay aligned
    return len(text).to_bytes(8, "little") + text


def add_checksums(path: Path) -> None:
    """To a file that another library has written. They are in its header, so all of it moves."""
    with replacing(path) as written, written.open("wb") as target, path.open("rb") as source:
        header = json.loads(source.read(int.from_bytes(source.read(8), "little")))
        header["__metadata__"] = (header.get("__metadata__") or {}) | record_of(
            _checksums_of(path), {}
        )
        target.write(_header_bytes(header))
        shutil.copyfileobj(source, target)


def _checksums_of(path: Path) -> dict[str, int]:
    file = SafetensorsFile(path)
    return {key: zlib.crc32(file.bytes_of(key).data) for key in file.stored}
