"""OpenAI's routes that generate."""

import hashlib
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from bitlean.decoder.generation import Generation
from bitlean.decoder.sampling import Sampling
from bitlean.server.bodies import Body, Count, Inputs, Many, Strict, as_list
from bitlean.server.call import Call, Route
from bitlean.server.errors import Refusal, as_openai
from bitlean.server.models import ServedDecoder
from bitlean.server.settings import MOST_CHOICES

Json = dict[str, Any]
Choice = Callable[[str, bool], Json]  # from a text, and whether that is a piece of a stream
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Length = Annotated[int, Field(ge=0, le=2**31)]
TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Generating(Body):
    """The fields that completions and chats share."""

    max_tokens: Length | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Length | None = None
    n: Count | None = None
    stop: Stop | Annotated[Many[Stop], Field(max_length=16)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None  # who asks, which changes no reply


class CompletionRequest(Generating):
    prompt: Inputs
    echo: Literal[False] | None = None
    best_of: Literal[1] | None = None


class Part(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Many[Part]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        """As transformers would hand it to a chat template."""
        content = self.content
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
        }
        if self.name is not None:
            message["name"] = self.name
        return message


class TextFormat(Strict):
    type: Literal["text"]


class TemplateOptions(Strict):
    enable_thinking: bool | None = None


class ChatRequest(Generating):
    messages: Annotated[Many[Message], Field(min_length=1, max_length=2**14)]
    max_completion_tokens: Length | None = None
    chat_template_kwargs: TemplateOptions | None = None
    logprobs: Literal[False] | None = None
    response_format: TextFormat | None = None
    tool_choice: Literal["none", "auto"] | None = None
    parallel_tool_calls: bool | None = None  # without tools, these two say nothing
    store: Literal[False] | None = None
    metadata: dict[str, str] | None = None
    modalities: Many[Literal["text"]] | None = None
    service_tier: Literal["auto", "default"] | None = None
    safety_identifier: str | None = None  # these two have taken the place of `user`
    prompt_cache_key: str | None = None


async def completions(call: Call, body: CompletionRequest) -> Any:
    """The `text` that follows each prompt, in `choices`; with `stream`, as server-sent events."""
    model, prompts = call.model(body, "generate"), as_list(body.prompt)
    call.check_count(len(prompts))
    limit = 16 if body.max_tokens is None else body.max_tokens
    generations = await call.read(lambda: _started(call, model, body, prompts, limit))
    head = _head(model, "cmpl", "text_completion")
    return await _reply(call, model, body, generations, head, lambda text, _: {"text": text})


async def chat(call: Call, body: ChatRequest) -> Any:
    """The assistant's `message`, in `choices`; with `stream`, as server-sent events."""
    model = call.model(body, "generate")
    messages = [message.for_template() for message in body.messages]
    variables = (body.chat_template_kwargs or TemplateOptions()).model_dump(
        include={"enable_thinking"}, exclude_none=True
    )
    limits = body.max_completion_tokens, body.max_tokens, model.max_length
    limit = next(limit for limit in limits if limit is not None)

    def start() -> list[Generation]:
        return _started(
            call, model, body, [model.generator.prompts.of_chat(messages, variables)], limit
        )

    def choice(text: str, is_piece: bool) -> Json:
        if is_piece:
            return {"delta": {"content": text} if text else {}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    head = _head(model, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
    return await _reply(call, model, body, await call.read(start), head, choice)


def _head(model: ServedDecoder, prefix: str, kind: str) -> Json:
    """The fields that a reply has, and each chunk of a stream."""
    id = f"{prefix}-{uuid.uuid4().hex}"
    return {"id": id, "object": kind, "created": int(time.time()), "model": model.name}


def _started(
    call: Call, model: ServedDecoder, body: Generating, prompts: list[Any], limit: int
) -> list[Generation]:
    """The `n` generations of each prompt, checked and not yet queued."""
    if (count := len(prompts) * (body.n or 1)) > MOST_CHOICES:
        raise Refusal(422, f"{count:,} choices are over the limit of {MOST_CHOICES}: ask for fewer")
    sampling = Sampling(
        limit,
        temperature=1.0 if body.temperature is None else body.temperature,
        top_p=1.0 if body.top_p is None else body.top_p,
        top_k=body.top_k or 0,
        stop=tuple([body.stop] if isinstance(body.stop, str) else body.stop or ()),
        frequency_penalty=body.frequency_penalty or 0.0,
        presence_penalty=body.presence_penalty or 0.0,
        logit_bias={int(id): bias for id, bias in (body.logit_bias or {}).items()},
    )
    generator, generations = model.generator, []
    start = generator.start_reply if isinstance(body, ChatRequest) else generator.start
    for prompt in prompts:
        for index in range(body.n or 1):
            seed = _seed_of_choice(body.seed, index)
            generations.append(start(prompt, replace(sampling, seed=seed)))
            prompt = generations[-1].ids
        call.count_tokens(len(prompt))
    return generations


def _seed_of_choice(seed: int | None, index: int) -> int | None:
    """The first draws as Decoder does. A sum would give the others the draws of the next seeds."""
    if seed is None or index == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest())


async def _pieces(
    call: Call, model: ServedDecoder, generations: list[Generation]
) -> AsyncGenerator[tuple[int, str, str | None], None]:
    """Each is a choice's index, some of its text, and at last why it has ended."""
    places = {one: index for index, one in enumerate(generations) if not one.finish_reason}
    for index in sorted({*range(len(generations))} - {*places.values()}):
        yield index, "", "length"
    events = call.server.worker.generate(model, list(places))
    try:
        while places:
            if isinstance(event := await events.get(), Exception):
                raise event
            one, text, reason = event
            if text:
                yield places[one], text, None
            if reason:
                yield places.pop(one), "", reason
    finally:
        call.server.worker.forget(generations)


async def _reply(
    call: Call,
    model: ServedDecoder,
    body: Generating,
    generations: list[Generation],
    head: Json,
    choice: Choice,
) -> Any:
    """Run the generations, and return their whole reply or a stream of its chunks."""

    def usage() -> Json:
        new = sum(len(one.ids) - one.prompt_tokens for one in generations)
        return {
            "prompt_tokens": call.tokens,
            "completion_tokens": new,
            "total_tokens": call.tokens + new,
        }

    def entry(index: int, content: Json, reason: str | None) -> Json:
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    async def stream() -> AsyncGenerator[Json, None]:
        has_usage = bool(body.stream_options and body.stream_options.include_usage)
        shared = head | ({"usage": None} if has_usage else {})
        if isinstance(body, ChatRequest):
            opening = {"delta": {"role": "assistant", "content": ""}}
            for index in range(len(generations)):
                yield shared | {"choices": [entry(index, opening, None)]}
        async with aclosing(_pieces(call, model, generations)) as pieces:
            async for index, text, reason in pieces:
                yield shared | {"choices": [entry(index, choice(text, True), reason)]}
        if has_usage:
            yield head | {"choices": [], "usage": usage()}

    if body.stream:
        return stream()
    texts = [""] * len(generations)
    async for index, text, _ in _pieces(call, model, generations):
        texts[index] += text
    choices = [
        entry(i, choice(t, False), generations[i].finish_reason) for i, t in enumerate(texts)
    ]
    return head | {"choices": choices, "usage": usage()}


ROUTES = [
    Route("POST", ("/v1/completions",), completions, CompletionRequest, as_openai),
    Route("POST", ("/v1/chat/completions",), chat, ChatRequest, as_openai),
]
