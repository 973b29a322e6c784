"""A fine-tune's note of the file that it was trained on, by which `convert` finds that again."""

import hashlib
import os
from pathlib import Path
from typing import Any

from bitlean.data.columns import ColumnNames
from bitlean.data.given import Reading
from bitlean.files.json_files import optional_json
from bitlean.files.new_folder import FINETUNE_RECORD


def describe(data: Any, folder: Path, reading: Reading) -> dict[str, Any] | None:
    """The path leads from the folder, since that may be published, or moved with its data."""
    if not (isinstance(data, str | os.PathLike) and (path := Path(data).expanduser()).is_file()):
        return None
    try:
        relative = Path(os.path.relpath(path.resolve(), folder.resolve()))
    except ValueError:  # on another drive
        return None
    noted = {"path": relative.as_posix(), "bytes": path.stat().st_size, "sha256": _digest(path)}
    return noted | {"encoding": reading.encoding}


def find(folder: Path) -> tuple[Path, Reading] | None:
    """Only if it has the same bytes. So a stranger's folder leads to no file of the user's."""
    noted: Any = optional_json(folder / FINETUNE_RECORD).get("training_file")
    try:
        path = folder.resolve() / noted["path"]
        is_there = path.is_file() and path.stat().st_size == noted["bytes"]
        if is_there and _digest(path) == noted["sha256"]:
            return path.resolve(), Reading(ColumnNames(), noted["encoding"], skip_bad_rows=True)
    except (TypeError, KeyError, OSError):
        pass
    return None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
