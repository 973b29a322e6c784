"""The errors that a user can mend. The command line prints them without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

_DISTRIBUTIONS = {"sklearn": "scikit-learn", "sentence_transformers": "sentence-transformers"}


class UserError(ValueError):
    """Its message names the cause and the remedy."""


class MissingExtra(ModuleNotFoundError):
    """An optional dependency is not installed."""


class NewerFormatError(ValueError):
    """Written by a later release."""


class CheckpointError(ValueError):
    """A model's file cannot be used."""


@contextmanager
def blaming(path: Path | str, subject: str = "") -> Iterator[None]:
    """Turn the complaints of a reader into an error that names the file."""
    where = f"{path}, {subject}" if subject else path
    try:
        yield
    except CheckpointError:
        raise
    except NewerFormatError as error:
        raise CheckpointError(f"cannot load {where}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"cannot load {where}: {error}. The file is damaged or incomplete: "
            "fetch or write it again"
        ) from None


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """For the readers of a JSON file, whose values may be of any type."""
    try:
        yield
    except CheckpointError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"cannot use {path}: {cause}. Mend it, or fetch it again") from None


def require_hf_extra(work: str, *modules: str) -> None:
    from importlib.metadata import version  # slow to import

    require_extra("hf", work, "torch", *modules)
    if "transformers" in modules and (found := version("transformers")).startswith("4."):
        raise _missing("hf", work, [f"a newer transformers than {found}"])


def require_extra(extra: str, work: str, *modules: str) -> None:
    """Raise MissingExtra, which names the extra, unless these modules are installed."""
    if missing := [_DISTRIBUTIONS.get(name, name) for name in modules if find_spec(name) is None]:
        raise _missing(extra, work, missing)


def _missing(extra: str, work: str, missing: list[str]) -> MissingExtra:
    return MissingExtra(
        f"{work} needs {' and '.join(missing)}: install bitlean with its {extra} extra "
        f'(in its checkout, pip install ".[{extra}]")'
    )
