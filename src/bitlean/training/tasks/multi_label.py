"""Any number of labels for each text. One counts as given if its score is over a half."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitlean.data.dataset import Example, Split, key_of, split_examples
from bitlean.data.label_sets import read_label_sets
from bitlean.training import metrics
from bitlean.training.metrics import Results
from bitlean.training.tasks.labelled import Labelled, scores_for


class MultiLabel(Labelled):
    read = staticmethod(read_label_sets)
    problem_type, has_classes = "multi_label_classification", True
    decisive = ("macro_f1", "micro_f1")

    @classmethod
    def split(cls, items: list[Example], share: float, seed: int, legacy: bool) -> Split:
        """Rows are shared out by their rarest label, if that is common enough to be shared."""
        names = [label for example in items for label in example.label]
        counts = dict(zip(*np.unique(names, return_counts=True), strict=True))
        rarest = [min(example.label, key=counts.__getitem__, default="") for example in items]
        sizes = dict(zip(*np.unique(rarest, return_counts=True), strict=True))
        classes = [label if sizes[label] * share >= 1 else "" for label in rarest]
        return split_examples(items, share, seed, list(map(key_of, items)), classes)

    def prepare(self, items: list[Example]) -> None:
        self.tokenize([example.texts for example in items])
        self._items, self._ids, self._weights = items, self.model.config.label2id, None
        if self.options.class_weights:
            given = torch.tensor([self._ids[x] for example in items for x in example.label])
            counts = given.long().bincount(minlength=len(self._ids)).clamp(min=1)
            self._weights = self.weighted((len(items) - counts).clamp(min=1) / counts)

    def targets_of(self, batch: list[int]) -> Tensor:
        return torch.from_numpy(_marks([self._items[index] for index in batch], self._ids)).float()

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.binary_cross_entropy_with_logits(
            logits, targets, pos_weight=self._weights
        )

    @classmethod
    def measure(cls, predictor: Any, items: list[Example]) -> Results:
        return _scores(items, scores_for(predictor, items) > 0.5, predictor.labels)

    @classmethod
    def guess(cls, predictor: Any, items: list[Example]) -> tuple[str, Results]:
        """No guess that ignores the text has a higher macro F1."""
        labels = predictor.labels
        truth = _marks(items, {label: index for index, label in enumerate(labels)})
        found = np.broadcast_to(truth.any(0), truth.shape)
        return "always every label", _scores(items, found, labels)


def _marks(examples: list[Example], ids: dict[str, int]) -> Any:
    marks = np.zeros((len(examples), len(ids)), bool)
    for row, example in zip(marks, examples, strict=True):
        row[[ids[label] for label in example.label]] = True
    return marks


def _scores(examples: list[Example], found: Any, labels: list[str]) -> Results:
    from sklearn.metrics import accuracy_score

    truth = _marks(examples, {label: index for index, label in enumerate(labels)})
    met = np.flatnonzero((truth | found).any(0)).tolist() or [0]
    there = np.flatnonzero(truth.any(0)).tolist() or [0]  # the same for a model and its baseline
    return {
        "macro_f1": metrics.averaged(truth, found, there, "macro")[2],
        "micro_f1": metrics.averaged(truth, found, met, "micro")[2],
        "exact_match": float(accuracy_score(truth, found)),
        "evaluated_rows": len(examples),
        **metrics.by_class(truth, found, met, labels),
        **metrics.label_confusion(truth, found, met, labels),
    }
