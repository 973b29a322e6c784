"""OpenAI's chats."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import Field

from bitlean.chat.prompting import Chat
from bitlean.decoder.logprobs import Logprob
from bitlean.decoder.reply import Event, Reply
from bitlean.server.bodies import Json, Length, Many, Strict
from bitlean.server.call import Call, Route
from bitlean.server.completions import Generating, chunks_of, head_of, usage_of
from bitlean.server.dialects import OPENAI, Refusal
from bitlean.server.generating import MOST_MESSAGES, Alternatives, Replies, started, text_of

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Part(Strict):
    type: Literal["text"]
    text: str
    cache_control: Json | None = None  # every prompt is kept while there is room


class Called(Strict):
    name: str
    arguments: str | Json
    parsed_arguments: Any = None  # which the SDK adds to a reply


class ToolCall(Strict):
    id: str | None = None
    type: Literal["function"] | None = None
    function: Called
    index: int | None = None  # left from a stream


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Part] | None = None
    name: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    parsed: Any = None  # which the SDK adds to a reply

    def for_template(self) -> Json:
        own = self.model_dump(exclude={"content", "parsed"}, exclude_none=True)
        return own | {"content": None if self.content is None else text_of(self.content)}


class Function(Strict):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class Attribution(Strict):
    """Fields that change no reply."""

    store: bool | None = None
    metadata: dict[str, str] | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None


class ChatRequest(Generating, Attribution):
    messages: Annotated[Many[Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    max_completion_tokens: Length | None = None
    tools: Many[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    modalities: Many[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None
    prediction: Json | None = None  # a hint for speed


async def chat(call: Call, body: ChatRequest) -> Any:
    """The assistant's `message`, in `choices`; with `stream`, as server-sent events."""
    if body.top_logprobs and not body.logprobs:
        raise Refusal(422, "top_logprobs needs logprobs: set that to true", "top_logprobs")
    asked = Chat(
        body.format.instructions() + [message.for_template() for message in body.messages],
        [tool.model_dump() for tool in body.tools or ()],
        body.tool_choice,
        body.parallel_tool_calls,
        body.format.schema_,
        body.reasoning_effort,
        body.chat_template_kwargs,
    )
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    sampling = body.sampling(body.max_completion_tokens, body.max_tokens, logprobs=logprobs)
    choices = _Choices(replies := await started(call, body, [asked], sampling, body.n or 1))
    if body.stream:
        head = head_of(replies, "chatcmpl-", "chat.completion.chunk")
        return chunks_of(replies, body, head, choices.of_event)
    whole = [{"index": i, **choices.of_reply(one)} for i, one in enumerate(await replies.whole())]
    head = head_of(replies, "chatcmpl-", "chat.completion")
    return head | {"choices": whole, "usage": usage_of(replies)}


class _Choices:
    def __init__(self, replies: Replies) -> None:
        self._replies, self._begun, self._calls = replies, set[int](), Counter[int]()

    def of_reply(self, reply: Reply) -> Json:
        message = reply.message | _reasoning(reply.reasoning) | {"refusal": None}
        if reply.tool_calls:
            message["content"] = reply.text or None
        logprobs = None if reply.logprobs is None else self._logprobs(reply.logprobs)
        return {"message": message, "logprobs": logprobs, "finish_reason": reply.finish_reason}

    def of_event(self, index: int, event: Event) -> list[Json]:
        choices: list[Json] = []
        empty: Json = {"delta": {}, "logprobs": None, "finish_reason": None}
        if index not in self._begun:
            self._begun.add(index)
            choices.append(empty | {"delta": {"role": "assistant", "content": ""}})
        delta: Json = _reasoning(event.reasoning) | ({"content": event.text} if event.text else {})
        for call in event.calls:
            delta.setdefault("tool_calls", []).append(
                {"index": self._calls[index], **call.as_openai()}
            )
            self._calls[index] += 1
        if delta or event.logprobs:
            logprobs = self._logprobs(event.logprobs) if event.logprobs else None
            choices.append(empty | {"delta": delta, "logprobs": logprobs})
        if event.finish_reason:
            choices.append(empty | {"finish_reason": event.finish_reason})
        return choices

    def _logprobs(self, entries: list[Logprob]) -> Json:
        return {"content": self._replies.logprobs(entries), "refusal": None}


def _reasoning(text: str) -> Json:
    """Clients know it under one name or the other."""
    return dict.fromkeys(("reasoning_content", "reasoning"), text) if text else {}


ROUTES = [Route("POST", ("/v1/chat/completions",), chat, ChatRequest, OPENAI)]
