"""Choosing the next token."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from bitlean.errors import UserError
from bitlean.formats.floats import Floats


def check_number(name: str, value: Any, kind: type, least: float, most: float = math.inf) -> None:
    is_number = type(value) is not bool and isinstance(value, Integral if kind is int else Real)
    if not (is_number and least <= value <= most and value != math.inf):
        words = "a whole number" if kind is int else "a number"
        end = "up" if most == math.inf else f"to {most:g}"
        raise UserError(f"{name} must be {words} from {least:g} {end}, not {value!r}")


@dataclass(frozen=True)
class Sampling:
    """What a caller asks of a reply."""

    max_new_tokens: int
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 is all
    stop: tuple[str, ...] = ()
    seed: int | None = None
    reuse_prefix: bool = True
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_number("max_new_tokens", self.max_new_tokens, int, 0)
        check_number("min_new_tokens", self.min_new_tokens, int, 0, self.max_new_tokens)
        check_number("temperature", self.temperature, float, 0)
        check_number("top_p", self.top_p, float, 0, 1)
        check_number("top_k", self.top_k, int, 0)
        check_number("seed", self.seed or 0, int, -(2**63), 2**64)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise UserError(f"stop must be a text or a list of texts, none empty, not {self.stop}")


class Sampler:
    """One sequence's. With a seed, its draws do not depend on the others."""

    def __init__(self, sampling: Sampling, end_ids: list[int]) -> None:
        self._sampling, self._end_ids = sampling, end_ids
        self._counts, self._count = Counter[int](), 0

    @cached_property
    def _generator(self) -> "np.random.Generator":
        """Greedy replies spare its import."""
        seed = self._sampling.seed
        return np.random.default_rng(None if seed is None else seed % 2**64)

    def choose(self, logits: Floats) -> int:
        """Uses up `logits`."""
        given = self._sampling
        if given.logit_bias:
            logits[list(given.logit_bias)] += list(given.logit_bias.values())
        if (given.frequency_penalty or given.presence_penalty) and self._counts:
            counts = np.array(list(self._counts.values()))
            logits[list(self._counts)] -= given.frequency_penalty * counts + given.presence_penalty
        if self._count < given.min_new_tokens:
            logits[self._end_ids] = -np.inf
        if not math.isfinite(logits[token := int(logits.argmax())]):
            raise ArithmeticError("the model's logits are not finite: fetch or train it again")
        if given.temperature > 1e-5:
            token = self._draw(np.exp((logits - logits[token]) * (1 / given.temperature)))
        self._counts[token] += 1
        self._count += 1
        return token

    def _draw(self, weights: Floats) -> int:
        """`weights` are in proportion to the probabilities, and the greatest is 1."""
        top_k, top_p = self._sampling.top_k, self._sampling.top_p
        tokens = None
        if 0 < top_k < len(weights):
            weights = weights[tokens := np.argpartition(weights, -top_k)[-top_k:]]
        if top_p < 1:
            # Those below this have less than 1 - top_p between them, and need no sorting.
            total = float(weights.sum())
            kept = np.flatnonzero(weights >= min((1 - top_p) * total / len(weights), 1))
            kept = kept[np.argsort(-weights[kept])]
            kept = kept[: np.searchsorted(weights[kept].cumsum(), top_p * total) + 1]
            weights, tokens = weights[kept], kept if tokens is None else tokens[kept]
        sums = weights.cumsum(dtype=np.float64)
        index = int(np.searchsorted(sums, self._generator.random() * sums[-1], "right"))
        return index if tokens is None else int(tokens[index])
