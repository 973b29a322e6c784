"""A number for each text. It is learned standardized, and saved in the user's own units."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitlean.data.dataset import Dataset, Example
from bitlean.data.scores import read_scores
from bitlean.training import metrics
from bitlean.training.metrics import Results
from bitlean.training.options import Options
from bitlean.training.progress import log
from bitlean.training.tasks.headed import output_layer
from bitlean.training.tasks.labelled import Labelled, scores_for

_LARGEST_LOGIT = 10


class Regression(Labelled):
    read = staticmethod(read_scores)
    problem_type, decisive = "regression", ("rmse",)
    penalty = 3e-3
    wants_dropout = False  # what is learned with it comes out scaled without it
    needs_float32 = True  # 16 bits would leave its numbers two or three digits

    def __init__(self, options: Options, data: Dataset, checkpoint: Path | None) -> None:
        super().__init__(options, data, checkpoint)
        values = torch.tensor([example.label for example in data.train], dtype=torch.float64)
        has_bias = output_layer(self.model).bias is not None
        self._mean = float(values.mean()) if has_bias else 0.0
        self._scale = float((values - self._mean).square().mean().sqrt()) or 1.0
        if self._scale > 5 * values.std(correction=0):
            log.warning(
                "This model's head has no bias, so it learns values that are close together and "
                f"far from 0 badly: subtract {float(values.mean()):.6g} from them"
            )
        # Older regressors do not say that they are, and look like rerankers.
        has_these_units = self._was_a_regressor or values.abs().max() <= _LARGEST_LOGIT
        if self.keeps_head and has_these_units and not checkpoint:
            self._rescale(1 / self._scale, -self._mean / self._scale)

    def configure(self, config: Any) -> None:
        self._was_a_regressor = config.problem_type == "regression"
        super().configure(config)

    def mixing(self, earlier: list[str]) -> None:
        """Its one label is only the name of a column."""

    def prepare(self, items: list[Example]) -> None:
        self.tokenize([example.texts for example in items])
        values = torch.tensor([example.label for example in items], dtype=torch.float64)
        self.targets = ((values - self._mean) / self._scale).float()

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.mse_loss(logits[:, 0], targets)

    @contextmanager
    def predicting(self) -> Iterator[Any]:
        """In the user's units. Scaling back would not give the same bits."""
        learned = copy.deepcopy((layer := output_layer(self.model)).state_dict())
        self._rescale(self._scale, self._mean)
        try:
            with super().predicting() as predictor:
                yield predictor
        finally:
            layer.load_state_dict(learned)

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        self._rescale(self._scale, self._mean)
        super().save(folder, dtype)

    @torch.no_grad()
    def _rescale(self, factor: float, shift: float) -> None:
        (layer := output_layer(self.model)).weight.mul_(factor)
        if layer.bias is not None:
            layer.bias.copy_(layer.bias.double() * factor + shift)

    @classmethod
    def measure(cls, predictor: Any, items: list[Example]) -> Results:
        return _scores(items, scores_for(predictor, items)[:, 0])

    @classmethod
    def guess(cls, predictor: Any, items: list[Example]) -> tuple[str, Results]:
        mean = float(np.mean([example.label for example in items]))
        return f"always the mean, {mean:.6g}", _scores(items, np.full(len(items), mean))


def _scores(examples: list[Example], found: Any) -> Results:
    from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

    truth = np.array([example.label for example in examples])
    return {
        "rmse": float(root_mean_squared_error(truth, found)),
        "mae": float(mean_absolute_error(truth, found)),
        "r2": float(r2_score(truth, found)) if np.ptp(truth) else None,
        **metrics.correlations(truth, found),
        "evaluated_rows": len(examples),
    }
