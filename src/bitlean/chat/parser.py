"""From a reply's tokens to its reasoning, its text and its calls, as they come."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from bitlean.chat.expected import Expected
from bitlean.chat.notations import Cursor
from bitlean.chat.tools import ToolCall
from bitlean.text.escaping import with_texts_changed
from bitlean.text.stream import Detokenizer, StoppedText
from bitlean.text.tokenization import Tokenization


@dataclass
class Parts:
    """What some tokens let out, in this order. A call comes once it is whole."""

    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class TextParser:
    """For a reply that is all text, and that continues the tokens `before` it."""

    def __init__(
        self, tokenization: Tokenization, before: Sequence[int], stop: tuple[str, ...]
    ) -> None:
        self._detokenizer = Detokenizer(tokenization.tokenizer, before)
        self._answer = StoppedText(tokenization, stop)

    @property
    def stop_text(self) -> str | None:
        return self._answer.stop_text

    def is_reasoning(self) -> bool:
        return False

    def add(self, token: int, parts: Parts) -> None:
        parts.text += self._answer.add(self._detokenizer.add(token), token)

    def finish(self, parts: Parts) -> None:
        parts.text += self._answer.finish(self._detokenizer.finish())


class ChatParser(TextParser):
    """Each state reads what it can of the held text, and returns whether another takes over."""

    def __init__(
        self, tokenization: Tokenization, stop: tuple[str, ...], expected: Expected
    ) -> None:
        super().__init__(tokenization, (), stop)
        self._expected, self._syntax, self._markers = expected, expected.syntax, expected.markers
        mark, reasoning = self._markers.marked, self._syntax.reasoning
        self._openers = {mark(one.opener).lstrip(): one for one in self._syntax.calls}
        self._opener, self._closer = map(mark, reasoning[:2]) if reasoning else ("", "")
        self._header_end = mark(self._syntax.header_end)
        self._text_ends = [key for key, one in self._openers.items() if not one.is_first]
        self._text_ends += [self._closer] if self._header_end else []
        self._held, self._is_last, self._call_count = "", False, 0
        self._drops_space = expected.is_reasoning  # which stands around reasoning
        self._state: Callable[[Parts], bool] = (
            self._in_reasoning if expected.is_reasoning else self._at_start
        )

    def is_reasoning(self) -> bool:
        return self._state == self._in_reasoning

    def add(self, token: int, parts: Parts) -> None:
        if mark := self._markers.marks.get(token):
            text = self._detokenizer.flush() + self._detokenizer.add(token)
            text = text.removesuffix(self._markers.shown[ord(mark)]) + mark
        elif not (text := self._detokenizer.add(token)) and self._state in (
            self._in_text,
            self._at_start,
        ):
            parts.text += self._answer.add("", token)
        self._parse(text, parts)

    def finish(self, parts: Parts) -> None:
        self._is_last = True
        self._parse(self._detokenizer.finish(), parts)
        parts.text += self._answer.finish()

    def _parse(self, text: str, parts: Parts) -> None:
        self._held, self._latest = self._held + text, text
        while self._held and not self.stop_text and self._state(parts):
            pass

    def _at_start(self, parts: Parts) -> bool:
        if self._header_end:
            return self._in_header()
        start = self._held.lstrip()
        if self._opener and start.startswith(self._opener):
            self._held, self._drops_space = start.removeprefix(self._opener), True
            self._state = self._in_reasoning
            return True
        if opener := next(filter(start.startswith, self._openers), None):
            return self._begin_calls(opener)
        may_open = any(one.startswith(start) for one in (*self._openers, self._opener) if one)
        if may_open and not self._is_last:
            return False
        self._state = self._in_text
        return True

    def _in_header(self) -> bool:
        if openers := [one for one in self._openers if one in self._held]:
            return self._begin_calls(min(openers, key=self._held.index))
        header, is_whole, rest = self._held.partition(self._header_end)
        if is_whole:
            self._held, self._drops_space = rest, False
            self._state = self._in_text if "final" in header else self._in_reasoning
        return bool(is_whole)

    def _in_reasoning(self, parts: Parts) -> bool:
        text, closer = self._take([self._closer])
        parts.reasoning += text.rstrip() if self._is_last else text
        if closer:
            self._held, self._drops_space = self._held.removeprefix(closer), True
            self._state = self._at_start
        return bool(closer)

    def _in_text(self, parts: Parts) -> bool:
        text, end = self._take(self._text_ends)
        parts.text += self._answer.add(text) if text else ""
        if end in self._openers:
            return self._begin_calls(end)
        if end:
            self._state = self._at_start
        return bool(end)

    def _take(self, ends: list[str]) -> tuple[str, str]:
        """The text before the first end, and that end. What may lead up to one stays held."""
        held = self._held.lstrip() if self._drops_space else self._held
        self._drops_space &= not held
        place, end = min(((held.find(end), end) for end in ends if end in held), default=(-1, ""))
        if end or (ends and not self._is_last):
            place = place if end else len(held) - max(_overlap(held, one) for one in ends)
            text = held[:place].rstrip()
        else:
            text = held
        self._held = held[place if end else len(text) :]
        return self._markers.unmarked(text), end

    def _begin_calls(self, opener: str) -> bool:
        self._held, self._calling = self._held[self._held.index(opener) :], self._openers[opener]
        self._state = self._in_calls
        return True

    def _in_calls(self, parts: Parts) -> bool:
        if self._markers.marked(self._calling.after_arguments or "}")[-1] not in self._latest:
            return False
        cursor, schemas = Cursor(self._held, self._markers), self._expected.tools.schemas
        try:
            name, arguments = self._calling.read(cursor, schemas, self._call_count > 0)
        except ValueError:
            return False
        parts.calls.append(
            ToolCall.new(name, with_texts_changed(arguments, self._markers.unmarked))
        )
        self._held, self._call_count = self._held[cursor.at :], self._call_count + 1
        return True


def _overlap(text: str, marker: str) -> int:
    """How many of the text's last characters begin the marker."""
    return next((n for n in range(len(marker) - 1, 0, -1) if text.endswith(marker[:n])), 0)
