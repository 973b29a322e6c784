"""An open file, and its text as lines."""

import codecs
import gzip
import io
import itertools
import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

from bitlean.data.messages import DataError, RowError, quoted

STANDARD_INPUT = Path("-")
MAX_BYTES = 2**30  # of what is read whole
MAX_LINE = 10_000_000  # of a stream

_BLOCK_BYTES = 2**18
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # the encodings that a byte-order mark tells
_ENCODING_REMEDY = (
    "If the rest of the file is, mend this line. Else save the file as UTF-8, or name its "
    "encoding, such as --encoding cp1252 for Excel's CSV in a Western language"
)
# "\r\r\n" is what the csv module writes on Windows when used carelessly.
_LINE_END = re.compile(r"\r{0,2}\n|\r")
_SURE_LINE_END = re.compile(r"\r{0,2}\n|\r(?!\r?\Z)")  # a line feed may yet follow
_SIGNATURES = {
    b"PK\x03\x04": "xlsx",
    b"PAR1\x15": "Parquet",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook",
    b"%PDF-": "a PDF",
    **dict.fromkeys((b"BZh91AY", b"\xfd7zXZ", b"(\xb5/\xfd"), "compressed, and not with gzip"),
}


@contextmanager
def opened(path: Path, encoding: str | None = None, whole: bool = False) -> Iterator["Source"]:
    """Open a file, or standard input for "-". Unless read `whole`, it comes a block at a time."""
    try:
        b"a".decode(encoding or "utf-8", "ignore")
    except LookupError:
        raise DataError(f"{encoding!r} is no text encoding: try utf-8, cp1252 or gbk") from None
    with ExitStack() as stack:
        try:
            if path == STANDARD_INPUT:
                path, stdin = Path("standard input"), cast(Any, sys.stdin.buffer)
                file: Any = stdin if hasattr(stdin, "peek") else io.BufferedReader(stdin)
            else:
                file = stack.enter_context(path.open("rb"))
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}. Check the path") from None
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = stack.enter_context(gzip.open(file))
        try:
            source = Source(path, file, encoding, whole)
            if whole and path.is_file():
                source.check_size(path.stat().st_size)
            if source.kind == "text":
                if whole:
                    source.read_all()
                else:
                    source.peek(1)  # so that a file that cannot be read fails here
            yield source
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{path} is cut off or damaged ({error}): copy it again") from None


class Source:
    """An open file of any kind. Of text, readers look at lines ahead, and then take them."""

    def __init__(self, path: Path, file: Any, encoding: str | None, whole: bool) -> None:
        self.path, self.file, self.whole = path, file, whole
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        start = file.peek(8)
        self.kind = next((kind for s, kind in _SIGNATURES.items() if start.startswith(s)), "text")
        if self.kind not in ("text", "xlsx", "Parquet"):
            raise DataError(f"{path} is {self.kind}: save it as CSV, JSON Lines, xlsx or text")
        self.lines: list[str] = []  # read and not yet taken, each with its "\n"
        self.taken = 0
        self.skipped: list[RowError] | None = None  # a list, if bad rows are to be left out
        found = json.detect_encoding(start)
        self._arriving = self._batches_of_lines(found if found in _MARKED else encoding or found)

    def error(self, line: int, message: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {message}")

    def refuse_row(self, line: int, message: str) -> None:
        """Raise, or only note the row if bad ones are to be left out."""
        if self.skipped is None:
            raise self.error(line, message) from None
        self.skipped.append(RowError(str(self.error(line, message)), line))

    def check_size(self, size: int) -> None:
        if size > MAX_BYTES:
            raise DataError(f"{self.path} is over the limit of {MAX_BYTES >> 20} MiB: use a part")

    def ahead(self) -> Iterator[str]:
        """The lines that have not been taken, which are read as they are needed."""
        for index in itertools.count():
            if index == len(self.lines):
                self.lines += next(self._arriving, [])
            if index == len(self.lines):
                return
            yield self.lines[index]

    def peek(self, count: int) -> list[str]:
        """Up to so many of the next lines, which stay to be taken."""
        return list(itertools.islice(self.ahead(), count))

    def take(self, count: int | None = None) -> list[str]:
        """Without a count, all that has arrived."""
        lines = self.lines[:count]
        del self.lines[:count]
        self.taken += len(lines)
        return lines

    def read_all(self) -> None:
        self.whole = True
        self.lines += itertools.chain.from_iterable(self._arriving)

    def _batches_of_lines(self, encoding: str) -> Iterator[list[str]]:
        """The whole lines of each block that arrives. A byte outside the encoding is refused."""
        rest, line = "", 1
        try:
            for text in codecs.iterdecode(self._blocks(), encoding):
                # Joined files have marks in their middle, and fixed-width exports pad with NUL.
                rest += text.replace("\ufeff", "").replace("\0", "")
                *lines, rest = _SURE_LINE_END.split(rest)
                if lines:
                    yield [f"{whole}\n" for whole in lines]
                line += len(lines)
        except UnicodeDecodeError as error:
            before = rest + error.object[: error.start].decode(error.encoding, "ignore")
            *lines, start = _LINE_END.split(before)
            place = f"after {quoted(start[-20:])}" if start else "at its start"
            byte = f"the byte {error.object[error.start]:#04x} {place}"
            raise self.error(
                line + len(lines), f"this is not {encoding}, by {byte}. {_ENCODING_REMEDY}"
            ) from None
        except UnicodeError as error:  # as for UTF-16 without a mark
            raise self.error(line, f"this is not {encoding}: {error}. {_ENCODING_REMEDY}") from None
        *lines, last = _LINE_END.split(rest)
        if lines:
            yield [f"{whole}\n" for whole in lines]
        if last:
            yield [last]

    def _blocks(self) -> Iterator[bytes]:
        """Of whole lines, so that one without an end is refused before it fills the memory."""
        held, size = bytearray(), 0
        while data := self.file.read1(_BLOCK_BYTES):
            if self.whole:
                self.check_size(size := size + len(data))
            if end := max(data.rfind(b"\n"), data.rfind(b"\r")) + 1:
                yield bytes(held) + data[:end]
                held.clear()
            held += data[end:]
            if len(held) > MAX_LINE and not self.whole:
                raise self.error(
                    self.taken + len(self.lines) + 1, f"over {MAX_LINE:,} bytes. Split it"
                )
        yield bytes(held)
