"""A command's output file, which appears whole or not at all."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bitlean.errors import UserError
from bitlean.files.atomic import replacing

# Other extensions, such as .bin or .out, promise nothing.
_FORMATS = (
    *(".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".xml", ".html", ".yaml", ".md"),
    *(".parquet", ".arrow", ".feather", ".xlsx", ".xls", ".ods", ".sqlite", ".db"),
    *(".npy", ".npz", ".pt", ".pth", ".safetensors", ".pkl", ".pickle", ".h5", ".hdf5", ".mat"),
    *(".faiss", ".fvecs", ".gz", ".zip", ".bz2", ".xz", ".zst"),
)


def check_output(path: Path, input: Path, overwrite: bool) -> None:
    if path == Path("-"):
        raise UserError("this cannot go to standard output: give -o a file")
    if path.is_dir():
        raise UserError(f"{path} is a folder: give -o a file")
    if not path.parent.is_dir():
        raise UserError(f"there is no folder {path.parent}: make it first")
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is a device or a pipe: give -o a file")
    if path.exists() and _is_input(path.stat(), input):
        raise UserError(f"{path} is the input: give -o another file")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists: choose another name, or add --overwrite")


def check_standard_output(input: Path) -> None:
    """A command that adds to its own input would never reach the end of it."""
    with suppress(OSError):  # it may have been replaced by something that is no file
        if _is_input(os.fstat(sys.stdout.fileno()), input):
            raise UserError("standard output goes to the input: send it to another file")


def check_extension(path: Path, written: tuple[str, ...]) -> None:
    if (suffix := path.suffix.lower()) in _FORMATS and suffix not in written:
        raise UserError(
            f"this command does not write {suffix} files: give -o a name such as "
            f"{path.with_suffix(written[0])}"
        )


def _is_input(output: os.stat_result, input: Path) -> bool:
    with suppress(OSError):
        read = os.fstat(sys.stdin.fileno()) if input == Path("-") else input.stat()
        return stat.S_ISREG(read.st_mode) and os.path.samestat(read, output)
    return False


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    with replacing(path.resolve()) as written, written.open("wb") as file:  # a link stays one
        yield file
