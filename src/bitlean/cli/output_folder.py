"""The folder that a fine-tune writes to. docs/formats.md describes its files.

All work happens in a subfolder and is renamed into place when complete, so a run may be killed at
any moment, and a finished model stays whole until its successor is.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bitlean.cli.messages import UserError

_FORMAT_VERSION = 1
_RECORD = "bitlean_finetune.json"
# Left over from another model, these would be loaded along with the new one.
_MODEL_FILES = (
    *("model*.safetensors", "model.safetensors.index.json", "adapter_config.json"),
    *("tokenizer.json", "added_tokens.json", "special_tokens_map.json", "generation_config.json"),
)


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._work = path / "unfinished-run"
        self.scratch = self._work / "scratch"

    def is_finished(self) -> bool:
        return (self.path / _RECORD).exists() and not self._is_started()

    def _is_started(self) -> bool:
        return (self._work / _RECORD).exists()

    def check_usable(self, resume: bool, overwrite: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file: give -o a folder")
        if overwrite or (resume and (self._is_started() or self.is_finished())):
            return
        if self.latest_checkpoint():
            raise UserError(
                f"{self.path} holds an unfinished run: go on with --resume, or start again with "
                "--overwrite"
            )
        if self.path.exists() and set(self.path.iterdir()) - {self._work}:
            content = "holds a finished model" if (self.path / _RECORD).exists() else "is not empty"
            raise UserError(f"{self.path} {content}: choose another folder, or add --overwrite")

    def check_same_run(self, settings: dict[str, Any]) -> None:
        """Refuse to resume what was begun, or finished, with other settings."""
        path = self._work / _RECORD if self._is_started() else self.path / _RECORD
        try:
            record = json.loads(path.read_text(encoding="utf-8"))
            version, earlier = record["format_version"], dict(record["settings"])
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged: start again with --overwrite") from None
        if version != _FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}: upgrade bitlean to resume it")
        changes = [
            "data (the rows differ)" if name == "data" else f"{name} ({earlier[name]}, now {value})"
            for name, value in settings.items()
            if earlier.get(name, value) != value
        ]
        if changes:
            raise UserError(
                f"the run in {self.path} had other settings: {', '.join(changes)}. Repeat its "
                "command with --resume, or start again with --overwrite"
            )

    @contextmanager
    def running(self, settings: dict[str, Any], resume: bool) -> Iterator[None]:
        """Hold the folder for one run. If that fails before any checkpoint, nothing is left."""
        existed = self.path.exists()
        self._work.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._work / "lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"another run is writing to {self.path}: wait, or stop it") from None
        try:
            with lock:
                shutil.rmtree(self.scratch, ignore_errors=True)
                self.scratch.mkdir()
                if resume and self.latest_checkpoint():
                    self.check_same_run(settings)
                else:
                    self.discard_checkpoints()
                    self._write_record(self._work, {"settings": settings})
                yield
        finally:
            if not (self._is_started() and self.latest_checkpoint()):
                shutil.rmtree(self._work, ignore_errors=True)
                if not existed and not any(self.path.iterdir()):
                    self.path.rmdir()

    def _checkpoints(self) -> list[Path]:
        found = self._work.glob("checkpoint-*")
        steps = {path: path.name.removeprefix("checkpoint-") for path in found}
        return sorted(
            (path for path in steps if steps[path].isdigit()), key=lambda p: int(steps[p])
        )

    def latest_checkpoint(self) -> Path | None:
        return next(reversed(self._checkpoints()), None) if self._is_started() else None

    def keep_checkpoint(self, written: Path) -> None:
        """Make a complete checkpoint in `scratch` the one to resume from."""
        _flush(written)
        older = self._checkpoints()
        written.rename(self._work / written.name)
        self._discard(older)

    def discard_checkpoints(self) -> None:
        self._discard(self._checkpoints())

    def _discard(self, checkpoints: list[Path]) -> None:
        # Renamed first, so that a half-deleted one is never taken for whole.
        for checkpoint in checkpoints:
            shutil.rmtree(checkpoint.rename(self.scratch / "discarded"))

    def publish(self, written: Path, settings: dict[str, Any], results: dict[str, Any]) -> None:
        """Move a complete model from `scratch` into the folder, and end the run."""
        _flush(written)
        names = {file.name for file in written.iterdir()}
        # The config leaves first and comes back last: a mix of two models must not load.
        (self.path / "config.json").unlink(missing_ok=True)
        for pattern in _MODEL_FILES:
            for stale in self.path.glob(pattern):
                if stale.name not in names:
                    stale.unlink()
        for name in sorted(names, key=lambda name: name == "config.json"):
            (written / name).replace(self.path / name)
        self._write_record(self.path, {"settings": settings, "results": results})
        (self._work / _RECORD).unlink()

    def _write_record(self, folder: Path, content: dict[str, Any]) -> None:
        temporary = self.scratch / _RECORD
        text = json.dumps({"format_version": _FORMAT_VERSION, **content}, indent=2)
        temporary.write_text(text + "\n", encoding="utf-8")
        temporary.replace(folder / _RECORD)


def _flush(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
