"""How each family marks its reasoning and its calls, and which of those ways a model has."""

import re
from typing import NamedTuple

from bitlean.chat.notations import Cursor, Gemma, Notation, Python, Xml
from bitlean.chat.schemas import Json, Schema
from bitlean.text.tokenization import Tokenization


class Reasoning(NamedTuple):
    opener: str
    closer: str
    after: str = ""  # what stands between it and the answer, if not space


class CallSyntax(NamedTuple):
    """opener before_name NAME after_name ARGUMENTS after_arguments (between NAME ...)* closer"""

    opener: str  # from which on a reply is calls
    before_name: str
    after_name: str
    notation: Notation
    after_arguments: str
    between: str | None  # if a reply may have several
    closer: str = ""
    is_first: bool = False  # it counts only where the answer starts

    @property
    def texts(self) -> list[str]:
        return [*(part for part in self if isinstance(part, str)), *self.notation.marks]

    def write(self, calls: list[tuple[str, Json]]) -> str:
        each = (
            name + self.after_name + self.notation.write(arguments) + self.after_arguments
            for name, arguments in calls
        )
        return self.opener + self.before_name + (self.between or "").join(each) + self.closer

    def read(self, cursor: Cursor, schemas: dict[str, Schema], is_later: bool) -> tuple[str, Json]:
        """Raises ValueError while the call is not whole."""
        cursor.expect((self.between or "") if is_later else self.opener + self.before_name)
        if not (name := cursor.match(r"\s*([A-Za-z0-9_./-]+)")) or name[1] not in schemas:
            raise ValueError("no tool has that name")
        cursor.expect(self.after_name)
        arguments = self.notation.read(cursor, schemas[name[1]])
        cursor.expect(self.after_arguments)
        return name[1], arguments


_JSON, _NAME, _ARGUMENTS = Notation(), '{"name": "', '", "arguments": '


def _in_a_list(opener: str, start: str = "[") -> CallSyntax:
    return CallSyntax(opener, start + _NAME, _ARGUMENTS, _JSON, "}", f", {_NAME}", "]")


def _of_llama(opener: str, before_name: str = "", is_first: bool = True) -> CallSyntax:
    return CallSyntax(opener, before_name, '", "parameters": ', _JSON, "}", None, "", is_first)


def _of_gpt_oss(opener: str, after_name: str) -> CallSyntax:
    return CallSyntax(opener, "", f"{after_name}json<|message|>", _JSON, "", None, "", True)


HERMES = CallSyntax(
    "<tool_call>", f"\n{_NAME}", _ARGUMENTS, _JSON, "}\n</tool_call>", f"\n<tool_call>\n{_NAME}"
)
_QWEN3_5 = CallSyntax(
    "<tool_call>",
    "\n<function=",
    ">\n",
    Xml(),
    "</function>\n</tool_call>",
    "\n<tool_call>\n<function=",
)
_GEMMA_4 = CallSyntax("<|tool_call>", "call:", "{", Gemma(), "}<tool_call|>", "<|tool_call>call:")
_LFM2 = CallSyntax("<|tool_call_start|>", "[", "(", Python(), ")", ", ", "]<|tool_call_end|>")
_MINISTRAL = CallSyntax("[TOOL_CALLS]", "", "[ARGS]", _JSON, "", "[TOOL_CALLS]")
_LLAMA = (
    _of_llama(_NAME),
    _of_llama('{"type": "function", "name": "'),
    _of_llama("<|python_tag|>", _NAME, is_first=False),
)
_GPT_OSS = (
    _of_gpt_oss(" to=functions.", "<|channel|>commentary "),
    _of_gpt_oss("<|channel|>commentary to=functions.", " <|constrain|>"),
)

# The first whose sign is in the template holds. Some signs are only among the tokens.
_CALLS = (
    ("<parameter=", (_QWEN3_5,)),
    ("<|tool_call>", (_GEMMA_4,)),
    ("[ARGS]", (_MINISTRAL,)),
    ("[TOOL_CALLS] [", (_in_a_list("[TOOL_CALLS]", " ["),)),
    ("[TOOL_CALLS]", (_in_a_list("[TOOL_CALLS]"),)),
    ("<tool_call>", (HERMES,)),
    ("ipython", _LLAMA),
    ("<|tool_call_start|>", (_LFM2,)),
    ("<|tool_call|>", (_in_a_list("<|tool_call|>"),)),
)
_REASONINGS = (
    Reasoning("<think>", "</think>"),
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<|channel>thought\n", "<channel|>"),
)


class Syntax(NamedTuple):
    """All of one model's."""

    reasoning: Reasoning | None
    calls: tuple[CallSyntax, ...]  # none, if its template has no way that is known here
    # gpt-oss's reply is several messages. Each has a header, which names its channel.
    header_end: str = ""
    answer_header: str = ""

    @property
    def calls_lack_text(self) -> bool:
        """Whether its template has a place only for reasoning before calls."""
        return self.calls in (_GPT_OSS, (_GEMMA_4,))


def syntax_of(tokenization: Tokenization) -> Syntax:
    template = re.sub(r"\{#.*?#\}", "", tokenization.template or "", flags=re.DOTALL)

    def has_token(text: str) -> bool:
        return tokenization.tokenizer.token_to_id(text) is not None

    if has_token("<|channel|>") and has_token("<|message|>"):
        analysis = Reasoning("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant")
        return Syntax(analysis, _GPT_OSS, "<|message|>", "<|channel|>final<|message|>")
    reasonings = (one for one in _REASONINGS if one.closer in template or one.opener in template)
    calls = [some for sign, some in _CALLS if sign in template]
    calls += [some for sign, some in _CALLS[-2:] if has_token(sign)]
    return Syntax(next(reasonings, None), calls[0] if calls else ())
