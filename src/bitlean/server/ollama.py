"""Ollama's routes that run and describe models."""

import hashlib
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any, Literal

from pydantic import Field

from bitlean.chat.prompting import Chat
from bitlean.decoder.generator import Generator
from bitlean.decoder.reply import Event, joined
from bitlean.server.bodies import Body, Count, Json, Many, Strict, as_list
from bitlean.server.call import Call, Route
from bitlean.server.chat_completions import Function
from bitlean.server.dialects import OLLAMA, Refusal
from bitlean.server.generating import (
    ANY_OBJECT,
    MOST_MESSAGES,
    Alternatives,
    Drawing,
    Penalty,
    Replies,
    Seed,
    Stops,
    function_call,
    started,
)
from bitlean.server.models import Served, ServedDecoder

_USUAL = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}  # Ollama's, for a model without its own
Blank = Literal[""] | None


class Options(Drawing):
    num_predict: Annotated[int, Field(ge=-2, le=2**31)] | None = None  # below 0, there is no limit
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    repeat_last_n: Literal[-1] | None = None  # which is all tokens
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Seed | None = None
    stop: Stops | None = None
    mirostat: Literal[0] | None = None
    typical_p: Annotated[float, Field(ge=1, le=1)] | None = None
    # How Ollama loads a model. Here each has its whole context, and no prompt is cut.
    num_ctx: int | None = None
    num_keep: int | None = None
    num_batch: int | None = None
    num_thread: int | None = None
    num_gpu: int | None = None
    main_gpu: int | None = None
    use_mmap: bool | None = None
    use_mlock: bool | None = None


class Loading(Body):
    options: Options | None = None
    keep_alive: float | str | None = None  # models stay loaded


class Asking(Loading):
    stream: bool | None = None
    format: Literal["", "json"] | Json | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None

    @property
    def schema_(self) -> Any:
        return ANY_OBJECT if self.format == "json" else self.format or None

    @property
    def effort(self) -> str | None:
        return ("medium" if self.think else "none") if isinstance(self.think, bool) else self.think


class Invocation(Strict):
    name: str
    arguments: Json | None = None
    index: int | None = None


class Invoked(Strict):
    id: str | None = None
    type: Literal["function"] | None = None
    function: Invocation


class Said(Strict):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    tool_calls: Many[Invoked] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        calls = self.tool_calls or ()
        return {
            **self.model_dump(include={"role", "thinking", "tool_call_id"}),
            "content": self.content or "",
            "name": self.tool_name,
            "tool_calls": [
                function_call(c.id, c.function.name, c.function.arguments) for c in calls
            ],
        }


class Offered(Strict):
    type: Literal["function"] = "function"
    function: Function


class OllamaChatRequest(Asking):
    messages: Annotated[Many[Said], Field(max_length=MOST_MESSAGES)] | None = None
    tools: Many[Offered] | None = None


class GenerateRequest(Asking):
    prompt: str | None = None
    system: str | None = None
    raw: bool | None = None
    suffix: Blank = None
    template: Blank = None


class OllamaEmbedRequest(Loading):
    input: str | Many[str]
    truncate: bool | None = None
    dimensions: Count | None = None


class ShowRequest(Body):
    name: str | None = None  # the older word for `model`
    verbose: bool | None = None


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _message(event: Event) -> Json:
    message: Json = {"role": "assistant", "content": event.text}
    if event.reasoning:
        message["thinking"] = event.reasoning
    if event.calls:
        message["tool_calls"] = [function_call(*call) for call in event.calls]
    return {"message": message}


def _response(event: Event) -> Json:
    return {"response": event.text} | ({"thinking": event.reasoning} if event.reasoning else {})


async def chat(call: Call, body: OllamaChatRequest) -> Any:
    """The assistant's `message`; unless `stream` is false, in lines of JSON."""
    messages = [message.for_template() for message in body.messages or ()]
    tools = [tool.model_dump() for tool in body.tools or ()]
    asked = Chat(messages, tools, schema=body.schema_, reasoning_effort=body.effort)
    return await _reply(call, body, [asked] if messages else [], _message)


async def generate(call: Call, body: GenerateRequest) -> Any:
    """The `response` to a prompt; unless `stream` is false, in lines of JSON."""
    prompts: list[Any] = []
    if body.raw or not call.model(body, "generate").generator.tokenization.template:
        if body.system or body.think:
            raise Refusal(422, "system and think need a chat template, and no raw: leave them out")
        prompts.append(partial(Generator.prompt, given=body.prompt, schema=body.schema_))
    else:
        turns = ("system", body.system), ("user", body.prompt)
        messages = [{"role": role, "content": text} for role, text in turns if text]
        prompts.append(Chat(messages, schema=body.schema_, reasoning_effort=body.effort))
    return await _reply(call, body, prompts if body.prompt else [], _response)


async def _reply(
    call: Call, body: Asking, prompts: list[Any], shown: Callable[[Event], Json]
) -> Any:
    if not prompts:  # which asks Ollama to load the model
        head = {"model": call.model(body, "generate").name, "created_at": _time(time.time())}
        return head | shown(Event()) | {"done": True, "done_reason": "load"}
    options = body.options or Options()
    sampling = options.sampling(
        None if (options.num_predict or 0) < 0 else options.num_predict,
        repetition_penalty=options.repeat_penalty or options.repetition_penalty,
        presence_penalty=options.presence_penalty or 0.0,
        frequency_penalty=options.frequency_penalty or 0.0,
        seed=None if options.seed == -1 else options.seed,
        stop=tuple(options.stop or ()),
        logprobs=(body.top_logprobs or 0) if body.logprobs or body.top_logprobs else None,
    )
    replies = await started(call, body, prompts, sampling, 1, _USUAL, body.schema_ is not None)
    lines = _Lines(call, replies, shown)
    if body.stream is not False:
        return lines.stream()
    whole = joined([event async for event in lines.events()])
    return lines.line(whole) | lines.ending(whole)


class _Lines:
    def __init__(self, call: Call, replies: Replies, shown: Callable[[Event], Json]) -> None:
        self._replies, self._shown, self._began, self._first = replies, shown, call.began, 0.0

    async def events(self) -> AsyncGenerator[Event, None]:
        async with aclosing(self._replies.events()) as events:
            async for _, event in events:
                self._first = self._first or time.perf_counter()
                yield event

    async def stream(self) -> AsyncGenerator[Json, None]:
        async with aclosing(self.events()) as events:
            async for event in events:
                if event.text or event.reasoning or event.calls or event.logprobs:
                    yield self.line(event)
                if event.finish_reason:
                    yield self.line(Event()) | self.ending(event)

    def line(self, event: Event) -> Json:
        line = {"model": self._replies.name, "created_at": _time(time.time()), "done": False}
        scored = {"logprobs": self._replies.logprobs(event.logprobs)} if event.logprobs else {}
        return line | self._shown(event) | scored

    def ending(self, event: Event) -> Json:
        usage, now = self._replies.usage, time.perf_counter()
        seconds = {"total": now - self._began, "load": 0}
        seconds |= {"prompt_eval": self._first - self._began, "eval": now - self._first}
        return {
            "done": True,
            "done_reason": "length" if event.finish_reason == "length" else "stop",
            "prompt_eval_count": usage.prompt_tokens,
            "eval_count": usage.completion_tokens,
            **{f"{stage}_duration": int(1e9 * spent) for stage, spent in seconds.items()},
        }


async def embed(call: Call, body: OllamaEmbedRequest) -> Json:
    """A vector of length 1 for each input, in `embeddings`."""
    model = call.model(body, "embed")
    vectors = await call.run(model, "embed", as_list(body.input), body, body.dimensions, True)
    spent = int(1e9 * (time.perf_counter() - call.began))
    costs = {"total_duration": spent, "load_duration": 0, "prompt_eval_count": call.tokens}
    return {"model": model.name, "embeddings": vectors, **costs}


def _details(model: Served) -> Json:
    family = {"family": model.family, "families": [model.family]}
    return family | {"format": "bitlean", "quantization_level": model.quant or "float32"}


async def tags(call: Call, _: None) -> Json:
    """Each model's `name`, in `models`."""
    described = [
        {
            **dict.fromkeys(("name", "model"), model.name),
            "modified_at": _time(call.server.started),
            "size": model.size,
            "digest": hashlib.sha256(model.name.encode()).hexdigest(),
            "details": _details(model),
        }
        for model in call.server.models
    ]
    return {"models": described}


async def show(call: Call, body: ShowRequest) -> Json:
    """A model's `capabilities`, and its context's length in `model_info`."""
    model = call.model(Body(model=body.model or body.name))
    able, template = ["embedding"] if "embed" in model.tasks else [], None
    if isinstance(model, ServedDecoder):
        able = ["completion"]
        if template := model.generator.tokenization.template:
            able += ["tools", "thinking"] if model.generator.chats.reasons else ["tools"]
    return {
        "modified_at": _time(call.server.started),
        "template": template or "",
        "details": _details(model),
        "model_info": {
            "general.architecture": model.family,
            f"{model.family}.context_length": model.max_length,
        },
        "capabilities": able,
    }


async def own_version(call: Call, _: None) -> Json:
    """bitlean's `version`."""
    return {"version": version("bitlean")}


ROUTES = [
    Route("POST", ("/api/chat",), chat, OllamaChatRequest, OLLAMA),
    Route("POST", ("/api/generate",), generate, GenerateRequest, OLLAMA),
    Route("POST", ("/api/embed",), embed, OllamaEmbedRequest, OLLAMA),
    Route("POST", ("/api/show",), show, ShowRequest, OLLAMA),
    Route("GET", ("/api/tags",), tags, None, OLLAMA),
    Route("GET", ("/api/version",), own_version, None, OLLAMA),
]
