"""What a checkpoint holds beside the model, and telling a whole one from a damaged one."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bitlean.errors import UserError
from bitlean.files.atomic import writing
from bitlean.training import processes

_CHECKSUMS, _PROGRESS, _OPTIMIZER = "checksums.json", "trainer_state.json", "optimizer.pt"

Losses = list[tuple[int, float]]  # by step


def _random_state_file(rank: int, count: int) -> str:
    return f"rng_state_{rank}.pth" if count > 1 else "rng_state.pth"


def save_random_state(checkpoint: Path, device: torch.device) -> None:
    states = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    with writing(path := checkpoint / _random_state_file(processes.rank(), processes.count())):
        torch.save(states, path)


def save_state(checkpoint: Path, optimizer: Any, step: int, losses: Losses, best: Any) -> None:
    with writing(path := checkpoint / _OPTIMIZER):
        torch.save(optimizer.state_dict(), path)
    history = [{"step": step, "loss": loss} for step, loss in losses]
    progress = {"global_step": step, "log_history": history, "best_step": best}
    with writing(path := checkpoint / _PROGRESS):
        path.write_text(json.dumps(progress) + "\n")


def load_state(checkpoint: Path, optimizer: Any, device: torch.device) -> tuple[int, Losses, Any]:
    """Restore the optimizer and the random state, and return what else `save_state` took."""
    optimizer.load_state_dict(torch.load(checkpoint / _OPTIMIZER, "cpu", weights_only=True))
    # Version 1 has NumPy's state too, under the names of whichever NumPy wrote it.
    rebuild = np.empty(0).__reduce__()[0]
    allowed: list[Any] = [
        (rebuild, f"numpy.{c}.multiarray._reconstruct") for c in ("core", "_core")
    ]
    with torch.serialization.safe_globals([*allowed, np.ndarray, np.dtype, np.dtypes.UInt32DType]):
        name = _random_state_file(processes.rank(), processes.count())
        states = torch.load(checkpoint / name, "cpu", weights_only=True)
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and (own := states.get(device.type)) is not None:
        own = own[device.index] if isinstance(own, list) else own  # version 1 has every GPU's
        torch.get_device_module(device).set_rng_state(own, device)
    progress = json.loads((checkpoint / _PROGRESS).read_bytes())
    entries = (entry for entry in progress["log_history"] if "loss" in entry)
    losses = [(int(entry["step"]), float(entry["loss"])) for entry in entries]
    return int(progress["global_step"]), losses, progress.get("best_step")


def write_checksums(checkpoint: Path) -> None:
    sums = {path.name: _crc32(path) for path in sorted(checkpoint.iterdir()) if path.is_file()}
    with writing(path := checkpoint / _CHECKSUMS):
        path.write_text(json.dumps(sums, indent=2) + "\n", encoding="utf-8")


def check_whole(checkpoint: Path, count: int, needs_checksums: bool) -> None:
    """Of a run of `count` processes."""
    pickles = [_OPTIMIZER, *(_random_state_file(rank, count) for rank in range(count))]
    for name in (*pickles, _PROGRESS, *([_CHECKSUMS] if needs_checksums else [])):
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
