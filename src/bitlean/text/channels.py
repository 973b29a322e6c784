"""gpt-oss's replies, which are several messages, each on a channel. Only one is for the user."""

from typing import Any


class FinalChannel:
    """Tells the tokens of the answer from those of the reasoning and of the messages' headers."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        marks = ("<|channel|>", "<|message|>", "<|end|>")
        self._channel, self._message, self._end = map(tokenizer.token_to_id, marks)
        self._header: list[int] = []
        self._is_answering = False

    @staticmethod
    def is_used_by(tokenizer: Any) -> bool:
        return None not in map(tokenizer.token_to_id, ("<|channel|>", "<|message|>"))

    def shows(self, token: int) -> bool:
        """Take the reply's next token."""
        if token in (self._channel, self._end):
            self._header, self._is_answering = [], False
        elif token == self._message:
            self._is_answering = self._tokenizer.decode(self._header).split()[:1] == ["final"]
            return False
        elif not self._is_answering:
            self._header.append(token)
        return self._is_answering
