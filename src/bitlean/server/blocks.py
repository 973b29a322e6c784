"""A reply as a run of blocks, each of one kind, as Responses and Anthropic's Messages have it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

from bitlean.chat.tools import ToolCall
from bitlean.decoder.logprobs import Logprob
from bitlean.server.generating import Replies


@dataclass
class Block:
    index: int
    kind: str  # "reasoning", "text" or "call"
    call: ToolCall | None = None
    text: str = ""  # so far. Of a call, its arguments in JSON.
    logprobs: list[Logprob] = field(default_factory=list)


@dataclass
class Change:
    what: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)


async def changes(replies: Replies) -> AsyncGenerator[Change, None]:
    """Of a request's only reply."""
    block: Block | None = None
    unshown: list[Logprob] = []  # of tokens whose text is still held back
    async with aclosing(replies.events()) as events:
        async for _, event in events:
            unshown += event.logprobs
            pieces: list[tuple[str, str, ToolCall | None]] = [
                ("reasoning", event.reasoning, None),
                ("text", event.text, None),
                *(
                    ("call", call.as_openai()["function"]["arguments"], call)
                    for call in event.calls
                ),
            ]
            for kind, text, call in (piece for piece in pieces if piece[1]):
                if not block or block.kind != kind or call:
                    if block:
                        yield Change("stop", block)
                    block = Block(block.index + 1 if block else 0, kind, call)
                    yield Change("start", block)
                block.text += text
                block.logprobs += unshown
                yield Change("delta", block, text, unshown)
                unshown = []
    if block:
        yield Change("stop", block)


async def blocks(replies: Replies) -> list[Block]:
    async with aclosing(changes(replies)) as found:
        return [change.block async for change in found if change.what == "stop"]
