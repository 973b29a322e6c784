"""A command's output file, which appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from bitlean.cli.messages import UserError


def check_output(path: Path, input: Path, overwrite: bool) -> None:
    if path == Path("-"):
        raise UserError("this cannot go to standard output: give -o a file")
    if path.is_dir():
        raise UserError(f"{path} is a folder: give -o a file")
    if not path.parent.is_dir():
        raise UserError(f"there is no folder {path.parent}: make it first")
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is a device or a pipe: give -o a file")
    if path.exists() and input.exists() and path.samefile(input):
        raise UserError(f"{path} is the input: give -o another file")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists: choose another name, or add --overwrite")


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    path = path.resolve()  # a link stays one
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=path.parent) as work:
        with (written := Path(work, path.name)).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        written.replace(path)
