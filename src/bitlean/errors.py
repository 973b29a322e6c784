"""The errors that a user can mend. The command line prints them without a traceback."""

from importlib.metadata import version
from importlib.util import find_spec

_DISTRIBUTIONS = {"sklearn": "scikit-learn", "sentence_transformers": "sentence-transformers"}


class UserError(ValueError):
    """Its message names the cause and the remedy."""


class MissingExtra(ImportError):
    pass


def require_hf_extra(work: str, *modules: str) -> None:
    missing = [_DISTRIBUTIONS.get(name, name) for name in modules if find_spec(name) is None]
    is_there = "transformers" in modules and "transformers" not in missing
    if is_there and (found := version("transformers")).startswith("4."):
        missing.append(f"a newer transformers than {found}")
    if missing:
        raise _missing("hf", work, missing)


def require_extra(extra: str, work: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise _missing(extra, work, missing)


def _missing(extra: str, work: str, missing: list[str]) -> MissingExtra:
    return MissingExtra(
        f"{work} needs {' and '.join(missing)}: install bitlean with its {extra} extra "
        f'(in its checkout, pip install ".[{extra}]")'
    )
