"""The data of a fine-tune or an evaluation, from a file or from memory, and its bad rows."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from bitlean.data.columns import ColumnNames
from bitlean.data.messages import DataError, RowError, log
from bitlean.data.source import Source, opened
from bitlean.data.table import Table, table_of_records
from bitlean.data.tables import read_table

Raw = TypeVar("Raw")
Item = TypeVar("Item")


class Reading(NamedTuple):
    """The user's options for reading data."""

    columns: ColumnNames = ColumnNames()
    encoding: str | None = None
    skip_bad_rows: bool = False
    legacy: bool = False  # the rows and the split of a run whose record has format version 1


@contextmanager
def opened_data(data: Any, reading: Reading, name: str = "data") -> Iterator["Given"]:
    """`name` stands for rows in memory."""
    if isinstance(data, str | os.PathLike):
        with opened(Path(data).expanduser(), reading.encoding, whole=True) as source:
            yield Given(source, reading)
    else:
        yield Given(table_of_records(name, enumerate(_records(data, name)), "row"), reading)


class Given:
    """It may be read more than once, to find its task."""

    def __init__(self, content: Source | Table, reading: Reading) -> None:
        self.name, self.reading, self._content = str(content.path), reading, content
        self.source = content if isinstance(content, Source) else None
        self.skipped: list[RowError] = []
        self._lines = list(self.source.lines) if self.source else []

    def rewound(self) -> Source | None:
        """The file from its first line again, or None for rows in memory."""
        self.skipped = []
        if source := self.source:
            source.lines, source.taken = list(self._lines), 0
            source.skipped = self.skipped if self.reading.skip_bad_rows else None
        return source

    def table(self, names: ColumnNames) -> Table:
        self.rewound()
        if isinstance(self._content, Source):
            return read_table(self._content, names, self.reading.legacy)
        if not self._content.rows:
            raise DataError(f"{self.name} has no rows: add some")
        return self._content

    def parsed(self, rows: Iterable[Raw], parse: Callable[[Raw], Item]) -> list[Item]:
        """A row for which `parse` raises is left out, if that was asked for."""
        items, bad = [], list[RowError]()
        for row in rows:
            try:
                items.append(parse(row))
            except RowError as error:
                bad.append(error.with_traceback(None))
        if not self.reading.skip_bad_rows and bad:
            places = ", ".join(str(error.line) for error in bad[1:6])
            if len(bad) > 6:
                places += ", ..."
            more = f". {len(bad) - 1:,} more rows are bad too ({places})" if places else ""
            raise DataError(f"{bad[0]}{more}. --skip-bad-rows leaves such rows out")
        self.skipped += bad
        if len(self.skipped) > len(items):
            raise DataError(
                f"{self.skipped[0]}. {len(self.skipped):,} rows are bad and only {len(items):,} "
                "are good, which is too many to skip"
            )
        return items

    def report_skipped(self) -> int:
        """Log the rows that were left out, and return their count."""
        if count := len(self.skipped):
            first = sorted(self.skipped, key=lambda error: error.line)[:3]
            log.warning("\n  ".join([f"Bad rows skipped: {count:,}, such as", *map(str, first)]))
        return count


def _records(data: Any, name: str) -> Iterator[Mapping[str, Any]]:
    """The rows of a list, a DataFrame or a Dataset, as plain dicts."""
    features = getattr(data, "features", None) if hasattr(data, "column_names") else None
    if hasattr(data, "itertuples"):  # a DataFrame
        if not data.columns.is_unique:
            raise DataError(f"{name} has two columns of one name: rename one")
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        remedy = ": choose one split" if hasattr(data, "column_names") else ""
        raise TypeError(
            f"{name} must be a path, a list of dicts, a DataFrame or a datasets.Dataset, not a "
            f"{type(data).__name__}{remedy}"
        )
    if features and hasattr(data, "with_format"):
        data = data.with_format(None)
    classes = {key: getattr(kind, "feature", kind) for key, kind in (features or {}).items()}
    names = {key: kind.names for key, kind in classes.items() if hasattr(kind, "names")}
    for index, record in enumerate(data):
        if not isinstance(record, Mapping):
            raise DataError(
                f"{name}, row {index}: each row must be a dict, such as {{'text': ..., 'label': "
                f"...}}, not a {type(record).__name__}"
            )
        yield {str(key): _plain(value, names.get(key)) for key, value in record.items()}


def _plain(value: Any, names: list[str] | None) -> Any:
    """As JSON would have it. `names` are those of a ClassLabel, whose -1 stands for none."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set | frozenset):
        items = value if isinstance(value, list | tuple) else sorted(value, key=str)
        return [_plain(item, names) for item in items]
    if names is not None and isinstance(value, int):
        return names[value] if 0 <= value < len(names) else None
    return None if isinstance(value, float) and value != value else value
