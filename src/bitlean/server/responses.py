"""OpenAI's Responses, without stored state: each request has its whole history."""

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from bitlean.chat.prompting import Chat
from bitlean.server.blocks import Block, Change, blocks, changes
from bitlean.server.bodies import Body, Json, Length, Many, Strict
from bitlean.server.call import Call, Route
from bitlean.server.chat_completions import Attribution, Effort, Function
from bitlean.server.completions import NamedSchema, PlainFormat, StreamOptions
from bitlean.server.dialects import RESPONSES, Refusal
from bitlean.server.generating import (
    MOST_MESSAGES,
    Alternatives,
    Drawing,
    Replies,
    function_call,
    function_tool,
    new_id,
    started,
    text_of,
)


class Part(Strict):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    annotations: Any = None  # these come back with an earlier reply
    logprobs: Any = None
    parsed: Any = None


class Item(Strict):
    id: str | None = None
    status: str | None = None


class Message(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Many[Part]
    phase: str | None = None


class FunctionCall(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str
    parsed_arguments: Any = None


class FunctionOutput(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Many[Part]


class Reasoning(Item):
    type: Literal["reasoning"]
    summary: Many[Part] | None = None
    content: Many[Part] | None = None
    encrypted_content: str | None = None  # of another model


def _type_of(item: Any) -> str:
    return str(item.get("type", "message")) if isinstance(item, dict) else "message"


AnyItem = Annotated[
    Annotated[Message, Tag("message")]
    | Annotated[FunctionCall, Tag("function_call")]
    | Annotated[FunctionOutput, Tag("function_call_output")]
    | Annotated[Reasoning, Tag("reasoning")],
    Discriminator(_type_of),
]


class FunctionTool(Function):
    type: Literal["function"]


class Namespace(Strict):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: Many[FunctionTool]


class NamedChoice(Strict):
    type: Literal["function"]
    name: str


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class TextOptions(Strict):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Strict):
    effort: Effort | None = None
    summary: str | None = None  # the reasoning is given whole


class ResponseRequest(Body, Drawing, Attribution):
    input: str | Annotated[Many[AnyItem], Field(min_length=1, max_length=MOST_MESSAGES)]
    instructions: str | None = None
    tools: Many[Annotated[FunctionTool | Namespace, Field(discriminator="type")]] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: Length | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Many[str] | None = None
    top_logprobs: Alternatives | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    previous_response_id: str | None = None
    truncation: Literal["disabled"] | None = None
    background: Literal[False] | None = None
    user: str | None = None
    client_metadata: Json | None = None


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _functions(body: ResponseRequest) -> Iterator[tuple[Namespace | None, FunctionTool]]:
    for tool in body.tools or ():
        yield from (
            ((tool, one) for one in tool.tools) if isinstance(tool, Namespace) else [(None, tool)]
        )


def _messages(items: str | list[Any]) -> list[Json]:
    """The items of one reply make one turn of the assistant."""
    messages: list[Json] = []
    for item in [Message(role="user", content=items)] if isinstance(items, str) else items:
        if isinstance(item, FunctionOutput):
            output = text_of(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
            continue
        if isinstance(item, Message) and item.role != "assistant":
            messages.append({"role": item.role, "content": text_of(item.content)})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        turn = messages[-1]
        if isinstance(item, FunctionCall):
            name = _full_name(item.namespace, item.name)
            turn["tool_calls"].append(function_call(item.call_id, name, item.arguments))
        elif isinstance(item, Reasoning):
            turn["reasoning"] = turn.get("reasoning", "") + text_of(item.content or item.summary)
        else:
            turn["content"] = "\n".join(filter(None, (turn["content"], text_of(item.content))))
    return messages


def _chat(body: ResponseRequest) -> Chat:
    format = (body.text and body.text.format) or PlainFormat(type="text")
    told = [{"role": "system", "content": body.instructions}] if body.instructions else []
    tools = [
        function_tool(
            _full_name(space.name if space else None, tool.name),
            "\n".join(filter(None, (space.description if space else None, tool.description))),
            tool.parameters,
            tool.strict,
        )
        for space, tool in _functions(body)
    ]
    choice: Any = body.tool_choice
    return Chat(
        told + format.instructions() + _messages(body.input),
        tools,
        {"function": {"name": choice.name}} if isinstance(choice, NamedChoice) else choice,
        body.parallel_tool_calls,
        format.schema_,
        body.reasoning.effort if body.reasoning else None,
    )


async def responses(call: Call, body: ResponseRequest) -> Any:
    """The reply's items, in `output`; with `stream`, as server-sent events."""
    if body.previous_response_id:
        message = "no response is stored here: send the whole history in input"
        raise Refusal(422, message, "previous_response_id")
    has_logprobs = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    logprobs = (body.top_logprobs or 0) if has_logprobs else None
    replies = await started(
        call, body, [_chat(body)], body.sampling(body.max_output_tokens, logprobs=logprobs)
    )
    response = _Response(body, replies)
    return response.stream() if body.stream else response.whole(await blocks(replies))


class _Response:
    def __init__(self, body: ResponseRequest, replies: Replies) -> None:
        self._replies, self._id = replies, new_id("")
        self._names = {
            _full_name(space.name, tool.name): {"namespace": space.name, "name": tool.name}
            for space, tool in _functions(body)
            if space
        }
        echoed = {
            "instructions",
            "tools",
            "tool_choice",
            "parallel_tool_calls",
            "max_output_tokens",
        }
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": replies.name,
            "error": None,
            "incomplete_details": None,
            "store": False,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            **body.model_dump(
                include=echoed | {"temperature", "top_p", "metadata"}, exclude_none=True
            ),
        }

    def whole(self, found: list[Block]) -> Json:
        usage, is_cut = self._replies.usage, self._replies.started[0].finish_reason == "length"
        return self._head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, "completed") for block in found],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._replies.logprobs(block.logprobs)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _item_id(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._id}{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        if call := block.call:
            name = self._names.get(call.name, {"name": call.name})
            return item | {
                "type": "function_call",
                "call_id": call.id,
                **name,
                "arguments": block.text,
            }
        item["content"] = [self._part(block)] if block.text else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    async def stream(self) -> AsyncGenerator[Json, None]:
        numbers, found = count(), []

        def event(name: str, /, **fields: Any) -> Json:
            return {"type": f"response.{name}", "sequence_number": next(numbers), **fields}

        for name in ("created", "in_progress"):
            yield event(name, response=self._head | {"status": "in_progress", "output": []})
        async with aclosing(changes(self._replies)) as changed:
            async for change in changed:
                found += [change.block] if change.what == "stop" else []
                for name, fields in self._events(change):
                    yield event(name, output_index=change.block.index, **fields)
        whole = self.whole(found)
        yield event(whole["status"], response=whole)

    def _events(self, change: Change) -> Iterator[tuple[str, Json]]:
        block = change.block
        place: Json = {"item_id": self._item_id(block)} | (
            {} if block.call else {"content_index": 0}
        )
        kinds = {
            "reasoning": "reasoning_text",
            "text": "output_text",
            "call": "function_call_arguments",
        }
        kind = kinds[block.kind]
        if change.what == "start":
            yield "output_item.added", {"item": self._item(block, "in_progress")}
            if not block.call:
                yield "content_part.added", place | {"part": self._part(block)}
            return
        entries = change.logprobs if change.what == "delta" else block.logprobs
        scored = {"logprobs": self._replies.logprobs(entries)} if block.kind == "text" else {}
        if change.what == "delta":
            yield f"{kind}.delta", place | {"delta": change.text} | scored
            return
        item = self._item(block, "completed")
        if block.call:
            yield f"{kind}.done", place | {"name": item["name"], "arguments": block.text}
        else:
            yield f"{kind}.done", place | {"text": block.text} | scored
            yield "content_part.done", place | {"part": self._part(block)}
        yield "output_item.done", {"item": item}


ROUTES = [Route("POST", ("/v1/responses",), responses, ResponseRequest, RESPONSES)]
