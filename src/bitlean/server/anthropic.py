"""Anthropic's Messages."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, Literal

from pydantic import Field

from bitlean.chat.prompting import Chat
from bitlean.server.blocks import Block, blocks, changes
from bitlean.server.bodies import Body, Json, Length, Many, Strict
from bitlean.server.call import Call, Route
from bitlean.server.chat_completions import Effort
from bitlean.server.dialects import ANTHROPIC, Refusal
from bitlean.server.generating import (
    MOST_MESSAGES,
    Drawing,
    Replies,
    Stops,
    function_call,
    function_tool,
    new_id,
    started,
    text_of,
)

# A client's note for Anthropic, which differs in each request and would defeat the prompts' cache.
_BILLING = "x-anthropic-billing-header:"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Cacheable(Strict):
    cache_control: Json | None = None  # every prompt is kept while there is room


class Text(Cacheable):
    type: Literal["text"]
    text: str
    parsed_output: Any = None  # which the SDK adds to a reply


class Thinking(Cacheable):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str | None = None
    data: str | None = None  # which only Anthropic can read


class ToolUse(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json
    caller: Json | None = None


class ToolResult(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Text] | None = None
    is_error: bool | None = None


class Turn(Strict):
    role: Literal["user", "assistant", "system"]
    content: (
        str | Many[Annotated[Text | Thinking | ToolUse | ToolResult, Field(discriminator="type")]]
    )

    def messages(self) -> list[Json]:
        if isinstance(parts := self.content, str):
            return [{"role": self.role, "content": parts}]
        results = [
            {
                "role": "tool",
                "tool_call_id": part.tool_use_id,
                "content": ("Error: " if part.is_error else "") + text_of(part.content),
            }
            for part in parts
            if isinstance(part, ToolResult)
        ]
        own = {
            "role": self.role,
            "content": text_of(part for part in parts if isinstance(part, Text)),
            "reasoning": "\n".join(part.thinking for part in parts if isinstance(part, Thinking)),
            "tool_calls": [
                function_call(p.id, p.name, p.input) for p in parts if isinstance(p, ToolUse)
            ],
        }
        return results if results and not own["content"] else [*results, own]


class Definition(Cacheable):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None
    eager_input_streaming: bool | None = None


class Choice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Length | None = None
    display: str | None = None  # the reasoning is given whole


class Format(Strict):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputOptions(Strict):
    effort: Effort | None = None
    format: Format | None = None


class KeptThinking(Strict):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextOptions(Strict):
    edits: Many[KeptThinking] | None = None


class CountRequest(Body, Cacheable):
    messages: Annotated[Many[Turn], Field(min_length=1, max_length=MOST_MESSAGES)]
    system: str | Many[Text] | None = None
    tools: Many[Definition] | None = None
    tool_choice: Choice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions | None = None
    context_management: ContextOptions | None = None

    def chat(self) -> Chat:
        system, output = self.system, self.output_config or OutputOptions()
        if isinstance(system, list):
            system = text_of(part for part in system if not part.text.startswith(_BILLING))
        messages = [{"role": "system", "content": system}] if system else []
        choice = self.tool_choice or Choice(type="auto")
        chosen = {"any": "required", "tool": {"function": {"name": choice.name}}}
        thinks = self.thinking and self.thinking.type != "disabled"
        return Chat(
            messages + [message for turn in self.messages for message in turn.messages()],
            [
                function_tool(t.name, t.description, t.input_schema, t.strict)
                for t in self.tools or ()
            ],
            chosen.get(choice.type, choice.type),
            not choice.disable_parallel_tool_use,
            output.format and output.format.schema_,
            (output.effort or "medium") if thinks else "none",
        )


class MessagesRequest(CountRequest, Drawing):
    max_tokens: Length
    stop_sequences: Stops | None = None
    stream: bool | None = None
    metadata: Json | None = None
    service_tier: str | None = None


async def count_tokens(call: Call, body: CountRequest) -> Json:
    """The prompt's `input_tokens`."""
    chats = call.model(body, "generate").generator.chats
    return {"input_tokens": len((await call.read(lambda: chats.prompt(body.chat()))).ids)}


async def messages(call: Call, body: MessagesRequest) -> Any:
    """The reply's blocks, in `content`; with `stream`, as server-sent events."""
    if body.messages[-1].role == "assistant":
        message = (
            "a reply cannot be prefilled: end with the user's turn, and use output_config.format"
        )
        raise Refusal(422, message)
    sampling = body.sampling(
        body.max_tokens,
        stop=tuple(body.stop_sequences or ()),
        reasoning_tokens=body.thinking and body.thinking.budget_tokens,
    )
    replies = await started(call, body, [body.chat()], sampling)
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": replies.name}
    if body.stream:
        return _stream(replies, head)
    content = [_described(block) for block in await blocks(replies)]
    return head | {"content": content, **_ending(replies), "usage": _usage(replies)}


def _described(block: Block) -> Json:
    if call := block.call:
        arguments = call.arguments if block.text else {}
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _ending(replies: Replies) -> Json:
    (one,) = replies.started
    reason = "stop_sequence" if one.stop_text else _STOP_REASONS[str(one.finish_reason)]
    return {"stop_reason": reason, "stop_sequence": one.stop_text}


def _usage(replies: Replies) -> Json:
    usage = replies.usage
    return {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens}


async def _stream(replies: Replies, head: Json) -> AsyncGenerator[Json, None]:
    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
    yield {"type": "message_start", "message": head | empty | {"usage": _usage(replies)}}
    async with aclosing(changes(replies)) as changed:
        async for change in changed:
            event: Json = {"type": f"content_block_{change.what}", "index": change.block.index}
            if change.what == "start":
                event["content_block"] = _described(change.block)
            elif change.what == "delta":
                kind, key = _DELTAS[change.block.kind]
                event["delta"] = {"type": kind, key: change.text}
            yield event
    yield {"type": "message_delta", "delta": _ending(replies), "usage": _usage(replies)}
    yield {"type": "message_stop"}


ROUTES = [
    Route("POST", ("/v1/messages",), messages, MessagesRequest, ANTHROPIC),
    Route("POST", ("/v1/messages/count_tokens",), count_tokens, CountRequest, ANTHROPIC),
]
