"""From a chat and what is asked of its reply, to a prompt and what to expect."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from bitlean.chat.expected import Expected
from bitlean.chat.history import History
from bitlean.chat.markers import Markers
from bitlean.chat.schemas import Schema
from bitlean.chat.syntaxes import Syntax, syntax_of
from bitlean.chat.tools import NO_TOOLS, Tools, checked_tools
from bitlean.errors import UserError
from bitlean.text.prompts import Prompts
from bitlean.text.tokenization import Tokenization

# With the three that gpt-oss's template knows.
EFFORTS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium"}
EFFORTS |= dict.fromkeys(("high", "xhigh", "max"), "high")


class Chat(NamedTuple):
    """As the caller gave it, in OpenAI's shapes. Nothing is checked yet."""

    messages: Any
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    schema: Any = None
    reasoning_effort: str | None = None
    variables: Mapping[str, Any] | None = None  # of the template


class Prompt(NamedTuple):
    ids: list[int]
    expected: Expected | None = None  # without it, the reply is text that continues the prompt
    needs_grammar: bool = False


def with_schema(ids: list[int], schema: Any, tokenization: Tokenization) -> Prompt:
    """For a prompt that is no chat."""
    markers = Markers(tokenization.tokenizer, ())
    return Prompt(
        ids,
        Expected(Syntax(None, ()), markers, NO_TOOLS, Schema(schema).prepared(), False, False),
        True,
    )


class Chats:
    """One model's."""

    def __init__(self, tokenization: Tokenization, prompts: Prompts) -> None:
        self._tokenization, self._prompts = tokenization, prompts
        self._syntax = syntax_of(tokenization)
        self.reasons = self._syntax.reasoning is not None
        self._history = History(prompts.rendered, self._syntax, prompts.escaping)
        self._markers: dict[bool, Markers] = {}  # by whether calls are among them

    def prompt(self, chat: Chat) -> Prompt:
        try:
            return self._prompt(chat)
        except RecursionError:
            raise UserError(
                "the chat, a tool or the schema is nested too deeply: flatten it"
            ) from None

    def _prompt(self, chat: Chat) -> Prompt:
        tools = checked_tools(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
        schema = None if chat.schema is None else Schema(chat.schema).prepared()
        variables = self._variables(chat)
        messages, listed = self._history.for_template(chat.messages, tools.described)
        text = self._prompts.rendered(messages, variables | listed)
        reasoning, is_off = self._syntax.reasoning, variables.get("enable_thinking") is False
        is_open = is_closed = False
        if reasoning and not self._syntax.header_end:
            is_open, is_closed = (text.rstrip().endswith(one.strip()) for one in reasoning[:2])
            if is_open and is_off:  # this template has no way to turn it off
                text, is_open, is_closed = f"{text}\n{reasoning.closer}\n\n", False, True
        syntax = self._syntax_for(tools, schema)
        expected = Expected(
            syntax, self._markers_of(syntax), tools, schema, not (is_off or is_closed), is_open
        )
        is_told = is_closed or "enable_thinking" in (self._tokenization.template or "")
        must_ban = bool(reasoning and is_off and not is_told)
        return Prompt(
            self._prompts.of_rendered(text), expected, bool(tools.described or schema or must_ban)
        )

    def _variables(self, chat: Chat) -> dict[str, Any]:
        variables = dict(chat.variables or {})
        if "messages" in variables:
            raise UserError("chat_template_kwargs cannot have messages: leave that out")
        if (effort := chat.reasoning_effort) is not None:
            if effort not in EFFORTS:
                raise UserError(f"reasoning_effort must be one of {', '.join(EFFORTS)}")
            given = {"enable_thinking": effort != "none", "reasoning_effort": EFFORTS[effort]}
            variables = given | variables
        return dict(self._prompts.escaping.escaped(variables))

    def _syntax_for(self, tools: Tools, schema: Schema | None) -> Syntax:
        calls = self._history.call_syntaxes if tools.schemas else ()
        if schema and not tools.is_required:
            # No call starts within the JSON, and none as JSON does.
            calls = tuple(one._replace(is_first=True) for one in calls if one.opener[0] != "{")
        return self._syntax._replace(calls=calls)

    def _markers_of(self, syntax: Syntax) -> Markers:
        if (has_calls := bool(syntax.calls)) not in self._markers:
            calls = self._history.call_syntaxes if has_calls else ()
            texts = [*(syntax.reasoning or ()), syntax.answer_header]
            texts += [text for one in calls for text in one.texts]
            self._markers[has_calls] = Markers(self._tokenization.tokenizer, texts)
        return self._markers[has_calls]
