"""From a reply's tokens to its text, as they come."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from bitlean.text.tokenization import Tokenization

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
# What clean_up_tokenization_spaces takes the spaces out of, in transformers' order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Detokenizer:
    """The text that each token adds. It holds back half a character."""

    def __init__(self, tokenizer: Any, before: Sequence[int]) -> None:
        """A token's text depends on those `before` it: SentencePiece drops a first space."""
        self._tokenizer, self._given = tokenizer, list(before[-8:])
        while self._given and _UNFINISHED in tokenizer.decode(self._given):
            del self._given[0]
        self._stream = DecodeStream(self._given, skip_special_tokens=True)
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # the library raises nothing more precise
            # A stray byte has spoiled the run of bytes before it, whose text is out already.
            pending, self._given, self._pending = self._pending, [], []
            self._stream = DecodeStream(skip_special_tokens=True)
            return "".join(map(self.add, pending))
        if text:
            self._given, self._pending = self._pending, []
        return text or ""

    def flush(self) -> str:
        """What it holds back, where no token can complete a character any more."""
        before, whole = map(self._tokenizer.decode, (self._given, self._given + self._pending))
        if text := str(whole[len(before) :]) if whole.startswith(before) else "":
            self._given, self._pending, self._stream = (
                [],
                [],
                DecodeStream(skip_special_tokens=True),
            )
        return text

    def finish(self) -> str:
        """Of a character that the reply ends within, nothing is given."""
        return self.flush().rstrip(_UNFINISHED)


class StoppedText:
    """A reply's text, which ends before the first stop text. What may begin one is held back.

    Special tokens are not shown, but a stop text may have them.
    """

    def __init__(self, tokenization: Tokenization, stop: tuple[str, ...]) -> None:
        self._tokenizer, self._stop = tokenization.tokenizer, stop
        self._cleans_spaces, self._uncleaned = tokenization.cleans_spaces, ""
        self._held: list[tuple[str, bool]] = []  # each character, and whether it is shown
        self.stop_text: str | None = None  # that it has met

    def add(self, text: str, token: int | None = None) -> str:
        """`token` is the one that gave the text, if it may be a special one."""
        text = self._cleaned(text)
        if not self._stop:
            return text
        self._held += [(character, True) for character in text]
        if not text and token is not None and not self._tokenizer.decode([token]):
            hidden = self._tokenizer.decode([token], skip_special_tokens=False)
            self._held += [(character, False) for character in hidden]
        return self._release()

    def finish(self, text: str = "") -> str:
        if self.stop_text:
            return ""
        self._held += [(character, True) for character in self._cleaned(text, is_last=True)]
        return self._release() + self._take(len(self._held))

    def _cleaned(self, text: str, is_last: bool = False) -> str:
        if not self._cleans_spaces:
            return text
        self._uncleaned += text
        if " " in self._uncleaned[-4:] and not is_last:  # what follows may take that space away
            return ""
        text, self._uncleaned = self._uncleaned, ""
        for spaced in _SPACED:
            text = text.replace(spaced, spaced.strip())
        return text

    def _release(self) -> str:
        everything = range(len(self._held))
        shown = [place for place in everything if self._held[place][1]]
        stops, beginnings = [], [len(self._held)]
        for places in (everything, shown):
            text = "".join(self._held[place][0] for place in places)
            stops += [(places[text.find(stop)], stop) for stop in self._stop if stop in text]
            beginnings += [
                place
                for index, place in enumerate(places)
                if any(stop.startswith(text[index:]) for stop in self._stop)
            ]
        text = self._take(min(stops)[0] if stops else min(beginnings))
        if stops:
            self.stop_text, self._held = min(stops)[1], []
        return text

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return "".join(character for character, is_shown in taken if is_shown)


def completes_any(tokenizer: Any, ids: list[int], texts: tuple[str, ...]) -> bool:
    """Whether one of the texts ends within the last token."""
    if not texts:
        return False
    last = ids[-4 * max(map(len, texts)) - 2 :]  # a character has up to four tokens
    before, whole = (
        tokenizer.decode(some, skip_special_tokens=False) for some in (last[:-1], last)
    )
    length = len(before.rstrip(_UNFINISHED))
    return any(text in whole[max(length - len(text) + 1, 0) :] for text in texts)
