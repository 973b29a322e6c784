"""One class for each text, or for each pair."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitlean.data.classes import read_classes
from bitlean.data.dataset import Example, Split, key_of, split_examples
from bitlean.data.messages import quoted
from bitlean.training import metrics
from bitlean.training.metrics import Results
from bitlean.training.tasks.labelled import Labelled, scores_for


class Classification(Labelled):
    read = staticmethod(read_classes)
    problem_type, has_classes = "single_label_classification", True
    decisive = ("accuracy", "macro_f1")

    @classmethod
    def split(cls, items: list[Example], share: float, seed: int, legacy: bool) -> Split:
        keys = None if legacy else list(map(key_of, items))
        return split_examples(items, share, seed, keys, [example.label for example in items])

    def prepare(self, items: list[Example]) -> None:
        self.tokenize([example.texts for example in items])
        ids = self.model.config.label2id
        self.targets = torch.tensor([ids[example.label] for example in items])
        self._weights = self.balancing(self.targets.bincount(minlength=len(ids)))

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        # The usual mean divides by the batch's weights, which undoes them in a batch of one class.
        loss = torch.nn.functional.cross_entropy(logits, targets, self._weights, reduction="sum")
        return loss / len(targets)

    @classmethod
    def measure(cls, predictor: Any, items: list[Example]) -> Results:
        return _scores(items, scores_for(predictor, items).argmax(1), predictor.labels)

    @classmethod
    def guess(cls, predictor: Any, items: list[Example]) -> tuple[str, Results]:
        ((label, _),) = Counter(example.label for example in items).most_common(1)
        found = np.full(len(items), predictor.labels.index(label))
        return f"always {quoted(label)}", _scores(items, found, predictor.labels)


def _scores(examples: list[Example], found: Any, labels: list[str]) -> Results:
    from sklearn.metrics import accuracy_score

    ids = {label: index for index, label in enumerate(labels)}
    truth = np.array([ids[example.label] for example in examples])
    met = np.union1d(truth, found).tolist()
    # Over the classes that are there, which are the same for a model and its baseline.
    _, recall, f1 = metrics.averaged(truth, found, np.unique(truth), "macro")
    return {
        "accuracy": float(accuracy_score(truth, found)),
        "macro_f1": f1,
        "balanced_accuracy": recall,
        "evaluated_rows": len(examples),
        **metrics.by_class(truth, found, met, labels),
        **metrics.confusion(truth, found, met, labels),
    }
