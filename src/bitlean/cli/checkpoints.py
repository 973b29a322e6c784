"""Telling a whole checkpoint from a damaged one. Trainer would skip what is missing, in silence."""

import json
import zipfile
import zlib
from pathlib import Path

from bitlean.cli.messages import UserError
from bitlean.convert.atomic import writing

_CHECKSUMS = "checksums.json"


def write_checksums(checkpoint: Path) -> None:
    sums = {path.name: _crc32(path) for path in sorted(checkpoint.iterdir()) if path.is_file()}
    with writing(path := checkpoint / _CHECKSUMS):
        path.write_text(json.dumps(sums, indent=2) + "\n", encoding="utf-8")


def check_whole(checkpoint: Path, processes: int, needs_checksums: bool) -> None:
    states = [f"rng_state_{rank}.pth" for rank in range(processes)]
    pickles = ["optimizer.pt", "scheduler.pt", *(states if processes > 1 else ["rng_state.pth"])]
    for name in (*pickles, "trainer_state.json", *[_CHECKSUMS] * needs_checksums):
        if not (checkpoint / name).is_file():
            raise _refusal(checkpoint / name, "missing")
    if not (path := checkpoint / _CHECKSUMS).exists():
        for name in pickles:
            _check_archive(checkpoint / name)
        return
    try:
        sums = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        sums = None
    if not (isinstance(sums, dict) and sums.keys() >= set(pickles)):
        raise _refusal(path, "damaged")
    for name, expected in sums.items():
        if not (path := checkpoint / Path(name).name).is_file():
            raise _refusal(path, "missing")
        if _crc32(path) != expected:
            raise _refusal(path, "damaged")


def _check_archive(path: Path) -> None:
    """torch.save writes a zip file, with checksums that torch.load does not read."""
    try:
        with zipfile.ZipFile(path) as archive:
            is_whole = archive.testzip() is None
    except (zipfile.BadZipFile, ValueError, EOFError, NotImplementedError, zlib.error):
        is_whole = False
    if not is_whole:
        raise _refusal(path, "damaged")


def _refusal(path: Path, state: str) -> UserError:
    return UserError(
        f"cannot resume from {path.parent}: its {path.name} is {state}. Restore that file, or "
        "start again with --overwrite"
    )


def _crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            value = zlib.crc32(block, value)
    return value
