"""OpenAI's completions, and what its chats share with them."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from bitlean.decoder.generator import Generator
from bitlean.decoder.logprobs import Logprob
from bitlean.decoder.reply import Event, joined
from bitlean.decoder.sampling import Sampling
from bitlean.server.bodies import Body, Count, Inputs, Json, Length, Strict, as_list
from bitlean.server.call import Call, Route
from bitlean.server.dialects import OPENAI
from bitlean.server.generating import (
    ANY_OBJECT,
    Alternatives,
    Drawing,
    Penalty,
    Replies,
    Seed,
    Stop,
    Stops,
    new_id,
    started,
)

TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # padding, which no client reads


class NamedSchema(Strict):
    name: str | None = None
    description: str | None = None
    schema_: Json = Field(alias="schema")
    strict: bool | None = None  # a schema is always enforced

    def instructions(self) -> list[Json]:
        return [{"role": "system", "content": self.description}] if self.description else []


class PlainFormat(Strict):
    type: Literal["text", "json_object"]

    @property
    def schema_(self) -> Json | None:
        return ANY_OBJECT if self.type == "json_object" else None

    def instructions(self) -> list[Json]:
        return []


class SchemaFormat(Strict):
    type: Literal["json_schema"]
    json_schema: NamedSchema


class Generating(Body, Drawing):
    """The fields that completions and chats share."""

    max_tokens: Length | None = None
    n: Count | None = None
    stop: Stop | Stops | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: Seed | None = None
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = (
        None
    )
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None  # who asks, which changes no reply

    @property
    def format(self) -> PlainFormat | NamedSchema:
        given = self.response_format or PlainFormat(type="text")
        return given.json_schema if isinstance(given, SchemaFormat) else given

    def sampling(self, *limits: int | None, **others: Any) -> Sampling:
        return super().sampling(
            *limits,
            stop=tuple([self.stop] if isinstance(self.stop, str) else self.stop or ()),
            frequency_penalty=self.frequency_penalty or 0.0,
            presence_penalty=self.presence_penalty or 0.0,
            logit_bias={int(id): bias for id, bias in (self.logit_bias or {}).items()},
            seed=self.seed,
            **others,
        )


class CompletionRequest(Generating):
    prompt: Inputs
    echo: bool | None = None
    logprobs: Alternatives | None = None
    best_of: Literal[1] | None = None


def head_of(replies: Replies, prefix: str, kind: str) -> Json:
    """The fields that a reply has, and each chunk of a stream."""
    return {
        "id": new_id(prefix),
        "object": kind,
        "created": int(time.time()),
        "model": replies.name,
    }


def usage_of(replies: Replies) -> Json:
    usage = replies.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


async def chunks_of(
    replies: Replies, body: Generating, head: Json, choices: Callable[[int, Event], list[Json]]
) -> AsyncGenerator[Json, None]:
    """`choices` gives those of an event, each for a chunk of its own."""
    has_usage = bool(body.stream_options and body.stream_options.include_usage)
    shared = head | ({"usage": None} if has_usage else {})
    async with aclosing(replies.events()) as events:
        async for index, event in events:
            for choice in choices(index, event):
                yield shared | {"choices": [{"index": index, **choice}]}
    if has_usage:
        yield head | {"choices": [], "usage": usage_of(replies)}


class _Choice:
    """Describes one's events in their order."""

    def __init__(
        self, body: CompletionRequest, generator: Generator, prompt: Any, ids: list[int]
    ) -> None:
        self._has_logprobs, self._offset = body.logprobs is not None, 0
        self._echo, self._first = "", list[Logprob]()
        if body.echo:
            tokenizer = generator.tokenization.tokenizer
            self._echo = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            self._first = [Logprob(ids[0], generator.logprobs.bytes_of(ids[0]), 0.0)]

    def of(self, event: Event) -> Json:
        text, self._echo = self._echo + event.text, ""
        logprobs = self._logprobs(event) if self._has_logprobs else None
        return {"text": text, "logprobs": logprobs, "finish_reason": event.finish_reason}

    def _logprobs(self, event: Event) -> Json:
        """Nothing comes before a prompt's first token, so that has none."""
        first, scored, self._first = self._first, event.prompt_logprobs + event.logprobs, []
        offsets, blanks = [], [None] * len(first)
        for one in first + scored:
            offsets.append(self._offset)
            self._offset += sum(
                byte >> 6 != 2 for byte in one.bytes
            )  # those that start a character
        # Of two tokens with the same text, the likelier is shown.
        tops = [
            {o.token: o.logprob for o in sorted((one, *one.top), key=lambda o: o.logprob)}
            for one in scored
        ]
        return {
            "tokens": [one.token for one in first + scored],
            "token_logprobs": [*blanks, *(one.logprob for one in scored)],
            "top_logprobs": [*blanks, *(dict(reversed(top.items())) for top in tops)],
            "text_offset": offsets,
        }


async def completions(call: Call, body: CompletionRequest) -> Any:
    """The `text` that follows each prompt, in `choices`; with `stream`, as server-sent events."""
    prompts, count, schema = as_list(body.prompt), body.n or 1, body.format.schema_
    call.check_count(len(prompts))
    scored_from = 0 if body.echo and body.logprobs is not None else None
    sampling = body.sampling(body.max_tokens, 16, logprobs=body.logprobs, scored_from=scored_from)
    readers = [partial(Generator.prompt, given=prompt, schema=schema) for prompt in prompts]
    replies = await started(call, body, readers, sampling, count, has_grammar=schema is not None)
    choices = [
        _Choice(body, replies.generator, prompts[index // count], one.ids)
        for index, one in enumerate(replies.started)
    ]
    head = head_of(replies, "cmpl-", "text_completion")
    if body.stream:
        return chunks_of(replies, body, head, lambda index, event: [choices[index].of(event)])
    events = map(joined, await replies.all_events())
    whole = [{"index": index, **choices[index].of(event)} for index, event in enumerate(events)]
    return head | {"choices": whole, "usage": usage_of(replies)}


ROUTES = [Route("POST", ("/v1/completions",), completions, CompletionRequest, OPENAI)]
