"""What a sequence yields at each step, and the whole of it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bitlean.chat.parser import Parts
from bitlean.chat.tools import ToolCall
from bitlean.decoder.logprobs import Logprob


@dataclass
class Event(Parts):
    """Of the tokens that one step has added."""

    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None  # "stop", "length" or "tool_calls"
    error: Exception | None = None  # which has ended this sequence, and no other


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of the prompt, which were not computed again
    reasoning_tokens: int  # of the completion

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Reply(NamedTuple):
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: str
    logprobs: list[Logprob] | None
    usage: Usage

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to add to the chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_openai() for call in self.tool_calls]
        return message


def joined(events: list[Event]) -> Event:
    return Event(
        "".join(event.reasoning for event in events),
        "".join(event.text for event in events),
        [call for event in events for call in event.calls],
        [entry for event in events for entry in event.logprobs],
        [entry for event in events for entry in event.prompt_logprobs],
        events[-1].finish_reason if events else None,
    )
