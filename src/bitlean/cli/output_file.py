"""A command's output file, which appears whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from bitlean.cli.messages import UserError
from bitlean.convert.atomic import replacing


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
    with replacing(path.resolve()) as written, written.open("wb") as file:  # a link stays one
        yield file
