"""A chat's messages, brought into the form that the model's template expects."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from itertools import chain, groupby, takewhile
from typing import Any

from bitlean.chat.schemas import Json, as_json
from bitlean.chat.syntaxes import HERMES, CallSyntax, Syntax
from bitlean.errors import UserError
from bitlean.text.escaping import Escaping

_CHAT = 'a chat is a list of messages such as {"role": "user", "content": "Hello"}'
# What a model whose template has no tools is told. docs/tools.md shows it.
_PLAIN_TOOLS = """You can call these tools:
{tools}

To call one, write:
<tool_call>
{{"name": "NAME", "arguments": {{"KEY": "VALUE"}}}}
</tool_call>
Its result then comes between <tool_response> and </tool_response>."""
_MOST_CALLS = 1024  # of a message
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates read one of these

# To see what a template shows.
_SIGN = "Zq7SIGNq7Z"
_ASKED, _ANSWERED = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
_PARAMETERS = {"type": "object", "properties": {"k": {"type": "string", "description": "c"}}}


def _called(value: str) -> Json:
    call = {
        "id": "123456789",
        "type": "function",
        "function": {"name": "f", "arguments": {"k": value}},
    }
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _result(content: str) -> Json:
    return {"role": "tool", "name": "f", "tool_call_id": "123456789", "content": content}


_PROBES: dict[str, list[Json]] = {
    "system": [{"role": "system", "content": _SIGN}, _ASKED],
    "a late system": [_ASKED, _ANSWERED, {"role": "system", "content": _SIGN}, _ASKED],
    "two of a role": [_ASKED, {"role": "user", "content": _SIGN}],
    "calls": [_ASKED, _called(_SIGN), _result("d")],
    "results": [_ASKED, _called("d"), _result(_SIGN)],
    "a user after results": [
        _ASKED,
        _called("d"),
        _result("e"),
        {"role": "user", "content": _SIGN},
    ],
    "tools": [_ASKED],
}


class History:
    """`render` takes messages and variables, and raises UserError where the template fails."""

    def __init__(
        self, render: Callable[[list[Json], Json], str], syntax: Syntax, escaping: Escaping
    ) -> None:
        self._syntax, self._escaping = syntax, escaping

        @cache
        def shows(probe: str) -> bool:
            own = {"name": "f", "description": _SIGN, "parameters": _PARAMETERS}
            tools = {"tools": [{"type": "function", "function": own}]} if probe == "tools" else {}
            try:
                return _SIGN in render(_PROBES[probe], tools)
            except UserError:
                return False

        self._shows = shows

    @property
    def is_plain(self) -> bool:
        """Whether the template has no tools that are known here."""
        return not (self._syntax.calls and self._shows("tools"))

    @property
    def call_syntaxes(self) -> tuple[CallSyntax, ...]:
        return (HERMES,) if self.is_plain else self._syntax.calls

    def for_template(self, given: Any, tools: list[Json]) -> tuple[list[Json], Json]:
        """Return the messages and the variables, in which all of the caller's text is escaped."""
        if not (isinstance(given, list | tuple) and given):
            raise UserError(_CHAT)
        messages, tools = (
            [*map(self._checked, given)],
            self._escaping.escaped(tools, with_tags=True),
        )
        if any("tool_calls" in one or one["role"] == "tool" for one in messages):
            messages = self._with_calls(messages)
        if tools and self.is_plain:
            listed = "\n".join(as_json(tool["function"]) for tool in tools)
            count = len([*takewhile(lambda one: one["role"] == "system", messages)])
            messages.insert(count, {"role": "system", "content": _PLAIN_TOOLS.format(tools=listed)})
        messages = [*map(self._with_reasoning, self._with_known_roles(messages))]
        return messages, {"tools": tools} if tools and not self.is_plain else {}

    def _checked(self, given: Any) -> Json:
        if not (isinstance(given, Mapping) and type(role := given.get("role")) is str):
            raise UserError(_CHAT)
        # Templates ask whether a key is there, and not whether it holds anything.
        message = {key: value for key, value in given.items() if value is not None and value != []}
        if role == "assistant":
            message.setdefault("content", "")
        if type(message.get("content")) is not str:
            raise UserError(_CHAT)
        calls = message.pop("tool_calls", [])
        message = self._escaping.escaped(message, with_tags=role == "tool")
        if calls:
            if isinstance(calls, list | tuple) and len(calls) > _MOST_CALLS:
                raise UserError(f"a message has over {_MOST_CALLS:,} calls, the limit: split it")
            calls = [*map(_checked_call, calls if isinstance(calls, list | tuple) else [None])]
            message["tool_calls"] = self._escaping.escaped(calls, with_tags=True)
        return dict(message, role="system" if role == "developer" else message["role"])

    def _with_calls(self, messages: list[Json]) -> list[Json]:
        messages, syntax = _with_results_matched(messages), self.call_syntaxes[0]
        if syntax.between is None:
            messages = _one_call_at_a_time(messages)
        if self.is_plain or not self._shows("calls"):
            for message in (one for one in messages if "tool_calls" in one):
                functions = (call["function"] for call in message.pop("tool_calls"))
                calls = syntax.write([(one["name"], one["arguments"]) for one in functions])
                message["content"] = "\n".join(filter(None, (message["content"], calls)))
        if self.is_plain or not self._shows("results"):
            for result in (one for one in messages if one["role"] == "tool"):
                content = f"<tool_response>\n{result['content']}\n</tool_response>"
                result.clear()
                result.update(role="user", content=content)
        return messages

    def _with_known_roles(self, messages: list[Json]) -> list[Json]:
        """No message is dropped for its role or its place."""
        joined, texts = list[Json](), dict[int, list[str]]()  # of those that are to be joined
        for message in messages:
            if message["role"] == "system":
                is_late = any(one["role"] != "system" for one in joined[:2])
                if not self._shows("a late system" if is_late else "system"):
                    message["role"] = "user"
            follows_result = joined and (joined[-1]["role"], message["role"]) == ("tool", "user")
            if follows_result and self._shows("calls") and not self._shows("a user after results"):
                joined.append({"role": "assistant", "content": "..."})  # Mistral's turns alternate
            if joined and self._must_join(joined[-1], message):
                texts.setdefault(len(joined) - 1, [joined[-1]["content"]]).append(
                    message["content"]
                )
            else:
                joined.append(message)
        for place, some in texts.items():
            joined[place]["content"] = "\n\n".join(some)
        return joined

    def _must_join(self, first: Json, second: Json) -> bool:
        if first["role"] != second["role"] or first["role"] not in ("system", "user"):
            return False
        return first["role"] == "system" or not self._shows("two of a role")

    def _with_reasoning(self, message: Json) -> Json:
        given = [message.pop(key) for key in _REASONING_KEYS if key in message]
        if type(reasoning := next(filter(None, given), "")) is not str:
            raise UserError("a message's reasoning must be a text")
        if self._syntax.calls_lack_text and "tool_calls" in message:
            reasoning = "\n\n".join(filter(None, (reasoning, message["content"])))
            message["content"] = ""
        if not reasoning:
            return message
        if self._syntax.reasoning and self._syntax.reasoning.opener == "[THINK]":
            parts = [{"type": "thinking", "thinking": reasoning}]
            return message | {"content": [*parts, {"type": "text", "text": message["content"]}]}
        return message | dict.fromkeys(_REASONING_KEYS, reasoning)


def _checked_call(call: Any) -> Json:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and type(name := function.get("name")) is str):
        raise UserError('each of tool_calls is like {"id": "1", "function": {"name", "arguments"}}')
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
    except (ValueError, TypeError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise UserError(f"the arguments of a call of {name[:60]} are no JSON object: mend them")
    function = {"name": name, "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}


def _with_results_matched(messages: list[Json]) -> list[Json]:
    """Each gets its call's name and id, and they come in their calls' order."""
    ordered, calls = list[Json](), list[Json]()
    for are_results, some in groupby(messages, lambda one: one["role"] == "tool"):
        if not are_results:
            ordered += some
            calls = ordered[-1].get("tool_calls", [])
            continue
        left, places = dict(enumerate(calls)), []
        for result in (results := [*some]):
            places.append(place := _place_of(result, left))
            if call := left.pop(place, None):
                call["result"] = result
                result.setdefault("name", call["function"]["name"])
        ordered += (results[i] for i in sorted(range(len(results)), key=places.__getitem__))
    # Ids may be missing or repeat, and Mistral's templates take only those of nine characters.
    for number, call in enumerate(call for one in ordered for call in one.get("tool_calls", ())):
        call["id"] = call.pop("result", {})["tool_call_id"] = f"call{number:05}"[-9:]
    return ordered


def _place_of(result: Json, calls: dict[int, Json]) -> int:
    """That of its call: by the id, or else the first by the name, or else the first."""
    id, name = result.get("tool_call_id"), result.get("name")
    by_id = (place for place, call in calls.items() if id is not None and call["id"] == id)
    by_name = (place for place, call in calls.items() if call["function"]["name"] == name)
    return next(chain(by_id, by_name, calls), _MOST_CALLS)


def _one_call_at_a_time(messages: list[Json]) -> list[Json]:
    """Each further call of a turn follows the result of the one before it."""
    ordered, later = list[Json](), list[Json]()
    for message in messages:
        if message["role"] != "tool":
            ordered, later = ordered + later, []
        ordered.append(message)
        if calls := message.get("tool_calls"):
            later = [
                {"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]
            ]
            message["tool_calls"] = calls[:1]
        elif later:
            ordered.append(later.pop(0))
    return ordered + later
