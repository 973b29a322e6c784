"""A vector for each text: dense, or sparse over the vocabulary."""

from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import Any, TypedDict

import numpy as np

from bitlean.encoder.scores import normalized
from bitlean.encoder.sentence_transformers import VECTOR, SentenceRecipe, Splade, run_steps
from bitlean.encoder.texts import Reader
from bitlean.engine.model import Model
from bitlean.formats.floats import Floats
from bitlean.text.tokenizer import Sequence

_LOGIT_ROWS = 256  # tokens whose logits are held at once: 31 MB for BERT's vocabulary


class SparseVector(TypedDict):
    indices: list[int]
    values: list[float]


class Embedder:
    def __init__(self, model: Model, recipe: SentenceRecipe) -> None:
        self._model, self._recipe = model, recipe
        self.width = recipe.widths[VECTOR]
        steps = recipe.steps_to(VECTOR)
        self.normalizes = bool(steps) and steps[-1].function is normalized
        # With the model's last Normalize, and without.
        self._steps = {True: steps, False: steps[:-1] if self.normalizes else steps}

    def dense(
        self,
        reader: Reader,
        texts: list[Any],
        width: int | None,
        *,
        unit_before_cut: bool,
        unit_after_cut: bool,
        batch_size: int | None = None,
    ) -> Floats:
        """`unit_before_cut` keeps the model's own last Normalize, if it has one."""
        recipe = self._recipe
        if recipe.splade:
            raise NotImplementedError("this is a SPLADE model: use embed_sparse")
        if recipe.unsupported:
            raise NotImplementedError(f"this model cannot embed here: {recipe.unsupported}")
        width = min(width or recipe.kept_width or self.width, self.width)
        unpooled = 0 if recipe.pools_prompt else reader.prompt_length()
        steps = self._steps[unit_before_cut]
        vectors, done = np.empty((len(texts), width), np.float32), 0
        for group in _groups(reader.sequences(texts), batch_size):
            for batch in self._model.batches(group):
                rows = self._model.run(batch, recipe.poolings, unpooled)
                rows = run_steps(steps, rows)[:, :width]
                vectors[done : done + len(rows)] = normalized(rows) if unit_after_cut else rows
                done += len(rows)
        return vectors

    def sparse(self, reader: Reader, texts: list[Any]) -> list[SparseVector]:
        """SPLADE: log(1 + ReLU) of the masked-LM logits, pooled over the tokens."""
        recipe, vectors = self._recipe, []
        if recipe.unsupported:
            raise NotImplementedError(f"this model cannot embed here: {recipe.unsupported}")
        splade = recipe.splade or Splade()
        for batch in self._model.batches(reader.sequences(texts)):
            for weights in self._pooled(self._model.run(batch), batch.starts.tolist(), splade):
                indices = np.flatnonzero(weights)
                if 0 < recipe.most_active < len(indices):
                    order = np.argsort(-weights[indices], kind="stable")
                    indices = np.sort(indices[order[: recipe.most_active]])
                values = weights[indices].tolist()
                vectors.append(SparseVector(indices=indices.tolist(), values=values))
        return vectors

    def _pooled(self, states: Floats, starts: list[int], splade: Splade) -> Iterator[Floats]:
        first, logits = 0, states[:0]  # the rows of logits at hand, which short texts share
        for start, end in pairwise(starts):
            pooled: Any = 0.0
            for piece in range(start, end, _LOGIT_ROWS):
                stop = min(piece + _LOGIT_ROWS, end)
                if stop > first + len(logits):
                    last = max(s for s in (stop, *starts) if s <= piece + _LOGIT_ROWS)
                    first, logits = piece, self._model.logits(states[piece:last])
                rows = logits[piece - first : stop - first]
                if splade.sums:
                    pooled = pooled + _saturated(rows, splade).sum(axis=0)
                else:  # the function never falls, so it can wait for the maximum
                    pooled = np.maximum(pooled, rows.max(axis=0))
            yield np.asarray(pooled if splade.sums else _saturated(pooled, splade), np.float32)


def _saturated(logits: Floats, splade: Splade) -> Any:
    values = np.maximum(logits, 0, dtype=np.float64)
    for _ in range(splade.logarithms):
        np.log1p(values, out=values)
    return values


def _groups(sequences: Iterable[Sequence], size: int | None) -> Iterable[Iterable[Sequence]]:
    if size is None:
        return [sequences]
    remaining = iter(sequences)
    return iter(lambda: list(islice(remaining, size)), [])
