"""How well a document answers a query, from reading the two together."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitlean.data.dataset import MAX_HELD_OUT, Example, Split, split_examples
from bitlean.data.pairs import read_pairs
from bitlean.encoder.ranking import relevant_label
from bitlean.training import metrics, processes
from bitlean.training.defaults import Pace
from bitlean.training.metrics import Results
from bitlean.training.pretrained import Pretrained
from bitlean.training.progress import bar, log
from bitlean.training.tasks.labelled import Labelled, would_be_lost
from bitlean.training.tasks.retrieval import Chance, query_key, relevance_of

Relevance = dict[str, dict[str, float]]

_TRAINED_NEGATIVES, _MEASURED_NEGATIVES = 2, 19  # for a query that comes without
_MINED_AMONG = 2048  # queries at once, so that the time is linear


class Reranking(Labelled):
    read, key = staticmethod(read_pairs), staticmethod(query_key)
    decisive, has_classes = ("ndcg_at_10", "spearman"), True
    unit, compares_with_base = "pairs", True
    pace = Pace(epochs=2, rate=8e-4, batch_size=16)
    problem_type = None

    @classmethod
    def split(cls, items: list[Example], share: float, seed: int, legacy: bool) -> Split:
        return split_examples(items, share, seed, list(map(query_key, items)), limit=_most(items))

    @classmethod
    def sample(cls, items: list[Example]) -> list[Example]:
        return items[: _most(items)]

    def prepare(self, items: list[Example]) -> None:
        relevance = _with_negatives(items, _TRAINED_NEGATIVES)
        self.tokenize([(query, text) for query, some in relevance.items() for text in some])
        if (added := len(self.rows) - sum(map(len, relevance_of(items).values()))) > 0:
            log.info(f"{added:,} negatives are drawn from other queries' documents")
        scores = torch.tensor([score for some in relevance.values() for score in some.values()])
        if scores.min() < 0 or scores.max() > 1:
            log.info(f"Scores from {scores.min():g} to {scores.max():g} are learned as from 0 to 1")
            scores = (scores - scores.min()) / (scores.max() - scores.min())
        self.targets = scores
        odds = (1 - scores).sum().clamp(min=1) / scores.sum().clamp(min=1)
        self._weight = self.weighted(odds) if self.options.class_weights else None

    def labels(self) -> list[str]:
        return ["relevance"]

    def mixing(self, earlier: list[str]) -> Tensor | None:
        """The sigmoid of two labels' difference is their softmax."""
        if len(earlier) != 2:
            return None
        try:
            relevant = relevant_label(earlier, None)
        except ValueError:  # such a model is no reranker
            return None
        return torch.tensor([[1.0 if index == relevant else -1.0 for index in range(2)]])

    def configure(self, config: Any) -> None:
        self._was_a_language_model = (config.architectures or [""])[0].endswith("ForCausalLM")
        super().configure(config)

    def load(self, name: str, quant: str | None) -> Pretrained:
        pretrained = super().load(name, quant)
        if self.scores_by_modules:
            raise would_be_lost(name, "sentence-transformers' modules")
        if self._was_a_language_model and "rerank" in Path(name).name.lower():
            raise would_be_lost(name, "its tokens for yes and no")
        if self.earlier_activation and len(self.earlier_labels) == 1:
            settings = {"activation_fn": self.earlier_activation}
            pretrained.model.config.sentence_transformers = settings
        return pretrained

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.binary_cross_entropy_with_logits(
            logits[:, 0], targets, pos_weight=self._weight
        )

    @classmethod
    def measure(cls, predictor: Any, items: list[Example]) -> Results:
        relevance = _with_negatives(items, _MEASURED_NEGATIVES)
        lowest = min(0, *(min(some.values()) for some in relevance.values()))

        def rank(queries: list[str]) -> list[list[tuple[float, float]]]:
            found = []
            for query in bar("Evaluating", queries, delay=3, unit="query"):
                # Equal scores keep their order, which must not favour the relevant.
                texts = sorted(relevance[query], key=relevance[query].__getitem__)
                gains = [relevance[query][text] - lowest for text in texts]
                found.append(
                    [(gains[r["index"]], r["score"]) for r in predictor.rerank(query, texts)]
                )
            return found

        ranked = processes.shared_out(rank, list(relevance))
        orders = [gains for some in ranked if len({*(gains := [gain for gain, _ in some])}) > 1]
        results: Results = {}
        if 2 * len(orders) >= len(ranked):
            cut = [(g[: metrics.CUT], [*filter(None, g[metrics.CUT :])]) for g in orders]
            results = metrics.of_rankings(cut, max(map(len, orders)))
        if items[0].label is not None or not results:
            results |= metrics.correlations(*np.array([p for some in ranked for p in some]).T)
        return results | {"evaluated_rows": len(items)}

    @classmethod
    def guess(cls, predictor: Any, items: list[Example]) -> tuple[str, Results]:
        return "chance", cls.measure(Chance(), items)


def _most(examples: list[Example]) -> int:
    """The rows to measure on, at most. Each of their documents takes a pass of its own."""
    first = examples[0]
    is_bare = first.label is None and not first.texts[2:]
    return max(MAX_HELD_OUT // (1 + _MEASURED_NEGATIVES if is_bare else len(first.texts) - 1), 100)


def _with_negatives(examples: list[Example], count: int) -> Relevance:
    """Half are the documents that share most words with the query, as a first stage would find
    them. The others are drawn by chance, or a model would learn that shared words are bad."""
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer

    relevance, generator = relevance_of(examples), random.Random(0)
    if examples[0].label is not None or not any(all(r.values()) for r in relevance.values()):
        return relevance
    counting = HashingVectorizer(token_pattern=r"\w+", alternate_sign=False, norm=None)
    every = np.array(list(relevance), object)
    for queries in np.array_split(every, -(-len(every) // _MINED_AMONG)):
        texts = list(dict.fromkeys(text for query in queries for text in relevance[query]))
        weighing = TfidfTransformer(sublinear_tf=True)
        documents = weighing.fit_transform(counting.transform(texts))
        likeness = (weighing.transform(counting.transform(queries)) @ documents.T).tocsr()
        for query, row in zip(queries, likeness, strict=True):
            if not all((known := relevance[query]).values()):
                continue
            spare = min(count + len(known) + 1, len(texts))
            alike = row.indices[np.argsort(-row.data, kind="stable")[:spare]]
            drawn = generator.sample(range(len(texts)), spare)
            wanted = len(known) + count
            for places, size in ((alike, wanted - count // 2), (drawn, wanted)):
                for text in (texts[place] for place in places):
                    if len(known) < size and text != query:
                        known.setdefault(text, 0.0)
    return relevance
