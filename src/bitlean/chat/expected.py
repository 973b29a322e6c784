"""What one reply may be, and the grammar that holds it to that."""

from typing import NamedTuple

from bitlean.chat.lark import Lark
from bitlean.chat.markers import Markers
from bitlean.chat.schemas import Schema
from bitlean.chat.syntaxes import CallSyntax, Syntax
from bitlean.chat.tools import Tools


class Expected(NamedTuple):
    """The grammar and the parser both follow this."""

    syntax: Syntax  # with only the kinds of call that this reply may use
    markers: Markers
    tools: Tools
    schema: Schema | None
    may_reason: bool
    is_reasoning: bool  # the prompt has opened it

    @property
    def schemas(self) -> list[Schema]:
        return [*self.tools.schemas.values(), *filter(None, [self.schema])]

    def grammar(self) -> str:
        lark, reasoning = Lark(self.markers), self.syntax.reasoning
        body = lark.rule(*self._bodies(lark))
        if not (reasoning and self.may_reason):
            return lark.source(body)
        # Free text has its own spaces.
        is_free = not (self.schema or self.tools.is_required)
        gap = lark.literal(reasoning.after) or ("" if is_free else r"/\n{1,2}/?")
        rest = f"{lark.until(reasoning.closer)} {gap}"
        if self.is_reasoning:
            return lark.source(f"{rest} {body}")
        opener = reasoning.opener
        opening = lark.after_space(opener) if lark.is_plain(opener) else lark.literal(opener)
        return lark.source(f"({opening} {rest})? {body}")

    def _bodies(self, lark: Lark) -> list[str]:
        """The choices for what follows the reasoning."""
        syntax, header = self.syntax, lark.literal(self.syntax.answer_header)
        if self.tools.is_required or self.schema or header:
            calls = [f"{lark.literal(one.opener)} {self._calls(lark, one)}" for one in syntax.calls]
            answer = lark.json(self.schema.for_grammar()) if self.schema else lark.text()
            return calls if self.tools.is_required else [f"{header} {answer}", *calls]
        firsts = [one.opener for one in syntax.calls if one.is_first]
        firsts += [syntax.reasoning.opener] if syntax.reasoning else []
        anywhere = next((one.opener for one in syntax.calls if not one.is_first), "")
        bodies = [lark.text(anywhere, firsts)]
        for one in syntax.calls:
            start = lark.after_space(one.opener) if one.is_first else lark.until(one.opener, firsts)
            bodies.append(f"{start} {self._calls(lark, one)}")
        return bodies

    def _calls(self, lark: Lark, syntax: CallSyntax) -> str:
        """What follows the opener."""
        any_tool = lark.rule(
            *(
                f"{lark.literal(name + syntax.after_name)} {syntax.notation.rule(lark, schema)}"
                for name, schema in self.tools.schemas.items()
            )
        )
        call = f"{any_tool} {lark.literal(syntax.after_arguments)}"
        more = ""
        if syntax.between and self.tools.are_parallel:
            more = f"({lark.literal(syntax.between)} {call})*"
        return f"{lark.literal(syntax.before_name)} {call} {more} {lark.literal(syntax.closer)}"
