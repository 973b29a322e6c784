"""JSON Schemas: checking that they can be enforced, and taking them apart."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any
from urllib.parse import unquote

from bitlean.errors import UserError

Json = dict[str, Any]

MOST_CHARACTERS = 2**20
# One line, as json.dumps writes it. Free whitespace would let a reply run on, and force no token.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_LAYOUT["json_allow_general_unicode_escapes"] = True  # some models write \u00f6 for a letter
_NOTES = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$comment", "$schema", "$defs", "definitions"),
}
_COMBINING = ("anyOf", "oneOf", "allOf")
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_UNENFORCEABLE = re.compile(r"\(\?<?[=!]|\\[bB1-9]")  # in a pattern
# llguidance's dates have a 29th of February in every year.
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_REAL_DATE = f"^({_LEAP_YEAR}-02-29|[0-9]{{4}}-(0[13-9]|1[0-2]|02-([01][0-9]|2[0-8]))).*$"
# The keyword to blame, where llguidance's message does not name it.
_BLAMED = {"regex": "pattern", "reference": "$ref", "resource": "$ref", "pointer": "$ref"}


class Schema:
    """A lenient one leaves out the keywords that cannot be enforced. Else they are refused."""

    def __init__(self, given: Any, what: str = "the schema", is_lenient: bool = False) -> None:
        given = given.model_json_schema() if hasattr(given, "model_json_schema") else given
        if not isinstance(given, Mapping):
            raise UserError(f"{what} must be a JSON Schema, as an object, or a pydantic model")
        # Its keys would all be unknown keywords, which hold a reply to nothing.
        if wrapper := given.keys() & {"schema", "json_schema"}:
            raise UserError(f"{what} is wrapped as for OpenAI: give what is under {min(wrapper)!r}")
        try:
            text = json.dumps(dict(given), allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"{what} is not JSON: {error}") from None
        if len(text) > MOST_CHARACTERS:
            raise UserError(f"{what} has over {MOST_CHARACTERS:,} characters: shorten it")
        self.what, self.is_lenient, self.root = what, is_lenient, json.loads(text)

    def prepared(self) -> "Schema":
        """Change it to what the grammar is to follow."""
        for part in (parts := [*_parts(self.root)]):
            self._mend(part)
        self._close(parts)
        return self

    def _mend(self, part: Json) -> None:
        if self.is_lenient and _UNENFORCEABLE.search(str(part.get("pattern"))):
            del part["pattern"]
        if self.is_lenient and not str(part.get("$ref", "#")).startswith("#"):
            del part["$ref"]
        if part.get("format") in ("date", "date-time"):
            part.setdefault("pattern", _REAL_DATE)
        least, required = part.get("minProperties"), part.get("required")
        count = len(required) if isinstance(required, list) else 0
        if not self.is_lenient and isinstance(least, int) and least > count + (not count):
            raise self.refusal("minProperties, since a reply could repeat a key")

    def _close(self, parts: list[Json]) -> None:
        """Let objects have only the keys that they list, or a small model would make up more."""
        # Where schemas are combined, one may need keys that another does not list.
        if any("oneOf" in part or _is_combined(part) for part in parts):
            parts = [] if _is_combined(self.root) else [self.root]
        for part in parts:
            listed, required = part.get("properties"), part.get("required", [])
            if isinstance(listed, dict) and isinstance(required, list):
                is_whole = (
                    all(str(key) in listed for key in required) and "minProperties" not in part
                )
                if is_whole and (listed or part is self.root):
                    part.setdefault("additionalProperties", False)

    def accepts(self, part: Json, value: Any) -> bool:
        """Whether a part's grammar could have written the value."""
        import llguidance  # slow to import

        tokens = llguidance.LLTokenizer("byte")
        grammar = llguidance.LLMatcher.grammar_from_json_schema(self.for_grammar(part))
        matcher = llguidance.LLMatcher(tokens, grammar, log_level=0)
        ids = tokens.tokenize_str(as_json(value))
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    def for_grammar(self, part: Json | None = None) -> Json:
        """The whole or a part of it, as llguidance takes it."""
        options = {"x-guidance": _LAYOUT | {"lenient": self.is_lenient}}
        if part is None or '"$ref"' not in json.dumps(part):
            return (self.root if part is None else part) | options
        # References start at the root, so that goes along.
        text = json.dumps(part | {"$defs": {"root": self.root}})
        return dict(json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))) | options

    def check(self) -> None:
        from llguidance import LLMatcher  # slow to import

        grammar = LLMatcher.grammar_from_json_schema(self.for_grammar())
        is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
        if is_error:
            cause = " ".join(messages[0].split())[:300]
            blamed = next((k for word, k in _BLAMED.items() if word in cause.lower()), None)
            raise self.refusal(f"{blamed}: {cause}" if blamed else cause)

    def refusal(self, cause: str) -> UserError:
        return UserError(f"{self.what} cannot be enforced ({cause}). Change that, or leave it out")

    def choices(self, part: Any, followed: set[str] | None = None) -> Iterator[Json]:
        """What a value may be. Each is a `const`, has one `type`, or cannot be taken apart."""
        if not isinstance(part, dict):
            yield from self.choices({}) if part else ()
            return
        own = {key: value for key, value in part.items() if not _is_note(key)}
        keys, kind, followed = own.keys(), own.get("type"), set() if followed is None else followed
        if keys == {"$ref"} or (keys == {"$ref", "type"} and part is self.root):
            if own["$ref"] not in followed:  # or else its choices are among these already
                followed.add(own["$ref"])
                yield from self.choices(self._referred(own["$ref"]), followed)
        elif keys == {"anyOf"} or (keys == {"allOf"} and len(own["allOf"]) == 1):
            for one in own[min(keys)]:
                yield from self.choices(one, followed)
        elif isinstance(kind, list):
            for one in kind:
                yield from self.choices(own | {"type": one}, followed)
        elif keys - {"type"} in ({"enum"}, {"const"}):
            values = own.get("enum", [own.get("const")])
            yield from ({"const": value} for value in values if is_of_type(value, kind))
        elif own == {"type": "boolean"}:
            yield from ({"const": True}, {"const": False})
        elif own == {"type": "null"}:
            yield {"const": None}
        else:
            yield from [own] if own else self.choices({"type": [*dict.fromkeys(_TYPES.values())]})

    def _referred(self, reference: str) -> Any:
        def inner(holder: Any, step: str) -> Any:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            return holder[int(key) if isinstance(holder, list) else key]

        try:
            if not re.match("#(/|$)", reference):
                raise LookupError
            return reduce(inner, reference.split("/")[1:], self.root)
        except (LookupError, TypeError, ValueError):
            raise self.refusal(f"its $ref {reference[:80]} leads nowhere") from None


def _parts(part: Any) -> Iterator[Json]:
    """A schema, and those within it."""
    if not isinstance(part, dict):
        return
    yield part
    for keyword, inner in part.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(inner, dict):
            inner = [*inner.values()]
        elif keyword not in ("items", "prefixItems", "additionalProperties", *_COMBINING):
            continue
        for one in inner if isinstance(inner, list) else [inner]:
            yield from _parts(one)


def _is_combined(part: Json) -> bool:
    others = part.keys() & {"$ref", *_COMBINING}
    has_own = part.keys() & {"properties", "required", "items", "minProperties", "enum", "const"}
    return (isinstance(both := part.get("allOf"), list) and len(both) > 1) or len(others) + bool(
        has_own
    ) > 1


def _is_note(keyword: str) -> bool:
    return keyword in _NOTES or bool(re.match("x-", keyword))


def as_json(value: Any) -> str:
    """As the grammar lays it out."""
    return json.dumps(value, ensure_ascii=False)


def is_of_type(value: Any, kind: str | None) -> bool:
    own = _TYPES[type(value)]
    return kind in (None, own) or (kind, own) == ("number", "integer")


def has_only(part: Json, kind: str, *keywords: str) -> bool:
    return part.get("type") == kind and part.keys() <= {"type", *keywords}
