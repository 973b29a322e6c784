"""The entities in a text. A word is learned, and read, at its first token."""

from bisect import bisect_left, bisect_right
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitlean.data.dataset import Dataset, Example
from bitlean.data.entities import read_entities
from bitlean.data.tags import OUTSIDE, split_tag
from bitlean.encoder.spans import tagged_words
from bitlean.errors import UserError
from bitlean.training import metrics, processes
from bitlean.training.batches import IGNORED, padded
from bitlean.training.metrics import Results
from bitlean.training.options import Options
from bitlean.training.pretrained import checked_max_length
from bitlean.training.progress import log
from bitlean.training.tasks.labelled import set_labels
from bitlean.training.tasks.task import Task
from bitlean.training.tokens import windowed_rows

Entities = list[tuple[int, int, str]]

_NONE = "(none)"


class Tagging(Task):
    read = staticmethod(read_entities)
    head, peft_type = "ForTokenClassification", "TOKEN_CLS"
    decisive, has_classes, unit = ("f1",), True, "texts"

    def __init__(self, options: Options, data: Dataset, checkpoint: Path | None) -> None:
        super().__init__(options, data, checkpoint)
        tokenizer, ids = self.tokenizer, self.model.config.label2id
        least = tokenizer.num_special_tokens_to_add() + 2
        tokenizer.model_max_length = checked_max_length(options.max_length, self.pretrained, least)
        self.rows, misfits = [], 0
        texts = [example.texts[0] for example in data.train]
        for example, plan in zip(data.train, windowed_rows(tokenizer, texts), strict=True):
            words = tagged_words(example.texts[0], plan.encoding)
            labels = np.full(len(plan.encoding), IGNORED, np.int32)
            labels[[token for token, *_ in words]] = ids[OUTSIDE]
            starts, ends = ([word[side] for word in words] for side in (1, 2))
            for start, end, kind in example.label.entities:
                inside = words[bisect_right(ends, start) : bisect_left(starts, end)]
                misfits += not inside or (inside[0][1], inside[-1][2]) != (start, end)
                for place, (token, *_) in enumerate(inside):
                    labels[token] = ids.get(f"{'I' if place else 'B'}-{kind}", ids.get(kind))
            for window, row in zip(plan.windows, plan.rows, strict=True):
                row["labels"] = np.full_like(row["input_ids"], IGNORED)
                row["labels"][plan.first :][: len(window)] = labels[window.start : window.stop]
                self.rows += [row] * bool((row["labels"] != IGNORED).any())
        if not self.rows:
            raise UserError("this model's tokenizer keeps no word of the texts: choose another")
        if misfits:
            log.warning(
                f"{misfits:,} entities begin or end inside what this tokenizer takes for a word, "
                "and are learned as the whole of it"
            )
        learned = torch.from_numpy(np.concatenate([row["labels"] for row in self.rows]))
        self._weights = self.balancing(learned[learned >= 0].bincount(minlength=len(ids)))

    def configure(self, config: Any) -> None:
        super().configure(config)
        set_labels(config, self.data.labels)

    def forward(self, batch: list[int]) -> Tensor:
        rows = [self.rows[index] for index in batch]
        inputs = padded(rows, self.tokenizer.pad_token_id, self.options.device)
        labels = inputs.pop("labels").flatten()
        logits = self.model(**inputs).logits.flatten(0, 1).float()
        return torch.nn.functional.cross_entropy(logits, labels, self._weights)

    @classmethod
    def measure(cls, predictor: Any, items: list[Example]) -> Results:
        tagged = processes.shared_out(predictor.tag, [example.texts[0] for example in items])
        found = [[(e["start"], e["end"], e["label"]) for e in some] for some in tagged]
        return _scores(items, list(map(_on_words, items, found)), predictor.labels)

    @classmethod
    def guess(cls, predictor: Any, items: list[Example]) -> tuple[str, Results]:
        return "no entity anywhere", _scores(items, [[] for _ in items], predictor.labels)


def _on_words(example: Example, found: Entities) -> Entities:
    """Where the data has tokens, each has the tag of its start, as in CoNLL's measure."""
    if (words := example.label.words) is None:
        return found
    starts = [start for start, _ in words]
    covered = ((words[bisect_left(starts, a) : bisect_left(starts, b)], x) for a, b, x in found)
    return [(some[0][0], some[-1][1], kind) for some, kind in covered if some]


def _scores(examples: list[Example], found: list[Entities], tags: list[str]) -> Results:
    """Each span that is true or found is a row to classify. Only its exact ends count."""
    kinds = list(dict.fromkeys(split_tag(tag)[1] for tag in tags if tag != OUTSIDE))
    ids, pairs = {kind: index for index, kind in enumerate(kinds)}, []
    for example, entities in zip(examples, found, strict=True):
        sides = [{(a, b): ids[x] for a, b, x in e} for e in (example.label.entities, entities)]
        pairs += [[side.get(span, len(kinds)) for side in sides] for span in {*sides[0], *sides[1]}]
    truth, predicted = np.array(pairs or [[len(kinds)] * 2]).T
    met = np.setdiff1d(np.union1d(truth, predicted), [len(kinds)]).tolist() or [0]
    precision, recall, f1 = metrics.averaged(truth, predicted, met, "micro")
    return {
        "f1": f1,
        "precision": precision,
        "recall": recall,
        "macro_f1": metrics.averaged(truth, predicted, met, "macro")[2],
        "evaluated_rows": len(examples),
        **metrics.by_class(truth, predicted, met, kinds),
        **metrics.confusion(truth, predicted, [*met, len(kinds)], [*kinds, _NONE]),
    }
