"""What the tasks share whose head gives numbers for a whole text, or for a pair."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from bitlean.data.dataset import Example
from bitlean.training import processes
from bitlean.training.batches import padded
from bitlean.training.predictors import reads_the_end
from bitlean.training.pretrained import checked_max_length
from bitlean.training.progress import log
from bitlean.training.tasks.task import Task
from bitlean.training.tokens import text_rows


class Labelled(Task):
    head, peft_type = "ForSequenceClassification", "SEQ_CLS"
    problem_type: ClassVar[str | None]

    def configure(self, config: Any) -> None:
        super().configure(config)
        set_labels(config, self.data.labels)
        config.problem_type = self.problem_type

    def tokenize(self, items: Sequence[tuple[str, ...]]) -> None:
        tokenizer, pairs = self.tokenizer, len(items[0]) == 2
        least = tokenizer.num_special_tokens_to_add(pair=pairs) + 1 + pairs
        limit = checked_max_length(self.options.max_length, self.pretrained, least)
        tokenizer.model_max_length = limit  # inference then cuts texts as training did
        if not reads_the_end(self.model):
            tokenizer.padding_side = "right"
        self.rows = text_rows(tokenizer, items)
        if full := sum(len(row["input_ids"]) == limit for row in self.rows):
            log.warning(f"{full:,} of {len(items):,} rows reach {limit} tokens, and are cut there")

    def logits(self, batch: list[int]) -> Tensor:
        rows, on_left = [self.rows[index] for index in batch], reads_the_end(self.model)
        inputs = padded(rows, self.tokenizer.pad_token_id, self.options.device, on_left)
        logits: Tensor = self.model(**inputs).logits
        return logits.float()


def set_labels(config: Any, labels: list[str]) -> None:
    """A head that already knows these labels keeps their ids."""
    ids = {str(label).casefold(): int(index) for index, label in (config.id2label or {}).items()}
    if ids.keys() == {label.casefold() for label in labels}:
        labels = sorted(labels, key=lambda label: ids[label.casefold()])
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}


def scores_for(predictor: Any, examples: list[Example]) -> Any:
    """A row for each example, and a column for each of the predictor's labels."""
    items = [e.texts if e.texts[1:] else e.texts[0] for e in examples]
    found = processes.shared_out(predictor.classify, items)
    return np.array([[one["scores"][label] for label in predictor.labels] for one in found])
