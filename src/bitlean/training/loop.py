"""The steps of a fine-tune, and the checkpoints between them.

The main round trains on the training rows. If that is asked for, the model then goes back to its
best step on the held-out rows, and a short second round trains on those too.
"""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from bitlean.errors import UserError
from bitlean.training import checkpoints, processes
from bitlean.training.best_step import BestStep
from bitlean.training.options import Options
from bitlean.training.output_folder import OutputFolder
from bitlean.training.progress import bar, silenced
from bitlean.training.recipe import Recipe
from bitlean.training.tasks.task import Task
from bitlean.training.updates import Updater

_WARMUP_SHARE = 0.1
_MOST_LOSSES = 500  # that are kept, each the mean of some steps
_CHECKS = 3  # on the held-out rows, evenly over the main round
_SECOND_EPOCHS, _SECOND_RATE = 0.25, 0.5  # as shares of the main round's


class _Round:
    """Some epochs over the task's rows. The rate rises, and then falls to 0."""

    def __init__(self, task: Task, first: int, epochs: float, rate: float) -> None:
        self._task, self._first, self._rate = task, first, rate
        self._epoch = 0, task.batches(0)
        self._steps_per_epoch = -(-len(self._epoch[1]) // processes.count())
        self.end = first + math.ceil(epochs * self._steps_per_epoch)

    def batch(self, step: int) -> list[int]:
        epoch, place = divmod(step - self._first, self._steps_per_epoch)
        if epoch != self._epoch[0]:
            self._epoch = epoch, self._task.batches(epoch)
        batches = self._epoch[1]
        return batches[(place * processes.count() + processes.rank()) % len(batches)]

    def rate(self, step: int) -> float:
        step, steps = step - self._first, self.end - self._first
        warmup = math.ceil(_WARMUP_SHARE * steps)
        if steps == 1:
            return self._rate
        return self._rate * (step / warmup if step < warmup else (steps - step) / (steps - warmup))


class Loop:
    def __init__(self, task: Task, options: Options, recipe: Recipe, folder: OutputFolder) -> None:
        self._task, self._options, self._recipe, self._folder = task, options, recipe, folder
        self._updater = Updater(task, options, recipe.steps_used_rows)
        self._round = _Round(task, 0, options.epochs, options.lr)
        self.main_steps = self._round.end
        self.best = BestStep(task, folder.scratch) if recipe.keeps_best_step else None
        self._step, self.losses = 0, list[tuple[int, float]]()
        torch.manual_seed(options.seed + processes.rank())
        if checkpoint := folder.own_checkpoint:
            try:
                task.load_checkpoint(checkpoint)
                self._step, self.losses, best = checkpoints.load_state(
                    checkpoint, self._updater.optimizer, options.device
                )
                if self.best:
                    self.best.load(checkpoint, best)
            except Exception as error:  # each library has many of its own
                message = f"cannot resume from {checkpoint} ({error}): use --overwrite"
                raise UserError(message) from error

    @property
    def has_second_round(self) -> bool:
        """Once the main round is over. Not if that has only made the model worse."""
        return bool(self._recipe.trains_on_held_out and self.best and self.best.state["step"])

    @property
    def _is_over(self) -> bool:
        is_between_rounds = self._step == self.main_steps and self.has_second_round
        return self._step == self._round.end and not is_between_rounds

    def run(self, is_asked_to_stop: Callable[[], bool]) -> dict[str, Any]:
        """It saves by the clock, when it is asked to stop, and after the last step."""
        started = saved_at = time.monotonic()
        if not self._step:
            self._task.start()
            if self.best:
                self.best.start()
        with bar("Training", total=self.main_steps, initial=self._step, unit="step") as progress:
            recent = []
            for own_loss in self._take_steps():
                # All processes must save, and stop, after the same step.
                is_late = time.monotonic() - saved_at >= self._options.save_every
                loss, late, stopping = processes.total(own_loss, is_late, is_asked_to_stop())
                if not math.isfinite(loss):
                    self._give_up()
                recent.append(loss / processes.count())
                if self._step % -(-self.main_steps // _MOST_LOSSES) == 0:
                    self.losses.append((self._step, sum(recent) / len(recent)))
                    shown = [loss for _, loss in self.losses[-10:]]
                    progress.set_postfix(loss=f"{sum(shown) / len(shown):.3f}", refresh=False)
                    recent.clear()
                progress.total = self._round.end
                progress.update()
                self._check_on_held_out()
                if late or stopping or self._is_over:
                    self._save()
                    saved_at = time.monotonic()
                if stopping:
                    raise KeyboardInterrupt(f"Step {self._step} is saved: add --resume to go on.")
        self._check_is_finite()
        return {"training_seconds": time.monotonic() - started, **self._updater.sizes()}

    def _take_steps(self) -> Iterator[float]:
        options, task = self._options, self._task.train()
        called: nn.Module = task
        if processes.count() > 1:
            # With this, DDP also keeps its first buckets, whose layout decides the order of sums.
            called = nn.parallel.DistributedDataParallel(task, find_unused_parameters=True)
        yield from self._steps_of_round(called)
        if self.has_second_round:
            with silenced():  # it has been said of most of these rows
                task.prepare([*task.data.train, *task.data.validation])
            epochs, rate = math.ceil(_SECOND_EPOCHS * options.epochs), _SECOND_RATE * options.lr
            self._round = _Round(task, self.main_steps, epochs, rate)
            yield from self._steps_of_round(called)

    def _steps_of_round(self, called: nn.Module) -> Iterator[float]:
        options = self._options
        while (step := self._step) < self._round.end:
            with torch.autocast(options.device.type, torch.bfloat16, options.precision == "bf16"):
                loss = called(self._round.batch(step))
            loss.backward()
            self._updater.step(self._round.rate(step), self._task.largest_norm)
            self._step += 1
            yield loss.item()

    def _check_on_held_out(self) -> None:
        steps = [self.main_steps * part // _CHECKS for part in range(1, _CHECKS + 1)]
        if self.best and self._step in steps:
            self._check_is_finite()
            if self._step == self.main_steps:
                self.best.finish(self._step)
            else:
                self.best.check(self._step)

    def _check_is_finite(self) -> None:
        with torch.no_grad():
            if not torch.stack(torch._foreach_norm(self._updater.params)).isfinite().all():
                self._give_up()

    def _save(self) -> None:
        written = self._folder.scratch / f"checkpoint-{self._step}"
        written.mkdir(exist_ok=True)
        checkpoints.save_random_state(written, self._options.device)
        if not processes.rank():
            self._task.save_checkpoint(written)
            best = self.best.state if self.best else {}
            checkpoints.save_state(written, self._updater.optimizer, self._step, self.losses, best)
            if self.best:
                self.best.save(written)
        processes.wait_for_all()
        if not processes.rank():
            self._folder.keep_checkpoint(written)
        processes.wait_for_all()

    def _give_up(self) -> None:
        if not processes.rank():
            self._folder.discard_own_checkpoint()
        processes.wait_for_all()
        raise UserError("training diverged, so no model was saved: try a lower --lr")
