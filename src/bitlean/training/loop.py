"""The steps of a fine-tune, and the checkpoints between them."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from bitlean.errors import UserError
from bitlean.training import checkpoints, processes
from bitlean.training.options import Options
from bitlean.training.output_folder import OutputFolder
from bitlean.training.progress import bar
from bitlean.training.tasks.task import Task
from bitlean.training.updates import Updater

_WARMUP_SHARE = 0.1
_MOST_LOSSES = 500  # that are kept, each the mean of some steps


class Loop:
    def __init__(self, task: Task, options: Options, folder: OutputFolder) -> None:
        self._task, self._options, self._folder = task, options, folder
        self._updater = Updater(task, options, task.largest_norm)
        self._epoch = 0, task.batches(0)
        self._steps_per_epoch = -(-len(self._epoch[1]) // processes.count())
        self._steps = math.ceil(options.epochs * self._steps_per_epoch)
        self._step, self.losses = 0, list[tuple[int, float]]()
        torch.manual_seed(options.seed + processes.rank())
        if checkpoint := folder.own_checkpoint:
            try:
                task.load_checkpoint(checkpoint)
                self._step, self.losses = checkpoints.load_state(
                    checkpoint, self._updater.optimizer, options.device
                )
            except Exception as error:  # each library has many of its own
                message = f"cannot resume from {checkpoint} ({error}): use --overwrite"
                raise UserError(message) from error

    def run(self, is_asked_to_stop: Callable[[], bool]) -> dict[str, Any]:
        """It saves by the clock, when it is asked to stop, and after the last step."""
        started = saved_at = time.monotonic()
        with bar("Training", total=self._steps, initial=self._step, unit="step") as progress:
            recent = []
            for own_loss in self._take_steps():
                # All processes must save, and stop, after the same step.
                is_late = time.monotonic() - saved_at >= self._options.save_every
                loss, late, stopping = processes.total(own_loss, is_late, is_asked_to_stop())
                if not math.isfinite(loss):
                    self._give_up()
                recent.append(loss / processes.count())
                if self._step % -(-self._steps // _MOST_LOSSES) == 0:
                    self.losses.append((self._step, sum(recent) / len(recent)))
                    shown = [loss for _, loss in self.losses[-10:]]
                    progress.set_postfix(loss=f"{sum(shown) / len(shown):.3f}", refresh=False)
                    recent.clear()
                progress.update()
                if late or stopping or self._step == self._steps:
                    self._save()
                    saved_at = time.monotonic()
                if stopping:
                    raise KeyboardInterrupt(f"Step {self._step} is saved: add --resume to go on.")
        if not all(param.isfinite().all() for param in self._updater.params):
            self._give_up()
        return {"training_seconds": time.monotonic() - started, **self._updater.sizes()}

    def _take_steps(self) -> Iterator[float]:
        options, model = self._options, self._task.train()
        called: nn.Module = model
        if processes.count() > 1:
            # With this, DDP also keeps its first buckets, whose layout decides the order of sums.
            called = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        warmup = math.ceil(_WARMUP_SHARE * self._steps)
        while (step := self._step) < self._steps:
            with torch.autocast(options.device.type, torch.bfloat16, options.precision == "bf16"):
                loss = called(self._batch(step))
            loss.backward()
            share = (
                step / warmup if step < warmup else (self._steps - step) / (self._steps - warmup)
            )
            self._updater.step(options.lr * (share if self._steps > 1 else 1))
            self._step += 1
            yield loss.item()

    def _batch(self, step: int) -> list[int]:
        epoch, place = divmod(step, self._steps_per_epoch)
        if epoch != self._epoch[0]:
            self._epoch = epoch, self._task.batches(epoch)
        batches = self._epoch[1]
        return batches[(place * processes.count() + processes.rank()) % len(batches)]

    def _save(self) -> None:
        written = self._folder.scratch / f"checkpoint-{self._step}"
        written.mkdir(exist_ok=True)
        checkpoints.save_random_state(written, self._options.device)
        if not processes.rank():
            self._task.save_checkpoint(written)
            checkpoints.save_state(written, self._updater.optimizer, self._step, self.losses)
        processes.wait_for_all()
        if not processes.rank():
            self._folder.keep_checkpoint(written)
        processes.wait_for_all()

    def _give_up(self) -> None:
        if not processes.rank():
            self._folder.discard_own_checkpoint()
        processes.wait_for_all()
        raise UserError("training diverged, so no model was saved: try a lower --lr")
