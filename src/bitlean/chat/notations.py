"""The ways in which models write a call's arguments: each with its grammar and its reader.

A value that a notation has no form for, such as a text with a pattern, is written as JSON. So
llguidance enforces its schema, and every reader takes JSON anywhere.
"""

import ast
import json
import re
import sys
from typing import Any, ClassVar

from bitlean.chat.lark import Lark
from bitlean.chat.markers import Markers
from bitlean.chat.schemas import Json, Schema, as_json, has_only, is_of_type

_KEY = r"[A-Za-z0-9_$][A-Za-z0-9_$.-]*"
_OBJECT_KEYWORDS = ("properties", "required", "additionalProperties")
# JSON has no way to pass infinity on, which 1e999 would become.
_DECODER = json.JSONDecoder(
    parse_float=lambda text: max(-sys.float_info.max, min(float(text), sys.float_info.max)),
    parse_constant=str,
)


def _is_free_text(part: Json) -> bool:
    return has_only(part, "string", "minLength", "maxLength")


def _count(part: Json) -> str:
    """Of a text's characters, in a pattern."""
    least, most = int(part.get("minLength", 0)), part.get("maxLength")
    return f"{{{least},{'' if most is None else int(most)}}}"


class Cursor:
    """A place in marked text. Where the text is not as expected, or ends, it raises ValueError."""

    def __init__(self, text: str, markers: Markers) -> None:
        self.text, self.at, self.markers = text, 0, markers

    def match(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern, re.DOTALL).match(self.text, self.at):
            self.at = found.end()
        return found

    def skips(self, literal: str) -> bool:
        """Its spaces may be missing: SentencePiece drops a first one."""
        words = map(re.escape, self.markers.marked(literal).split())
        return bool(self.match(r"\s*" + r"\s*".join(words)))

    def expect(self, literal: str) -> None:
        if not self.skips(literal):
            raise ValueError(f"{literal!r} is missing")

    def until(self, literal: str) -> str:
        start, end = self.at, self.text.index(marked := self.markers.marked(literal), self.at)
        self.at = end + len(marked)
        return self.text[start:end]

    def json(self) -> Any:
        self.match(r"\s*")
        value, self.at = _DECODER.raw_decode(self.text, self.at)
        return value


class Notation:
    """JSON, unless a subclass says otherwise."""

    marks: ClassVar[tuple[str, ...]] = ()  # the texts that may be tokens of their own

    def write(self, arguments: Json) -> str:
        return as_json(arguments)

    def rule(self, lark: Lark, schema: Schema) -> str:
        return lark.json(schema.for_grammar())

    def read(self, cursor: Cursor, schema: Schema) -> Any:
        return cursor.json()


class _Members(Notation):
    """Each argument stands by itself, as a key and a value."""

    before_key, after_key, after_value, separator = "", "", "", ""
    sorts_keys = False

    def _key(self, key: str) -> str:
        return key if re.fullmatch(_KEY, key) else as_json(key)

    def _spellings(self, value: Any) -> list[str]:
        """The first is the one that the model's template writes. Each has its own for a text."""
        return [as_json(value)] if isinstance(value, list | dict) else [str(value), as_json(value)]

    def _choice(self, lark: Lark, schema: Schema, part: Json) -> str:
        if "const" in part and len(part) == 1:
            return lark.rule(*map(lark.literal, self._spellings(part["const"])))
        return lark.json(schema.for_grammar(part))

    def _value(self, lark: Lark, schema: Schema, part: Any) -> str:
        # By name, since a schema may contain itself.
        name, is_new = lark.name_for((schema, json.dumps(part)))
        if is_new:
            if not (choices := [*schema.choices(part)]):
                raise schema.refusal(f"no value fits {json.dumps(part)[:80]}")
            lark.define(name, self._any_of(lark, schema, choices))
        return name

    def _any_of(self, lark: Lark, schema: Schema, choices: list[Json]) -> str:
        return lark.rule(*(self._choice(lark, schema, one) for one in choices))

    def write(self, arguments: Json) -> str:
        return self.separator.join(
            f"{self.before_key}{self._key(key)}{self.after_key}{self._spellings(value)[0]}"
            + self.after_value
            for key, value in arguments.items()
        )

    def rule(self, lark: Lark, schema: Schema) -> str:
        root, *others = schema.choices(schema.root)
        if not schema.is_lenient and (others or not has_only(root, "object", *_OBJECT_KEYWORDS)):
            keyword = min(root.keys() - {"type", *_OBJECT_KEYWORDS}, default="anyOf")
            raise schema.refusal(f"this model's way to write calls has no form for {keyword}")
        return self._members(lark, schema, root)

    def _members(self, lark: Lark, schema: Schema, part: Json) -> str:
        required, others = part.get("required", ()), part.get("additionalProperties", True)
        properties, separator = part.get("properties", {}), lark.literal(self.separator)
        properties = properties | {key: others for key in required if key not in properties}
        if others is not False and not properties:
            key = f"{lark.literal(self.before_key)} /{_KEY}/ {lark.literal(self.after_key)}"
            member = lark.rule(f"{key} {self._value(lark, schema, others)}")
            return f"({member} ({separator} {member})*)?"
        # From the last key back: what may follow where nothing is written yet, and where some is.
        from_start = from_later = ""
        for key in reversed(sorted(properties) if self.sorts_keys else properties):
            if properties[key] is False:
                continue
            opening = lark.literal(self.before_key + self._key(key) + self.after_key)
            member = f"{opening} {self._value(lark, schema, properties[key])} {from_later}"
            is_needed = key in required
            from_start = lark.rule(member, *([] if is_needed else [from_start]))
            from_later = lark.rule(f"{separator} {member}", *([] if is_needed else [from_later]))
        return from_start


class Xml(_Members):
    """Qwen3.5's. A text stands bare, so only the schema tells "1" from 1."""

    before_key, after_key, after_value = "<parameter=", ">\n", "\n</parameter>\n"
    marks = (before_key, after_value)

    def _key(self, key: str) -> str:
        return key

    def _spellings(self, value: Any) -> list[str]:
        if isinstance(value, str):
            return [value]
        return super()._spellings(value)

    def _any_of(self, lark: Lark, schema: Schema, choices: list[Json]) -> str:
        if any(one == {"type": "string"} for one in choices):  # which takes in all the others
            return lark.until(self.after_value)
        # The end is a part of a constant's lexeme, or one constant could hide another.
        return lark.rule(*(self._ended(lark, schema, one) for one in choices))

    def _ended(self, lark: Lark, schema: Schema, part: Json) -> str:
        if _is_free_text(part):
            return lark.until(self.after_value, count=_count(part))
        if part.keys() == {"const"}:
            spellings = self._spellings(part["const"])
            return lark.rule(*(lark.literal(one + self.after_value) for one in spellings))
        return f"{lark.json(schema.for_grammar(part))} {lark.literal(self.after_value)}"

    def read(self, cursor: Cursor, schema: Schema) -> Any:
        root, arguments = next(schema.choices(schema.root)), {}
        while cursor.skips(self.before_key):
            key = cursor.until(self.after_key)
            part = root.get("properties", {}).get(key, root.get("additionalProperties", True))
            arguments[key] = self._typed(cursor.until(self.after_value), schema, part)
        return arguments

    def _typed(self, text: str, schema: Schema, whole: Any) -> Any:
        for part in (choices := [*schema.choices(whole)]):
            if part.keys() == {"const"} and text in self._spellings(part["const"]):
                return part["const"]
        try:
            value = _DECODER.decode(text)
        except ValueError:
            return text
        others = [one for one in choices if one.keys() != {"const"} and not _is_free_text(one)]
        others = [one for one in others if is_of_type(value, one.get("type"))]
        if any(map(_is_free_text, choices)):  # then the grammar has not held it to the others
            others = [one for one in others if schema.accepts(one, value)]
        return value if others else text


class _Nested(_Members):
    """Its lists have values in the same notation."""

    def _choice(self, lark: Lark, schema: Schema, part: Json) -> str:
        if _is_free_text(part):
            return self._text(lark, schema, part)
        is_list = has_only(part, "array", "items", "minItems", "maxItems")
        if not (is_list and isinstance(part.get("items", {}), dict) and part.get("maxItems") != 0):
            return super()._choice(lark, schema, part)
        item = self._value(lark, schema, part.get("items", {}))
        least, most = int(part.get("minItems", 0)), part.get("maxItems")
        count = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        more = "" if most == 1 else f"({lark.literal(self.separator)} {item}){count}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _text(self, lark: Lark, schema: Schema, part: Json) -> str:
        raise NotImplementedError

    def _read_text(self, cursor: Cursor) -> str | None:
        raise NotImplementedError

    def read(self, cursor: Cursor, schema: Schema) -> Any:
        return self._read_members(cursor, self.after_key)

    def _read_members(self, cursor: Cursor, after_key: str) -> Json:
        members = {}
        while key := cursor.match(rf'\s*(?:({_KEY})|(?="))'):
            name = key[1] or cursor.json()
            cursor.expect(after_key)
            members[name] = self._read_value(cursor)
            cursor.skips(",")
        return members

    def _read_value(self, cursor: Cursor) -> Any:
        if (text := self._read_text(cursor)) is not None:
            return text
        if word := cursor.match(r"\s*(True|False|None)"):
            return ast.literal_eval(word[1])
        if cursor.skips("{"):
            members = self._read_members(cursor, ":")
            cursor.expect("}")
            return members
        if not cursor.skips("["):
            return cursor.json()
        items = []
        while not cursor.skips("]"):
            items.append(self._read_value(cursor))
            cursor.skips(",")
        return items


class Python(_Nested):
    """LFM2's keyword arguments."""

    after_key, separator = "=", ", "
    _CHARACTER = r"""(?:[^\x27\\\x00-\x1f]|\\[\x27\x22\\nrt])"""  # between single quotes

    def _spellings(self, value: Any) -> list[str]:
        if isinstance(value, str):
            is_simple = re.fullmatch(f"{self._CHARACTER}*", value) and "\\" not in value
            return [as_json(value), *([f"'{value}'"] if is_simple else [])]
        return super()._spellings(value)

    def _text(self, lark: Lark, schema: Schema, part: Json) -> str:
        single = lark.terminal(rf"/\x27{self._CHARACTER}{_count(part)}\x27/")
        return lark.rule(single, lark.json(schema.for_grammar(part)))

    def _read_text(self, cursor: Cursor) -> str | None:
        if not (found := cursor.match(rf"\s*('{self._CHARACTER}*')")):
            return None
        return str(ast.literal_eval(cursor.markers.unmarked(found[1])))


class Gemma(_Nested):
    """Gemma 4's, with bare keys, and with a token of its own for quotes."""

    after_key, separator, sorts_keys = ":", ",", True
    _QUOTE = '<|"|>'
    marks = (_QUOTE,)

    def _spellings(self, value: Any) -> list[str]:
        if isinstance(value, str):
            return [self._QUOTE + value + self._QUOTE]
        if isinstance(value, list):
            return [f"[{','.join(self._spellings(item)[0] for item in value)}]"]
        return [f"{{{self.write(value)}}}" if isinstance(value, dict) else as_json(value)]

    def _choice(self, lark: Lark, schema: Schema, part: Json) -> str:
        if has_only(part, "object", *_OBJECT_KEYWORDS):
            return f'"{{" {self._members(lark, schema, part)} "}}"'
        return super()._choice(lark, schema, part)

    def _text(self, lark: Lark, schema: Schema, part: Json) -> str:
        text = lark.until(self._QUOTE, count=_count(part))
        return f"{lark.literal(self._QUOTE)} {text}"

    def _read_text(self, cursor: Cursor) -> str | None:
        return cursor.until(self._QUOTE) if cursor.skips(self._QUOTE) else None
