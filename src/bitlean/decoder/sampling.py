"""What a caller asks of a reply, and choosing its next token."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from bitlean.errors import UserError
from bitlean.formats.floats import Floats

MOST_LOGPROBS = 20
# Those that a model may set for itself.
MODEL_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def check_number(name: str, value: Any, kind: type, least: float, most: float = math.inf) -> None:
    is_number = type(value) is not bool and isinstance(value, Integral if kind is int else Real)
    if not (is_number and least <= value <= most and value != math.inf):
        words = "a whole number" if kind is int else "a number"
        end = "up" if most == math.inf else f"to {most:g}"
        raise UserError(f"{name} must be {words} from {least:g} {end}, not {value!r}")


@dataclass(frozen=True)
class Sampling:
    """Where it has None, the model's own setting holds."""

    max_new_tokens: int
    min_new_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 is all
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop: tuple[str, ...] = ()
    seed: int | None = None
    reuse_prefix: bool = True
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # with each token's, those of so many of the likeliest
    scored_from: int | None = None  # the prompt's tokens from here on get theirs too
    speculate: bool = True
    reasoning_tokens: int | None = None  # after so many, reasoning is brought to its end

    def __post_init__(self) -> None:
        check_number("max_new_tokens", self.max_new_tokens, int, 0)
        check_number("min_new_tokens", self.min_new_tokens, int, 0, self.max_new_tokens)
        for name, *limits in (
            ("temperature", float, 0),
            ("top_p", float, 0, 1),
            ("top_k", int, 0),
            ("min_p", float, 0, 1),
            ("repetition_penalty", float, 0.01, 100),
            ("seed", int, -(2**63), 2**64),
            ("logprobs", int, 0, MOST_LOGPROBS),
        ):
            if (value := getattr(self, name)) is not None:
                check_number(name, value, *limits)  # type: ignore[arg-type]
        if not all(isinstance(text, str) and text for text in self.stop):
            raise UserError(f"stop must be a text or a list of texts, none empty, not {self.stop}")

    @property
    def is_greedy(self) -> bool:
        return (self.temperature or 0) <= 1e-5

    def filled(self, defaults: Mapping[str, Any]) -> "Sampling":
        """Without a temperature it is greedy, unless the caller has said how to sample."""
        missing = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        samples = any(v is not None for v in (self.top_p, self.top_k, self.min_p, self.seed))
        if self.temperature is None and samples and not missing.get("temperature"):
            missing["temperature"] = 1.0
        return replace(self, **missing)


class Sampler:
    """One sequence's. With a seed, its draws do not depend on the others."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling

    @cached_property
    def _generator(self) -> "np.random.Generator":
        """Greedy replies spare its import."""
        seed = self._sampling.seed
        return np.random.default_rng(None if seed is None else seed % 2**64)

    def choose(self, logits: Floats) -> int:
        if not math.isfinite(logits[token := int(logits.argmax())]):
            raise ArithmeticError("the model's logits are not finite: fetch or train it again")
        if self._sampling.is_greedy:
            return token
        return self._draw(
            np.exp((logits - logits[token]) * (1 / (self._sampling.temperature or 1)))
        )

    def _draw(self, weights: Floats) -> int:
        """`weights` are in proportion to the probabilities, and the greatest is 1."""
        top_k, top_p, tokens = self._sampling.top_k or 0, self._sampling.top_p, None
        if 0 < top_k < len(weights):
            weights = weights[tokens := np.argpartition(weights, -top_k)[-top_k:]]
        if top_p is not None and top_p < 1:
            # Those below this have less than 1 - top_p between them, and need no sorting.
            total = float(weights.sum())
            kept = np.flatnonzero(weights >= min((1 - top_p) * total / len(weights), 1))
            kept = kept[np.argsort(-weights[kept])]
            kept = kept[: np.searchsorted(weights[kept].cumsum(), top_p * total) + 1]
            weights, tokens = weights[kept], kept if tokens is None else tokens[kept]
        if min_p := self._sampling.min_p:
            kept = np.flatnonzero(weights >= min_p)
            weights, tokens = weights[kept], kept if tokens is None else tokens[kept]
        sums = weights.cumsum(dtype=np.float64)
        index = int(np.searchsorted(sums, self._generator.random() * sums[-1], "right"))
        return index if tokens is None else int(tokens[index])
