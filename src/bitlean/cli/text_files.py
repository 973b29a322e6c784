"""Reading a user's file as text, in whichever encoding it was saved."""

import codecs
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from io import BufferedReader
from pathlib import Path
from typing import cast

from bitlean.cli.messages import UserError, note

MAX_BYTES = 2**30
STANDARD_INPUT = Path("-")

_CHUNK_BYTES = 2**18
_MAX_LINE = 10_000_000  # characters, of a stream

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
}


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return the file's text, with every kind of line end as "\\n"."""
    data = _read_bytes(path)
    encoding = _choose_encoding(path, data, encoding)
    try:
        return _cleaned(data.decode(encoding))
    except UnicodeDecodeError as error:
        raise _encoding_error(
            path, data[: error.start].decode(encoding), f"valid {encoding}"
        ) from None


def stream_lines(path: Path, encoding: str | None = None) -> Iterator[list[str]]:
    """Yield the file's lines, or standard input's for "-", some at a time, as they arrive."""
    try:
        file = sys.stdin.buffer if path == STANDARD_INPUT else path.open("rb")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path") from None
    with nullcontext(file) if path == STANDARD_INPUT else file:
        yield from _lines_of(name_of(path), cast(BufferedReader, file), encoding)


def name_of(path: Path) -> Path:
    return Path("standard input") if path == STANDARD_INPUT else path


def _lines_of(path: Path, file: BufferedReader, encoding: str | None) -> Iterator[list[str]]:
    sample = _telling_sample(file) if file.seekable() else None
    data = file.read1(_CHUNK_BYTES)
    while b"\n" not in data and len(data) < _CHUNK_BYTES and (more := file.read1(_CHUNK_BYTES)):
        data += more
    # A read may end within a character, which must not count against UTF-8.
    encoding = _choose_encoding(path, sample or data[: data.rfind(b"\n") + 1] or data, encoding)
    decoder, rest, count = codecs.getincrementaldecoder(encoding)(), "", 0
    while True:
        try:
            rest += decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            before = "\n" * count + rest + error.object[: error.start].decode(encoding, "replace")
            raise _encoding_error(path, before, f"valid {encoding}") from None
        except UnicodeError as error:
            raise UserError(f"{path}: {error}. Name the byte order, as in utf-16-le") from None
        # A carriage return at the very end may yet be followed by its line feed.
        end = len(rest.rstrip("\r")) if data else len(rest)
        *lines, unfinished = _cleaned(rest[:end]).split("\n")
        rest = unfinished + rest[end:]
        if len(rest) > _MAX_LINE:
            raise UserError(f"{path}, line {count + 1}: over {_MAX_LINE:,} characters. Split it")
        if lines := lines + [rest] * bool(rest and not data):
            yield lines
        if not data:
            return
        count += len(lines)
        data = file.read1(_CHUNK_BYTES)


def _telling_sample(file: BufferedReader) -> bytes:
    """The file's start and its first stretch that is not ASCII, which keeps its line numbers."""
    position = file.tell()
    sample, skipped = file.read(_CHUNK_BYTES) + file.readline(4 * _MAX_LINE), 0
    while sample.isascii() and (data := file.read(_CHUNK_BYTES) + file.readline(4 * _MAX_LINE)):
        if data.isascii():
            skipped += data.count(b"\n")
        else:
            sample += b"\n" * skipped + data
    file.seek(position)
    return sample


def _choose_encoding(path: Path, data: bytes, named: str | None) -> str:
    for signature, kind in _NOT_TEXT.items():
        if data.startswith(signature):
            raise UserError(
                f"{path} is {kind}: save its table as CSV, TSV or JSON Lines, or its text as it is"
            )
    marked = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    encoding = marked or named or _guess_encoding(path, data)
    try:
        b"a".decode(encoding, "ignore")
    except LookupError:
        raise UserError(f"{encoding!r} is no text encoding: try utf-8, cp1252 or gbk") from None
    return encoding


def _cleaned(text: str) -> str:
    # Joined files have marks in their middle, and fixed-width exports pad with NUL.
    return _with_plain_line_ends(text).replace("\ufeff", "").replace("\0", "")


def _read_bytes(path: Path) -> bytes:
    try:
        too_large = path.stat().st_size > MAX_BYTES
        with path.open("rb") as file:
            data = b"" if too_large else file.read(MAX_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path") from None
    if too_large or len(data) > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB: use a sample of it")
    return data


def _guess_encoding(path: Path, data: bytes) -> str:
    # In UTF-16, every second byte of the header's ASCII letters is zero.
    even, odd = data[:32:2], data[1:32:2]
    if odd.count(0) > len(odd) / 2 and not even.count(0):
        return "utf-16-le"
    if even.count(0) > len(even) / 2 and not odd.count(0):
        return "utf-16-be"
    try:
        data.decode("utf-8")
    except UnicodeDecodeError as error:
        if not _looks_western(data):
            before = data[: error.start].decode("utf-8")
            raise _encoding_error(
                path, before, "UTF-8, and the file does not look Western"
            ) from None
        note(f"{path} is not UTF-8, so it is read as Windows-1252; --encoding chooses another")
        return "cp1252"
    return "utf-8"


def _looks_western(data: bytes) -> bool:
    """Windows-1252 fits nearly any bytes, so look for signs of something else."""
    high_bytes = len(re.findall(rb"[\x80-\xff]", data))
    # UTF-8 in other places, as in a joined file. A Western letter before a quote can be valid
    # UTF-8 by chance, but gives a character from none of these scripts, or a lone Chinese one.
    utf8 = re.findall("[\xa0-\u017f\u2010-\u20ac]|[^\x00-\x7f]{2,}", data.decode("utf-8", "ignore"))
    # Other alphabets give whole words of high bytes.
    words = [run for run in re.findall(rb"[\x81-\x83\xa1-\xff]{4,}", data) if len(set(run)) > 1]
    return sum(map(len, utf8)) <= high_bytes / 10 and sum(map(len, words)) <= high_bytes / 4


def _encoding_error(path: Path, text_before: str, expected: str) -> UserError:
    line = _with_plain_line_ends(text_before).count("\n") + 1
    return UserError(
        f"{path}, line {line}: this is not {expected}. Save the file as UTF-8, or name its "
        "encoding with --encoding"
    )


def _with_plain_line_ends(text: str) -> str:
    # "\r\r\n" is what Python's csv module writes on Windows when used carelessly.
    return re.sub(r"\r{1,2}\n|\r", "\n", text)
