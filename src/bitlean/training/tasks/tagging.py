"""The entities in a text. A word is learned, and read, at its first token."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitlean.data.dataset import Example
from bitlean.data.entities import read_entities
from bitlean.data.tags import OUTSIDE, split_tag
from bitlean.encoder.spans import tagged_words
from bitlean.encoder.words import WORDS_KEY, WordCut, cut_for
from bitlean.errors import UserError
from bitlean.training import metrics, processes
from bitlean.training.batches import IGNORED, padded
from bitlean.training.defaults import Pace
from bitlean.training.metrics import Results
from bitlean.training.pretrained import Pretrained
from bitlean.training.progress import log
from bitlean.training.tasks.headed import Headed
from bitlean.training.tokens import Windowed, encodings, windowed_rows

Entities = list[tuple[int, int, str]]
Words = list[tuple[int, int, int]]  # each one's first token, start and end

_NONE = "(none)"


class Tagging(Headed):
    read = staticmethod(read_entities)
    head, peft_type = "ForTokenClassification", "TOKEN_CLS"
    decisive, has_classes, unit = ("f1",), True, "texts"
    pace = Pace(epochs=6, rate=4e-3, batch_size=16)

    def prepare(self, items: list[Example]) -> None:
        tokenizer, ids = self.tokenizer, self.model.config.label2id
        least = tokenizer.num_special_tokens_to_add() + 2
        tokenizer.model_max_length, saved_limit = self.lengths(least)
        self.rows, misfits = [], 0
        for example, plan, words in _read(tokenizer, self._cut, items):
            misfits += _misfits(example, words)
            labels = np.full(len(plan.encoding), IGNORED, np.int32)
            labels[[token for token, *_ in words]] = ids[OUTSIDE]
            starts, ends = ([word[side] for word in words] for side in (1, 2))
            for start, end, kind in example.label.entities:
                inside = words[bisect_right(ends, start) : bisect_left(starts, end)]
                for place, (token, *_) in enumerate(inside):
                    labels[token] = ids.get(f"{'I' if place else 'B'}-{kind}", ids.get(kind))
            for window, row in zip(plan.windows, plan.rows, strict=True):
                row["labels"] = np.full_like(row["input_ids"], IGNORED)
                row["labels"][plan.first :][: len(window)] = labels[window.start : window.stop]
                if (row["labels"] != IGNORED).any():
                    self.rows.append(row)
        tokenizer.model_max_length = saved_limit
        if not self.rows:
            raise UserError("this model's tokenizer keeps no word of the texts: choose another")
        if misfits:
            log.warning(
                f"{misfits:,} entities begin or end inside a word, "
                "and are learned as the whole of it"
            )
        learned = torch.from_numpy(np.concatenate([row["labels"] for row in self.rows]))
        self._weights = self.balancing(learned[learned >= 0].bincount(minlength=len(ids)))

    def configure(self, config: Any) -> None:
        self._earlier_config = config.to_dict()
        super().configure(config)

    def load(self, name: str, quant: str | None) -> Pretrained:
        pretrained = super().load(name, quant)
        self._cut = self._cut_for(pretrained.tokenizer)
        if self._cut:
            setattr(pretrained.model.config, WORDS_KEY, self._cut.to_dict())
        return pretrained

    def _cut_for(self, tokenizer: Any) -> WordCut | None:
        """Tokens show how the data was cut. Spans may end at any punctuation, and say no more."""
        examples = self.data.train
        if examples[0].label.words is not None:
            sentences = [[e.texts[0][a:b] for a, b in e.label.words] for e in examples]
            return WordCut.learned(sentences, WordCut.saved(self._earlier_config))
        if self.keeps_head:  # a trained tagger reads as it did, if the spans fit that
            if cut := cut_for(self._earlier_config, partial(encodings, tokenizer)):
                cut = replace(cut, keeps_segments=False)
            if not any(_misfits(e, words) for e, _, words in _read(tokenizer, cut, examples)):
                return cut
        return WordCut()

    def outputs(self, batch: list[int]) -> tuple[Tensor, Tensor]:
        rows = [self.rows[index] for index in batch]
        inputs = padded(rows, self.tokenizer.pad_token_id, self.options.device)
        labels = inputs.pop("labels")
        is_learned = labels != IGNORED
        return self.model(**inputs).logits[is_learned].float(), labels[is_learned]

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(logits, targets, self._weights)

    @classmethod
    def measure(cls, predictor: Any, items: list[Example]) -> Results:
        tagged = processes.shared_out(predictor.tag, [example.texts[0] for example in items])
        found = [[(e["start"], e["end"], e["label"]) for e in some] for some in tagged]
        return _scores(items, list(map(_on_words, items, found)), predictor.labels)

    @classmethod
    def guess(cls, predictor: Any, items: list[Example]) -> tuple[str, Results]:
        return "no entity anywhere", _scores(items, [[] for _ in items], predictor.labels)


def _read(
    tokenizer: Any, cut: WordCut | None, examples: list[Example]
) -> Iterator[tuple[Example, Windowed, Words]]:
    """Each with its tokens, and its words at their offsets in the example's own text."""
    texts = [example.texts[0] for example in examples]
    if cut is None:
        for example, plan in zip(examples, windowed_rows(tokenizer, texts), strict=True):
            yield example, plan, tagged_words(example.texts[0], plan.encoding)
        return
    spaced = [cut.spaced(text) for text in texts]
    plans = windowed_rows(tokenizer, [one.text for one in spaced])
    for example, one, plan in zip(examples, spaced, plans, strict=True):
        words = tagged_words(one.text, plan.encoding)
        yield example, plan, [(token, *one.raw_span(start, end)) for token, start, end in words]


def _misfits(example: Example, words: Words) -> int:
    """The number of its entities that begin or end inside a word."""
    starts, ends = ({word[side] for word in words} for side in (1, 2))
    return sum(a not in starts or b not in ends for a, b, _ in example.label.entities)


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
