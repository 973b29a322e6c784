"""Writing grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable

from bitlean.chat.markers import Markers
from bitlean.chat.schemas import Json

_ANY = "(?s:.)"


class Lark:
    """Its methods return expressions. Free text has no special token and no marker."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._names: dict[object, str] = {}
        self._bodies: dict[str, str] = {}

    def source(self, start: str) -> str:
        return "\n".join(
            f"{name}: {body}" for name, body in ({"start": start} | self._bodies).items()
        )

    def name_for(self, key: object, prefix: str = "rule") -> tuple[str, bool]:
        """Also tell whether it is new, and so needs `define`."""
        is_new = key not in self._names
        return self._names.setdefault(key, f"{prefix}{len(self._names)}"), is_new

    def define(self, name: str, body: str) -> str:
        self._bodies[name] = body or '""'
        return name

    def rule(self, *choices: str) -> str:
        body = " | ".join(choice or '""' for choice in choices)
        return self.define(self.name_for(body)[0], body)

    def terminal(self, body: str) -> str:
        return self.define(self.name_for(body, "LEXEME")[0], body)

    def json(self, schema: Json) -> str:
        return self.rule(f"%json {json.dumps(schema)}")

    def literal(self, text: str) -> str:
        return " ".join(map(_spelled, self._markers.split(text)))

    def is_plain(self, marker: str) -> bool:
        """Whether it starts with text, and not with a token of its own."""
        return isinstance(self._markers.split(marker)[0], str)

    def text(self, without: str = "", not_starting: Iterable[str] = (), count: str = "*") -> str:
        """With `count` characters. The markers that it avoids may be of either kind."""
        banned = [rf"\s*{self._start(one)}{_ANY}*" for one in not_starting if self.is_plain(one)]
        if without and self.is_plain(without):
            banned.append(f"{_ANY}*{self._start(without)}{_ANY}*")
        return self.terminal(" & ".join([f"/{_ANY}{count}/", *(f"~/{one}/" for one in banned)]))

    def until(self, marker: str, not_starting: Iterable[str] = (), count: str = "*") -> str:
        """Text, and the marker that ends it."""
        return self._then(self.text(marker, not_starting, count), marker)

    def after_space(self, marker: str) -> str:
        return self._then(r"/\s{0,2}/", marker)

    def _then(self, lexeme: str, marker: str) -> str:
        first, *others = map(_spelled, self._markers.split(marker))
        # The lexer never goes back, so a plain marker is a part of the lexeme before it.
        if self.is_plain(marker):
            return " ".join([self.terminal(f"{lexeme} {first}"), *others])
        return " ".join([lexeme, first, *others])

    def _start(self, marker: str) -> str:
        """A pattern for its first run of plain text. A last newline could start it again."""
        text = str(self._markers.split(marker)[0]).rstrip("\n")
        return re.sub(r"\W", lambda sign: rf"\x{ord(sign[0]):02x}", text)


def _spelled(part: str | int) -> str:
    return f"<[{part}]>" if isinstance(part, int) else json.dumps(part, ensure_ascii=False)
