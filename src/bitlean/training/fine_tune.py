"""The order of a fine-tune's work. Cheap checks come first."""

import gc
import hashlib
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from bitlean.data.dataset import Dataset, Example
from bitlean.errors import UserError, require_hf_extra
from bitlean.integrations.fusing import fuse
from bitlean.integrations.fusing.patching import FuseWarning
from bitlean.native.allocator import release_freed_memory
from bitlean.native.library import select_kernels
from bitlean.training import processes
from bitlean.training.card import write_card
from bitlean.training.dropout import use_quick_dropout
from bitlean.training.evaluation import judged
from bitlean.training.loop import Loop
from bitlean.training.metrics import Results
from bitlean.training.options import SETTINGS, Options
from bitlean.training.output_folder import OutputFolder
from bitlean.training.pretrained import quiet_libraries
from bitlean.training.progress import log
from bitlean.training.tasks import TASKS, load_dataset
from bitlean.training.tasks.task import Task

# Entered for the time of training. What it yields tells whether to save and stop.
Stopping = AbstractContextManager[Callable[[], bool]]


class FineTune:
    """One run. Making it reads and checks the data, and imports no model library."""

    def __init__(self, options: Options) -> None:
        require_hf_extra("finetune", "transformers", "sklearn", "matplotlib")
        self._options, self._folder = options, (folder := OutputFolder(options.output))
        folder.check_usable(options.resume, options.overwrite)
        goes_on = bool(options.resume and (folder.latest_checkpoint() or folder.is_finished()))
        earlier = folder.earlier_settings() if goes_on else {}
        if not options.task and earlier.get("task") in TASKS:
            options.task = earlier["task"]
        reading = options.reading(legacy=goes_on and folder.earlier_version() == 1)
        options.task, self._data = load_dataset(
            options.task, options.data, options.eval, reading, options.holdout, options.seed
        )
        self._kind = kind = TASKS[options.task]
        require_hf_extra("finetune", *kind.libraries, *["peft"] * bool(options.lora))
        if options.class_weights and not kind.has_classes:
            raise UserError(f"--task {options.task} has no classes: leave out --class-weights")

        has_vectors = select_kernels().name not in ("reference", "scalar")
        usual = "int8" if options.device.type == "cpu" and has_vectors else "fp32"
        options.precision = options.precision or earlier.get("precision", usual)
        options.lr = options.lr or (3e-4 if options.lora else kind.lr)
        options.batch_size = options.batch_size or kind.batch_size
        self._settings = {name: getattr(options, name) for name in SETTINGS}
        self._settings |= {"data": _digest(self._data), "processes": processes.count()}
        self.is_finished = bool(options.resume and folder.is_finished())

    def run(self, stopping: Stopping | None = None) -> Results:
        options, folder = self._options, self._folder
        if self.is_finished:
            return self._earlier_results()
        options.device = processes.join(options.device)
        gpus = [] if options.device.type == "cpu" else [options.device]
        with (
            self._holding_the_folder(),
            quiet_libraries(),
            torch.random.fork_rng(gpus, device_type=options.device.type if gpus else "cuda"),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            task, written = self._load(), folder.scratch / "model"
            losses, costs = self._train(task, written, stopping or nullcontext(lambda: False))
            results = self._score(task, written) | costs
            if not processes.rank():
                write_card(written, folder.path, self._settings, results, losses)
                folder.publish(written, results)
            processes.wait_for_all()
        return results

    def _earlier_results(self) -> Results:
        options, folder = self._options, self._folder
        folder.check_same_run(self._settings)
        if options.lora and not options.adapter_only and not (folder.path / "config.json").exists():
            raise UserError(
                f"the run in {folder.path} is finished, and saved only its adapter: load that with "
                "PEFT, and merge it with bitlean.lora.merge"
            )
        log.info(f"The run in {folder.path} is finished already.")
        return folder.results()

    @contextmanager
    def _holding_the_folder(self) -> Iterator[None]:
        """The first process manages it, once the others have looked at it."""
        folder, resume = self._folder, self._options.resume
        processes.wait_for_all()
        with nullcontext() if processes.rank() else folder.running(self._settings, resume):
            processes.wait_for_all()
            folder.own_checkpoint = folder.latest_checkpoint() if resume else None
            yield

    def _load(self) -> Task:
        options, checkpoint = self._options, self._folder.own_checkpoint
        log.info(f"Resuming from {checkpoint}" if checkpoint else f"Loading {options.model}")
        torch.manual_seed(options.seed)
        task = self._kind(options, self._data, None if options.lora else checkpoint)
        if options.lora:
            task.add_adapter(options.lora)
        return task.to(options.device)

    def _train(
        self, task: Task, written: Path, stopping: Stopping
    ) -> tuple[list[tuple[int, float]], Results]:
        with warnings.catch_warnings(action="always", category=FuseWarning):
            warnings.showwarning = lambda message, *_, **__: log.warning(str(message))
            loop = Loop(task, self._options, self._folder)
            if self._options.precision == "int8":
                fuse(task)
            use_quick_dropout(task)
            with stopping as is_asked_to_stop:
                costs = loop.run(is_asked_to_stop)
        fuse(task, enabled=False)
        if not processes.rank():
            task.save(written)
        return loop.losses, costs

    def _score(self, task: Task, written: Path) -> Results:
        """Of the model as it loads from its folder."""
        options, data = self._options, self._data
        task.free_model()
        gc.collect(1 + bool(options.lora))  # PEFT's model is in cycles
        release_freed_memory()
        if options.lora and not options.adapter_only and not processes.rank():
            task.save_merged(written)
            gc.collect()
        processes.wait_for_all()
        if options.adapter_only and options.quant:
            log.warning(f"The score is that of the adapter on its base in {options.quant}")
        results = task.measure(saved := task.saved_predictor(written), data.evaluation)
        baseline = task.guess(saved, data.evaluation)
        del saved
        if task.compares_with_base and (before := task.untrained_predictor()) is not None:
            baseline = "the model before training", task.measure(before, data.evaluation)
        results |= {"evaluated_on": data.evaluation_name, "skipped_rows": data.skipped_rows}
        return judged(options.task, results, *baseline)


def _digest(data: Dataset) -> str:
    """Of the rows as read, so that a file saved again in another form still resumes."""
    digest = hashlib.sha256()
    for row in data.train:
        values: Any = [row.texts, row.label] if isinstance(row, Example) else row
        digest.update(json.dumps(values).encode())
    return digest.hexdigest()
