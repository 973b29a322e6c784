"""Packed weights in the user's cache folder, so that a second start only maps them.

It is no stored data: whatever is wrong with an entry or with the folder, the weights are made anew.
An entry is the parts' bytes, a JSON index, the index's length, and a checksum of all that.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

import bitlean
from bitlean.engine.budget import parsed_size
from bitlean.engine.packing import Packed, copied
from bitlean.errors import UserError
from bitlean.files.mapping import Identity, MappedFile
from bitlean.formats.floats import dtype_named
from bitlean.formats.layouts import GroupedLayout
from bitlean.formats.schemes import SCHEMES
from bitlean.native import abi

Pack = Callable[[], Iterable[tuple[str, Packed]]]

# Raise it whenever the same source and settings come to give other packed weights.
_LAYOUT_VERSION = 2
_SUFFIX = ".bitlean-packed"
_DEFAULT_LIMIT = "20GiB"
_SPARE_BYTES = 2**30  # of the disk, which the cache never takes
_LINE, _HUGE_PAGE = 64, 2**21
_TAIL = 8 + 16  # the index's length, and the checksum
_IS_OFF = ContextVar("cache_is_off", default=False)


class Origin(NamedTuple):
    """All that decides a model's packed weights."""

    path: Path
    settings: str  # how they are rounded and packed
    model: str  # what the config makes of the files
    files: list[Identity]

    def entry_name(self) -> str:
        """The same once the source has changed, so that its new entry replaces the old."""
        return _hash(f"{self.path.resolve()!a} {self.settings}".encode()).hex() + _SUFFIX

    def key(self) -> str:
        versions = bitlean.__version__, abi.VERSION, _LAYOUT_VERSION, sys.byteorder
        return _hash(ascii((versions, self.settings, self.model, self.files)).encode()).hex()


@contextmanager
def turned_off() -> Iterator[None]:
    """For a model that will not be loaded from the same place again."""
    token = _IS_OFF.set(True)
    try:
        yield
    finally:
        _IS_OFF.reset(token)


def cache_folder() -> Path | None:
    """None if the cache is turned off."""
    if _IS_OFF.get():
        return None
    if chosen := os.environ.get("BITLEAN_CACHE"):
        return None if chosen.lower() == "off" else Path(chosen).expanduser()
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111  (never raises)
    return Path(base, "bitlean") if Path(base).is_absolute() else None


def cache_limit() -> int:
    given = os.environ.get("BITLEAN_CACHE_SIZE") or _DEFAULT_LIMIT
    if (size := parsed_size(given)) is None:
        raise UserError(
            f"BITLEAN_CACHE_SIZE is {given!r}: set it to a size such as 8GiB, or unset it"
        )
    return size


def cached(origin: Origin, pack: Pack) -> dict[str, Packed]:
    """The weights that `pack` gives: mapped from the cache, unless that cannot hold them."""
    if (folder := cache_folder()) is None:
        return copied(pack())
    path, key, limit = folder / origin.entry_name(), origin.key(), cache_limit()
    if (weights := _read(path, key)) is not None:
        return weights
    with suppress(OSError):
        _write(path, key, origin.files, pack, limit)
        if (weights := _read(path, key)) is not None:
            return weights
    return copied(pack())


def _hash(data: Any) -> bytes:
    import xxhash  # a build that has only what the GPU's checks need turns the cache off

    return xxhash.xxh3_128_digest(data)


def _read(path: Path, key: str) -> dict[str, Packed] | None:
    try:
        data = MappedFile(path, in_huge_pages=True).data
        length = int.from_bytes(data[-_TAIL:-16], "little")
        if length > min(len(data), 2**26):
            return None
        index = json.loads(data[-_TAIL - length : -_TAIL])
        if index["key"] != key or _hash(memoryview(data)[:-16]) != data[-16:]:
            return None
    except (OSError, ValueError, TypeError, LookupError):
        return None
    with suppress(OSError):
        # The longest unused go first. The file system's own clock is too coarse to order them.
        os.utime(path, ns=(time.time_ns(),) * 2)
    weights = {}
    for name, (fields, shape, parts, pieces) in index["weights"].items():
        arrays = {
            part: np.ndarray(sides, dtype_named(dtype), data, offset)
            for part, (dtype, sides, offset) in parts.items()
        }
        layout = fields and SCHEMES.get(fields["scheme"], GroupedLayout)(**fields)
        weights[name] = Packed(layout, tuple(shape), arrays, pieces)
    return weights


def _write(path: Path, key: str, files: list[Identity], pack: Pack, limit: int) -> None:
    """It is not flushed to the disk, since a torn entry fails its checksum."""
    import shutil
    import tempfile

    path.parent.mkdir(0o700, parents=True, exist_ok=True)  # the models may be private
    path.unlink(missing_ok=True)
    room = min(limit, shutil.disk_usage(path.parent).free - _SPARE_BYTES)
    _wait_for_timestamps(files)
    # With the entries' suffix, what a killed writer leaves is cleared away as they are.
    handle, name = tempfile.mkstemp(_SUFFIX, "unfinished-", path.parent)
    try:
        with open(handle, "wb", buffering=_HUGE_PAGE) as file:  # noqa: PTH123
            _write_entry(file, key, pack, room)
        if any(Identity.of(file.path) != file for file in files):
            raise OSError("the source has changed while it was read")
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
        _evict(path.parent, limit)


def _wait_for_timestamps(files: list[Identity]) -> None:
    """Until the file system's clock has ticked, another write leaves a file's times alone."""
    for file in files:
        tick = 2.0 if file.changed % 10**7 == 0 else 0.02  # FAT's, or at most the kernel's
        if 0 <= (age := time.time() - file.changed / 1e9) < tick:
            time.sleep(tick - age)


def _write_entry(file: BinaryIO, key: str, pack: Pack, room: int) -> None:
    import xxhash

    checksum, index = xxhash.xxh3_128(), {}

    def put(data: Any) -> None:
        if file.tell() + len(data) + 16 > room:
            raise OSError("the cache has no room for these weights")
        checksum.update(data)
        # The system keeps a huge page of a file in one piece only if it is written at once.
        rest = memoryview(data)
        while rest:
            rest = rest[file.write(rest[: _HUGE_PAGE - file.tell() % _HUGE_PAGE]) :]

    for name, (layout, shape, arrays, pieces) in pack():
        parts = {}
        for part, array in arrays.items():
            parts[part] = array.dtype.name, array.shape, file.tell()
            put(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
            put(bytes(-file.tell() % _LINE))
        index[name] = layout and vars(layout), shape, parts, pieces
        del arrays, array  # before the next are made
    put(text := json.dumps({"key": key, "weights": index}).encode())
    put(len(text).to_bytes(8, "little"))
    file.write(checksum.digest())


def _evict(folder: Path, limit: int) -> None:
    entries = []
    for path in folder.glob(f"*{_SUFFIX}"):
        with suppress(OSError):  # another process has cleared it away
            entries.append((path.stat(), path))
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if (total := total + status.st_size) > limit:
            with suppress(OSError):
                path.unlink()
