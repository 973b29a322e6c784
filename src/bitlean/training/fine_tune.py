"""The order of a fine-tune's work. Cheap checks come first."""

import gc
import hashlib
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bitlean.data import training_file
from bitlean.data.dataset import Dataset, Example
from bitlean.encoder.texts import TruncationWarning
from bitlean.errors import UserError, require_hf_extra
from bitlean.integrations.fusing import fuse
from bitlean.integrations.fusing.patching import FuseWarning
from bitlean.native.allocator import release_freed_memory
from bitlean.native.library import select_kernels
from bitlean.training import defaults, processes
from bitlean.training.card import write_card
from bitlean.training.dropout import remove_dropout, use_quick_dropout
from bitlean.training.evaluation import judged
from bitlean.training.loop import Loop
from bitlean.training.metrics import Results
from bitlean.training.options import SETTINGS, Options
from bitlean.training.output_folder import OutputFolder
from bitlean.training.pretrained import quiet_libraries
from bitlean.training.progress import log
from bitlean.training.recipe import Recipe
from bitlean.training.tasks import TASKS, load_dataset
from bitlean.training.tasks.task import Task

# Entered for the time of training. What it yields tells whether to save and stop.
Stopping = AbstractContextManager[Callable[[], bool]]
_SAVED_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class _HeldOut(NamedTuple):
    """What the held-out rows showed during training."""

    start: Results
    best: Results
    guess: tuple[str, Results]
    steps: Results  # as users get it
    were_trained_on: bool
    is_start_trained: bool


class FineTune:
    """One run. Making it reads and checks the data, and imports no model library."""

    def __init__(self, options: Options) -> None:
        require_hf_extra("finetune", "transformers", "sklearn", "matplotlib")
        self._options, self._folder = options, (folder := OutputFolder(options.output))
        folder.check_usable(options.resume, options.overwrite)
        goes_on = bool(options.resume and (folder.latest_checkpoint() or folder.is_finished()))
        earlier = folder.earlier_settings() if goes_on else {}
        options.inherit(earlier)
        self._recipe = recipe = Recipe.of(options, earlier)
        reading = options.reading(legacy=goes_on and folder.earlier_version() == 1)
        options.task, self._data = load_dataset(
            options.task,
            options.data,
            options.eval,
            reading,
            recipe.held_out_share(options),
            options.seed,
        )
        self._kind = kind = TASKS[options.task]
        require_hf_extra("finetune", *kind.libraries, *(["peft"] if options.lora else []))
        if options.class_weights and not kind.has_classes:
            raise UserError(f"--task {options.task} has no classes: leave out --class-weights")

        has_vectors = select_kernels().name not in ("reference", "scalar")
        usual = "int8" if options.device.type == "cpu" and has_vectors else "fp32"
        options.precision = options.precision or usual
        self._settings = {name: getattr(options, name) for name in SETTINGS}
        self._settings |= self._recipe._asdict()
        self._settings |= {
            "data": _digest(self._data, self._recipe),
            "processes": processes.count(),
        }
        self._settings["dtype"] = earlier.get("dtype", "float32")
        self._source = None
        if options.task == "causal-lm":
            self._source = training_file.describe(options.data, options.output, reading)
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
            loop, costs = self._train(task, written, stopping or nullcontext(lambda: False))
            losses, held_out = loop.losses, _held_out_scores(loop)
            del loop  # with its optimizer
            with warnings.catch_warnings(action="ignore", category=TruncationWarning):
                results = self._score(task, written, held_out) | costs
            if not processes.rank():
                # A folder gets published, so it has none of the data's text.
                kept = {key: value for key, value in results.items() if key != "sample"}
                write_card(written, folder.path, self._settings, kept, losses)
                folder.publish(written, results=kept, training_file=self._source)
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
        if self._recipe.may_skip_dropout and not task.wants_dropout:
            remove_dropout(task)
        task.prepare(self._data.train)
        defaults.fill_in(options, task.pace, task.size, task.model)
        if not checkpoint:
            self._recipe = self._recipe.fitted_to(self._data, options.epochs)
            self._settings |= {name: getattr(options, name) for name in SETTINGS}
            self._settings |= self._recipe._asdict()
            self._settings["dtype"] = "float32" if task.needs_float32 else task.pretrained.dtype
        log.info(
            f"{options.epochs:g} epochs in batches of {options.batch_size}, at a rate of "
            f"{options.lr:g}"
        )
        if options.lora:
            task.add_adapter(options.lora)
        return task.to(options.device)

    def _train(self, task: Task, written: Path, stopping: Stopping) -> tuple[Loop, Results]:
        with warnings.catch_warnings(action="always", category=FuseWarning):
            warnings.showwarning = lambda message, *_, **__: log.warning(str(message))
            loop = Loop(task, self._options, self._recipe, self._folder)
            if self._options.precision == "int8":
                fuse(task)
            use_quick_dropout(task)
            with stopping as is_asked_to_stop:
                costs = loop.run(is_asked_to_stop)
        fuse(task, enabled=False)
        if not processes.rank():
            task.save(written, self._saved_dtype)
        return loop, costs

    @property
    def _saved_dtype(self) -> torch.dtype:
        return _SAVED_DTYPES.get(self._settings["dtype"], torch.float32)

    def _score(self, task: Task, written: Path, held_out: _HeldOut | None) -> Results:
        options, data = self._options, self._data
        task.free_model()
        gc.collect(2 if options.lora else 1)  # PEFT's model is in cycles
        release_freed_memory()
        if options.lora and not options.adapter_only and not processes.rank():
            task.save_merged(written, self._saved_dtype)
            gc.collect()
        processes.wait_for_all()
        if options.quant and (task.scores_adapter or (held_out and options.eval is None)):
            log.warning(f"The score is that of the adapter on its base in {options.quant}")
        name, items, before = data.evaluation_name, data.evaluation, None
        if held_out and options.eval is None:
            if held_out.were_trained_on:
                name = f"{name}, before they were trained on too"
            results = held_out.best
            before, guess = held_out.start if held_out.is_start_trained else None, held_out.guess
        else:
            results = _measured(task, saved := task.saved_predictor(written), items)
            guess = task.guess(saved, items)
            del saved
            if task.compares_with_base and (base := task.untrained_predictor()) is not None:
                before = _measured(task, base, items)
        if before and task.compares_with_base:
            guess = "the model before training", before
            if "sample" in results:
                results["sample"]["before"] = before["sample"]["reply"]
        results |= {"evaluated_on": name, "skipped_rows": data.skipped_rows}
        if held_out:
            results["steps"] = held_out.steps
        return judged(options.task, results, *guess)


def _measured(task: Task, predictor: Any, items: list[Any]) -> Results:
    return task.measure(predictor, items) | task.sample_output(predictor, items)


def _held_out_scores(loop: Loop) -> _HeldOut | None:
    if not loop.best:
        return None
    state = loop.best.state
    steps = {"metric": loop.best.metric, "scores": state["scores"], "kept": state["step"]}
    if not state["step"]:
        log.warning(
            "No step did better on the held-out rows than the start, so that is saved. --epochs "
            "keeps the last step"
        )
    return _HeldOut(
        state["start"],
        state["best"],
        state["guess"],
        steps,
        loop.has_second_round,
        state["is_trained"],
    )


def _digest(data: Dataset, recipe: Recipe) -> str:
    """Of the rows as read, so that a file saved again in another form still resumes."""
    digest = hashlib.sha256()
    for row in [*data.train, *data.validation] if recipe.keeps_best_step else data.train:
        values: Any = [row.texts, row.label] if isinstance(row, Example) else row
        digest.update(json.dumps(values).encode())
    return digest.hexdigest()
