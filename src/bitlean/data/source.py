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

from bs4.dammit import UnicodeDammit

from bitlean.data.messages import DataError, RowError, log, quoted

STANDARD_INPUT = Path("-")
MAX_BYTES = 2**30  # of what is read whole
MAX_LINE = 10_000_000  # of a stream

_BLOCK_BYTES = 2**18
_USUAL_ENCODINGS = ["utf-8", "cp1252"]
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
                source.read_all() if whole else source.peek(1)
            yield source
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{path} is cut off or damaged ({error}): copy it again") from None


class Source:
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
        self._arriving = self._split(self._decoded(encoding))

    def error(self, line: int, message: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {message}")

    def refuse_row(self, line: int, message: str) -> None:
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

    def _split(self, texts: Iterator[str]) -> Iterator[list[str]]:
        rest, line = "", 1
        try:
            for text in itertools.chain(texts, [None]):
                # Joined files have marks in their middle, and fixed-width exports pad with NUL.
                rest += (text or "").replace("\ufeff", "").replace("\0", "")
                *lines, rest = (_LINE_END if text is None else _SURE_LINE_END).split(rest)
                if lines := [f"{whole}\n" for whole in lines] + [rest] * bool(
                    rest and text is None
                ):
                    yield lines
                line += len(lines)
        except UnicodeError as error:
            line += getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
            cause = f"this is not {getattr(error, 'encoding', 'in that encoding')}"
            remedy = "Save the file as UTF-8, or name its encoding with --encoding"
            raise self.error(line, f"{cause}. {remedy}") from None

    def _blocks(self) -> Iterator[bytes]:
        """Whole lines, so that no character of UTF-8 is cut."""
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

    def _decoded(self, named: str | None) -> Iterator[str]:
        # A stream of UTF-16 cannot be cut at the bytes of a line end, so it needs one decoder.
        marked = json.detect_encoding(self.file.peek(4))
        if named or marked != "utf-8":
            has_mark = marked in ("utf-8-sig", "utf-16", "utf-32")
            yield from codecs.iterdecode(self._blocks(), marked if has_mark else named or marked)
            return
        is_told = False
        for block in filter(None, self._blocks()):
            result = UnicodeDammit(block, user_encodings=_USUAL_ENCODINGS)
            # Past those two it only guesses, so let UTF-8 fail with the place.
            is_known = result.original_encoding in _USUAL_ENCODINGS
            text = str(result.unicode_markup) if is_known else block.decode()
            if result.original_encoding != "utf-8" and not is_told:
                is_told, word = True, next((w for w in text.split() if not w.isascii()), "")
                log.warning(
                    f"{self.path} is not all UTF-8, so it is read as Windows-1252, as in "
                    f"{quoted(word)}; --encoding chooses another"
                )
            yield text
