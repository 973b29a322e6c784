"""The log-probabilities of tokens, as the model gives them before any processor."""

import json
import re
from typing import Any, NamedTuple

import numpy as np

from bitlean.formats.floats import Floats
from bitlean.text.classes import SPACE

# Byte-level tokens show each byte as a character. Those that print stand for themselves.
_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTED]
_BYTES = {chr(b): b for b in _PRINTED} | {chr(256 + i): b for i, b in enumerate(_OTHERS)}


class Logprob(NamedTuple):
    id: int
    bytes: bytes  # which may be a part of a character
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens in its place, the best first

    @property
    def token(self) -> str:
        return self.bytes.decode(errors="backslashreplace")


class Logprobs:
    """For one tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.get_added_tokens_decoder()
        steps = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        self._is_byte_level = "ByteLevel" in str(steps)

    def bytes_of(self, id: int) -> bytes:
        text: str = self._tokenizer.id_to_token(id) or ""
        if id in self._added:
            return text.encode()
        if self._is_byte_level and all(letter in _BYTES for letter in text):
            return bytes(_BYTES[letter] for letter in text)
        if re.fullmatch("<0x[0-9A-F]{2}>", text):
            return bytes.fromhex(text[3:5])
        return text.replace(SPACE, " ").encode()

    def of(self, token: int, logits: Floats, count: int) -> Logprob:
        """With the `count` likeliest."""
        best = logits.max()
        total = float(best) + float(np.log(np.exp(logits - best).sum(dtype=np.float64)))
        if not np.isfinite(total):
            raise ArithmeticError("the model's logits are not finite: fetch or train it again")

        def entry(id: int) -> Logprob:
            return Logprob(id, self.bytes_of(id), float(logits[id]) - total)

        if (count := min(count, len(logits))) < 2:
            return entry(token)._replace(top=(entry(int(logits.argmax())),)[:count])
        top = np.argpartition(logits, -count)[-count:]
        return entry(token)._replace(top=tuple(map(entry, top[np.argsort(-logits[top])].tolist())))
