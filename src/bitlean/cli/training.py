"""The fine-tune itself, on transformers' Trainer."""

import math
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from tqdm import tqdm
from transformers import DataCollatorWithPadding, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import PrinterCallback
from transformers.trainer_pt_utils import LengthGroupedSampler

from bitlean.cli.classifier import load_classifier
from bitlean.cli.examples import Dataset
from bitlean.cli.messages import UserError, note
from bitlean.cli.output_folder import OutputFolder
from bitlean.integrations.transformers import make_optimizer

_WARMUP_SHARE = 0.1


@dataclass(frozen=True)
class Results:
    accuracy: float
    evaluated_rows: int
    training_seconds: float
    optimizer_bytes: int
    fp32_optimizer_bytes: int


def fine_tune(arguments: Namespace, data: Dataset, folder: OutputFolder, target: Path) -> Results:
    """Train, from the folder's checkpoint if it has one, and save the model to `target`."""
    transformers.logging.set_verbosity_error()  # its advice is for those who call it themselves
    transformers.logging.disable_progress_bar()
    transformers.set_seed(arguments.seed)
    checkpoint = folder.own_checkpoint
    note(f"Resuming from {checkpoint}" if checkpoint else f"Loading {arguments.model}")
    # Loading the weights here, and not only in Trainer, also maps old names such as gamma and beta.
    source, pairs = str(checkpoint or arguments.model), len(data.train[0].texts) == 2
    classifier = load_classifier(source, data.labels, arguments.max_length, pairs)
    model = classifier.model
    train_rows, eval_rows = classifier.encode(data.train), classifier.encode(data.evaluation)

    training_args = _training_arguments(arguments, folder.scratch)
    optimizer = make_optimizer(model, training_args) if arguments.optimizer == "adamw8bit" else None
    checkpointer = _Checkpointer(folder, arguments.save_every)
    progress = _Progress()
    trainer = _Trainer(
        model,
        training_args,
        data_collator=DataCollatorWithPadding(classifier.tokenizer),
        train_dataset=train_rows,
        processing_class=classifier.tokenizer,
        optimizers=(optimizer, None),
        callbacks=[progress, checkpointer],
    )
    trainer.remove_callback(PrinterCallback)

    started = time.perf_counter()
    try:
        with checkpointer.catching_signals(), suppress(_NoStepsLeft):
            trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        if not all(param.isfinite().all() for param in model.parameters()):
            raise _Diverged
        seconds = time.perf_counter() - started
        model.save_pretrained(target)
        classifier.tokenizer.save_pretrained(target)
    except _Diverged:
        folder.discard_own_checkpoint()
        raise UserError("training diverged, so no model was saved: try a lower --lr") from None
    except Exception as error:
        if checkpoint and not progress.has_begun:
            raise UserError(
                f"cannot resume from {checkpoint} ({error}): use --overwrite"
            ) from error
        if isinstance(error, SafetensorError):
            raise UserError(f"cannot save ({error}): free some disk space, and --resume") from error
        raise
    finally:
        progress.close()

    accuracy = _accuracy(trainer, eval_rows)
    assert trainer.optimizer is not None
    states = trainer.optimizer.state
    held = sum(tensor.nbytes for state in states.values() for tensor in state.values())
    return Results(accuracy, len(eval_rows), seconds, held, 8 * sum(p.numel() for p in states))


def _training_arguments(arguments: Namespace, scratch: Path) -> TrainingArguments:
    return TrainingArguments(
        output_dir=str(scratch),
        num_train_epochs=arguments.epochs,
        per_device_train_batch_size=arguments.batch_size,
        learning_rate=arguments.lr,
        weight_decay=arguments.weight_decay,
        warmup_steps=_WARMUP_SHARE,
        optim="adamw_torch_fused",
        seed=arguments.seed,
        save_strategy="no",
        logging_steps=10,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
        dataloader_pin_memory=torch.cuda.is_available(),
    )


@torch.no_grad()
def _accuracy(trainer: Trainer, rows: list[dict[str, Any]]) -> float:
    model: Any = trainer.model
    model.eval()
    rows = sorted(rows, key=lambda row: len(row["input_ids"]))
    size, correct = trainer.args.per_device_train_batch_size, 0
    for start in tqdm(range(0, len(rows), size), "Evaluating", delay=3, mininterval=_redraw_gap()):
        batch: Any = trainer.data_collator(rows[start : start + size])
        batch = batch.to(model.device)
        labels = batch.pop("labels")
        correct += int((model(**batch).logits.argmax(dim=-1) == labels).sum())
    return correct / len(rows)


class _RepeatableLengthGroups(LengthGroupedSampler):
    """Batches of like length need little padding. Seeded by the epoch, their order can resume."""

    def __init__(self, batch_size: int, lengths: list[int], seed: int) -> None:
        super().__init__(batch_size, lengths=lengths)
        self._seed = seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[int]:
        self.generator = torch.Generator().manual_seed(self._seed + 1_000_003 * self._epoch)
        order = list(super().__iter__())
        # Transformers' order runs from long to short over and over; a short batch stays last.
        full_batches, size = len(order) // self.batch_size, self.batch_size
        shuffled = torch.randperm(full_batches, generator=self.generator).tolist()
        for batch in [*shuffled, full_batches]:
            yield from order[batch * size : (batch + 1) * size]


class _Trainer(Trainer):
    def _get_train_sampler(self, train_dataset: Any = None) -> LengthGroupedSampler:
        rows: Any = self.train_dataset
        lengths = [len(row["input_ids"]) for row in rows]
        return _RepeatableLengthGroups(self.args.train_batch_size, lengths, self.args.seed)


class _Diverged(Exception):
    pass


class _NoStepsLeft(Exception):
    pass


def _redraw_gap() -> float:
    return 0.1 if sys.stderr.isatty() else 15  # a log file keeps every redraw


class _Progress(TrainerCallback):
    _bar: "tqdm[Any] | None" = None

    @property
    def has_begun(self) -> bool:
        return self._bar is not None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar = tqdm(
            desc="Training",
            total=state.max_steps,
            initial=state.global_step,
            unit="step",
            mininterval=_redraw_gap(),
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._bar is not None:
            self._bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._bar is not None and "loss" in logs:
            if not math.isfinite(logs["loss"]):
                raise _Diverged
            self._bar.set_postfix(loss=f"{logs['loss']:.3f}", refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _Checkpointer(TrainerCallback):
    """Saves by the clock, when the process is asked to stop, and after the last step."""

    def __init__(self, folder: OutputFolder, interval: float) -> None:
        self._folder = folder
        self._interval = interval
        self._saved_at = time.monotonic()
        self._asked_to_stop = False

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        def ask_to_stop(*_: object) -> None:
            if self._asked_to_stop:
                raise KeyboardInterrupt("Add --resume to go on from the last checkpoint.")
            self._asked_to_stop = True

        earlier = {
            kind: signal.signal(kind, ask_to_stop) for kind in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            yield
        finally:
            for kind, handler in earlier.items():
                signal.signal(kind, handler)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            raise _NoStepsLeft  # in a fractional last epoch, Trainer would take one more

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_due = self._asked_to_stop or time.monotonic() - self._saved_at >= self._interval
        control.should_save = is_due or state.global_step >= state.max_steps

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._folder.keep_checkpoint(self._folder.scratch / f"checkpoint-{state.global_step}")
        self._saved_at = time.monotonic()
        if self._asked_to_stop:
            raise KeyboardInterrupt(f"Step {state.global_step} is saved: add --resume to go on.")
