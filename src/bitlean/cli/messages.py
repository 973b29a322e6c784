"""What commands tell the user, apart from their results."""

import sys
from importlib.metadata import version
from importlib.util import find_spec

from bitlean.cli import processes


class UserError(Exception):
    """A problem that the user can mend. It is printed without a traceback."""


def note(message: str) -> None:
    if not processes.rank():
        report(message)


def report(message: str) -> None:
    """Unlike a note, it may concern only this one of several processes."""
    print(message, file=sys.stderr, flush=True)


def require_hf_extra(command: str, *more: str) -> None:
    missing = [name for name in ("transformers", "accelerate", *more) if find_spec(name) is None]
    if "transformers" not in missing and (found := version("transformers")).startswith("4."):
        missing.append(f"a newer transformers than {found}")
    if missing:
        raise UserError(
            f"{command} needs {' and '.join(missing)}: install bitlean with its hf extra "
            '(in its checkout, pip install ".[hf]")'
        )
