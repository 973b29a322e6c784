"""Holding a reply to a grammar, with llguidance."""

import threading
from functools import lru_cache
from typing import Any

import numpy as np

from bitlean.chat.expected import Expected
from bitlean.errors import UserError
from bitlean.formats.floats import Floats
from bitlean.text.tokenization import Tokenization

# For each byte of a mask: what its eight logits gain.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_GAINS = np.where(_BITS, 0, -np.inf).astype(np.float32)


class Grammars:
    """One model's. It keeps the latest, since an agent sends the same tools with each turn."""

    def __init__(self, tokenization: Tokenization, vocabulary: int, end_ids: list[int]) -> None:
        import llguidance  # slow to import

        tokenizer = tokenization.tokenizer
        try:
            tokens = llguidance.LLTokenizer(
                tokenizer.to_str(), max(vocabulary, tokenizer.get_vocab_size()), end_ids or None
            )
        except ValueError as error:
            raise NotImplementedError(
                f"schemas and tools need a byte-level or SentencePiece tokenizer ({error})"
            ) from None
        self._matcher = lru_cache(16)(lambda text: llguidance.LLMatcher(tokens, text, log_level=0))
        self._lock = threading.Lock()  # a matcher is for one thread at a time

    def matcher(self, expected: Expected) -> Any:
        try:
            grammar = expected.grammar()
        except RecursionError:
            raise UserError("a tool's schema is nested too deeply: flatten it") from None
        except (TypeError, AttributeError, LookupError, ValueError):
            _blame(expected)  # a schema that is none
            raise
        with self._lock:
            matcher = self._matcher(grammar).deep_copy()
        if matcher.is_error():
            _blame(expected)
            raise _too_complex(matcher)
        return matcher


def _blame(expected: Expected) -> None:
    for schema in expected.schemas:
        schema.check()


def _too_complex(matcher: Any) -> UserError:
    cause = matcher.get_error().strip().splitlines()[0][:200]
    return UserError(f"the schema or the tools cannot be enforced ({cause}): simplify them")


class Constraint:
    """A processor, which follows one reply."""

    def __init__(self, matcher: Any, is_greedy: bool) -> None:
        self._matcher, self._is_greedy = matcher, is_greedy

    def __call__(self, logits: Floats, ids: list[int], prompt: int) -> None:
        # To try one token is far quicker than to try all.
        if self._is_greedy and self._matcher.validate_tokens([int(logits.argmax())]):
            return
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        logits += _GAINS.take(mask, axis=0).ravel()[: len(logits)]

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        """The tokens that must come next. Each is still to be accepted."""
        return list(self._matcher.compute_ff_tokens())

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _too_complex(self._matcher)
