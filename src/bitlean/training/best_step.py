"""Measuring a model on held-out rows as it trains, and going back to its best step."""

import math
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from bitlean.files.atomic import writing
from bitlean.training import processes
from bitlean.training.metrics import METRICS, Results, metrics_in
from bitlean.training.tasks.task import Task

_WEIGHTS = "best_step.safetensors"
_LEAST_ROWS = 20  # fewer cannot tell one step from another
_TOKENS_IN_A_ROW = 32
# Two steps of a run differ on about a sixth of the rows, so chance moves their gap by this much,
# over the root of the number of rows.
_CHANCE = 0.4


class BestStep:
    """The best weights wait in a file, so they take no memory. `state` is JSON."""

    def __init__(self, task: Task, scratch: Path) -> None:
        self._task, self._file = task, scratch / _WEIGHTS
        self.state: dict[str, Any] = {}

    @property
    def can_choose(self) -> bool:
        start = self.state["start"]
        rows = start.get("evaluated_rows") or start["evaluated_tokens"] / _TOKENS_IN_A_ROW
        return bool(rows >= _LEAST_ROWS)

    def start(self) -> None:
        """Before the first step. A model that could do the task must not get worse at all."""
        task, results = self._task, self._measure()
        margin = 0 if task.starts_trained else _CHANCE / math.sqrt(len(task.data.validation))
        self.state = {"start": results | self._sample(), "margin": margin, "scores": []}
        self.state["is_trained"] = task.starts_trained
        self._note(0, results, is_last=False)

    def check(self, step: int) -> None:
        if self.can_choose:
            self._note(step, self._measure(), is_last=False)

    def finish(self, step: int) -> None:
        """After the last step. It leaves the model with the best weights."""
        self._note(step, self._measure(), is_last=True)
        if self.state["step"] != step:
            processes.wait_for_all()
            with torch.no_grad():
                for name, weight in load_file(self._file).items():
                    self._task.get_parameter(name).copy_(weight)
        processes.wait_for_all()
        self._file.unlink(missing_ok=True)
        self.state["best"] = self.state["best"] | self._sample()
        with self._task.predicting() as predictor:
            self.state["guess"] = self._task.guess(predictor, self._task.data.validation)

    def _note(self, step: int, results: Results, is_last: bool) -> None:
        """A later step is better unless it is clearly worse."""
        state, merit = self.state, self._merit(results)
        state["scores"].append([step, results[self._key(results)]])
        if step and self.can_choose and merit < state["merit"] - state["margin"]:
            return
        state.update(step=step, best=results, merit=max(merit, state.get("merit", merit)))
        if self.can_choose and not is_last and not processes.rank():
            trained = {n: p.data for n, p in self._task.named_parameters() if p.requires_grad}
            with writing(self._file):
                save_file(trained, self._file)

    @property
    def metric(self) -> str:
        return self._key(self.state["start"])

    def _key(self, results: Results) -> str:
        return next(key for key in self._task.decisive if key in metrics_in(results))

    def _merit(self, results: Results) -> float:
        """An error counts by its logarithm, so that it too has no unit."""
        if (score := results[key := self._key(results)]) is None:
            return -1.0  # a correlation of constant scores
        return -math.log(max(score, 1e-300)) if METRICS[key].lower_is_better else float(score)

    def _measure(self) -> Results:
        with self._task.predicting() as predictor:
            return self._task.measure(predictor, self._task.data.validation)

    def _sample(self) -> Results:
        with self._task.predicting() as predictor:
            return self._task.sample_output(predictor, self._task.data.validation)

    def save(self, checkpoint: Path) -> None:
        if self._file.exists():
            with writing(checkpoint / _WEIGHTS):
                shutil.copyfile(self._file, checkpoint / _WEIGHTS)

    def load(self, checkpoint: Path, state: dict[str, Any]) -> None:
        self.state = state
        if (checkpoint / _WEIGHTS).exists() and not processes.rank():
            shutil.copyfile(checkpoint / _WEIGHTS, self._file)
