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

from bitlean.errors import UserError
from bitlean.files.atomic import commit, contents, replacing
from bitlean.files.json_files import read_json
from bitlean.files.new_folder import FINETUNE_RECORD, new_model_folder
from bitlean.training.checkpoints import check_whole, write_checksums

_FORMAT_VERSION = 3
# What a run had if its record does not say.
_UNRECORDED = {
    "task": "classification",
    "precision": "fp32",
    **dict.fromkeys(("lora", "quant", "class_weights")),
}


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._work = path / "unfinished-run"
        self.scratch = self._work / "scratch"
        self._settings: dict[str, Any] = {}
        self._version = _FORMAT_VERSION  # a resumed run keeps the one that it began with
        # The latest of this run, as opposed to one of a run that --overwrite is to replace.
        self.own_checkpoint: Path | None = None

    def is_finished(self) -> bool:
        return (self.path / FINETUNE_RECORD).exists() and not self.latest_checkpoint()

    def check_usable(self, resume: bool, overwrite: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file: the output must be a folder")
        held = contents(self.path) - {self._work}
        if overwrite or (resume and (self.latest_checkpoint() or self.is_finished())):
            return
        if self.latest_checkpoint():
            raise UserError(
                f"{self.path} holds an unfinished run: go on with --resume, or start again with "
                "--overwrite"
            )
        if held:
            content = "holds a finished model" if self.is_finished() else "is not empty"
            raise UserError(f"{self.path} {content}: choose another folder, or add --overwrite")

    def earlier_settings(self) -> dict[str, Any]:
        """Of the run that is there, unfinished or else finished."""
        return self._earlier_record()[1]

    def results(self) -> dict[str, Any]:
        """Of the finished run."""
        return dict(read_json(self.path / FINETUNE_RECORD).get("results") or {})

    def earlier_version(self) -> int:
        """The format version of that run."""
        return self._earlier_record()[0]

    def _earlier_record(self) -> tuple[int, dict[str, Any]]:
        path = (self._work if self.latest_checkpoint() else self.path) / FINETUNE_RECORD
        try:
            record = json.loads(path.read_text(encoding="utf-8"))
            version, earlier = record["format_version"], dict(record["settings"])
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged: start again with --overwrite") from None
        if version not in range(1, _FORMAT_VERSION + 1):
            raise UserError(f"{path} has format version {version}: upgrade bitlean to resume it")
        return version, _UNRECORDED | earlier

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
                    self._version = self.earlier_version()
                    check_whole(checkpoint, settings["processes"], self._version > 1)
                    self.own_checkpoint = checkpoint
                yield
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)
            if not self.latest_checkpoint():
                for name in (FINETUNE_RECORD, "lock"):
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
        checkpoints = self._checkpoints() if (self._work / FINETUNE_RECORD).exists() else []
        return checkpoints[-1] if checkpoints else None

    def keep_checkpoint(self, written: Path) -> None:
        """Make a complete checkpoint in `scratch` the one to resume from."""
        write_checksums(written)
        if self.own_checkpoint is None:
            self._discard(self._checkpoints())
            self._write_record(self._work)
        older = self._checkpoints()
        self.own_checkpoint = commit(written, self._work / written.name)
        self._discard(older)

    def discard_own_checkpoint(self) -> None:
        if self.own_checkpoint:
            self._discard(self._checkpoints())

    def _discard(self, checkpoints: list[Path]) -> None:
        # Renamed first, so that a half-deleted one is never taken for whole.
        for checkpoint in checkpoints:
            shutil.rmtree(checkpoint.rename(self.scratch / "discarded"))

    def publish(self, written: Path, **record: Any) -> None:
        """Move a complete model from `scratch` into the folder, and end the run."""
        self._write_record(written, **record)
        with new_model_folder(self.path) as staged:
            for path in list(written.iterdir()):
                path.rename(staged / path.name)
        self.discard_own_checkpoint()

    def _write_record(self, folder: Path, **more: Any) -> None:
        record = {"format_version": self._version, "settings": self._settings, **more}
        with replacing(folder / FINETUNE_RECORD) as written:
            written.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
