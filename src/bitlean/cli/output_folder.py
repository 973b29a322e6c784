"""The folder that a fine-tune writes to. docs/formats.md describes its files.

All work happens in a subfolder and is renamed into place when complete, so a run may be killed at
any moment, and a finished model stays whole until its successor is.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bitlean.cli.messages import UserError
from bitlean.convert.files import flush
from bitlean.convert.new_folder import publish_model

_FORMAT_VERSION = 1
_RECORD = "bitlean_finetune.json"
# What a run had if its record does not say.
_UNRECORDED = {"task": "classification", "precision": "fp32", "lora": None, "quant": None}


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._work = path / "unfinished-run"
        self.scratch = self._work / "scratch"
        self._settings: dict[str, Any] = {}
        # The latest of this run, as opposed to one of a run that --overwrite is to replace.
        self.own_checkpoint: Path | None = None

    def is_finished(self) -> bool:
        return (self.path / _RECORD).exists() and not self.latest_checkpoint()

    def check_usable(self, resume: bool, overwrite: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file: give -o a folder")
        if overwrite or (resume and (self.latest_checkpoint() or self.is_finished())):
            return
        if self.latest_checkpoint():
            raise UserError(
                f"{self.path} holds an unfinished run: go on with --resume, or start again with "
                "--overwrite"
            )
        if self.path.exists() and set(self.path.iterdir()) - {self._work}:
            content = "holds a finished model" if self.is_finished() else "is not empty"
            raise UserError(f"{self.path} {content}: choose another folder, or add --overwrite")

    def earlier_settings(self) -> dict[str, Any]:
        """Of the run that is there, unfinished or else finished."""
        path = (self._work if self.latest_checkpoint() else self.path) / _RECORD
        try:
            record = json.loads(path.read_text(encoding="utf-8"))
            version, earlier = record["format_version"], dict(record["settings"])
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged: start again with --overwrite") from None
        if version != _FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}: upgrade bitlean to resume it")
        return _UNRECORDED | earlier

    def check_same_run(self, settings: dict[str, Any]) -> None:
        """Refuse to resume what was begun, or finished, with other settings."""
        earlier = self.earlier_settings()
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
        """Hold the folder for one run. What it held stays until the run has something to save."""
        self._settings = settings
        made = [self._work] if self.path.exists() else [self._work, self.path]
        self._work.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._work / "lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"another run is writing to {self.path}: wait, or stop it") from None
        try:
            with lock:
                shutil.rmtree(self.scratch, ignore_errors=True)
                self.scratch.mkdir()
                if resume and (checkpoint := self.latest_checkpoint()):
                    self.check_same_run(settings)
                    self.own_checkpoint = checkpoint
                yield
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)
            if not self.latest_checkpoint():
                for name in (_RECORD, "lock"):
                    (self._work / name).unlink(missing_ok=True)
                for folder in made:
                    if not any(folder.iterdir()):
                        folder.rmdir()

    def _checkpoints(self) -> list[Path]:
        found = self._work.glob("checkpoint-*")
        steps = {path: path.name.removeprefix("checkpoint-") for path in found}
        return sorted(
            (path for path in steps if steps[path].isdigit()), key=lambda p: int(steps[p])
        )

    def latest_checkpoint(self) -> Path | None:
        checkpoints = self._checkpoints() if (self._work / _RECORD).exists() else []
        return checkpoints[-1] if checkpoints else None

    def keep_checkpoint(self, written: Path) -> None:
        """Make a complete checkpoint in `scratch` the one to resume from."""
        _flush(written)
        if self.own_checkpoint is None:
            self._discard(self._checkpoints())
            self._write_record(self._work)
        older = self._checkpoints()
        self.own_checkpoint = written.rename(self._work / written.name)
        self._discard(older)

    def discard_own_checkpoint(self) -> None:
        if self.own_checkpoint:
            self._discard(self._checkpoints())

    def _discard(self, checkpoints: list[Path]) -> None:
        # Renamed first, so that a half-deleted one is never taken for whole.
        for checkpoint in checkpoints:
            shutil.rmtree(checkpoint.rename(self.scratch / "discarded"))

    def publish(self, written: Path, results: dict[str, Any]) -> None:
        """Move a complete model from `scratch` into the folder, and end the run."""
        publish_model(written, self.path)
        self._write_record(self.path, results=results)
        self.discard_own_checkpoint()

    def _write_record(self, folder: Path, **more: Any) -> None:
        temporary = self.scratch / _RECORD
        record = {"format_version": _FORMAT_VERSION, "settings": self._settings, **more}
        text = json.dumps(record, indent=2)
        temporary.write_text(text + "\n", encoding="utf-8")
        temporary.replace(folder / _RECORD)


def _flush(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_file():
            flush(path)
