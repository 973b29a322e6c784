"""Choosing modules by their names."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def name_matches(name: str, pattern: str) -> bool:
    """A pattern is a glob for any run of a name's dotted pieces."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def as_patterns(skip: str | Iterable[str] | None) -> tuple[str, ...]:
    patterns = (skip,) if isinstance(skip, str) else tuple(skip or ())
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError("skip takes the names of modules, as model.named_modules() gives them")
    return patterns
