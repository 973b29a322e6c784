"""The tools that a caller offers, and the calls that a model makes of them."""

import os
import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from bitlean.chat.schemas import Json, Schema, as_json
from bitlean.errors import UserError

MOST_TOOLS = 512
_NAME = re.compile(r"[A-Za-z0-9_./-]{1,128}")
_TOOL = '{"type": "function", "function": {"name": "f", "parameters": {...}}}'


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: Json

    @classmethod
    def new(cls, name: str, arguments: Json) -> "ToolCall":
        return cls(f"call_{os.urandom(12).hex()}", name, arguments)

    def as_openai(self) -> Json:
        function = {"name": self.name, "arguments": as_json(self.arguments)}
        return {"id": self.id, "type": "function", "function": function}


class Tools(NamedTuple):
    described: list[Json]  # for the prompt
    schemas: dict[str, Schema]  # of those that the reply may call, by their names
    is_required: bool
    are_parallel: bool


NO_TOOLS = Tools([], {}, False, False)


def checked_tools(tools: Any, choice: Any, are_parallel: bool | None) -> Tools:
    """All three are as OpenAI takes them."""
    if not isinstance(tools := tools or [], list | tuple):
        raise UserError(f"tools must be a list, each like {_TOOL}")
    if len(tools) > MOST_TOOLS:
        raise UserError(
            f"there are {len(tools):,} tools, over the limit of {MOST_TOOLS}: send fewer"
        )
    described, schemas = [], {}
    for function in map(_function_of, tools):
        if (name := function["name"]) in schemas:
            raise UserError(f"two tools are called {name}: rename one")
        given = function.get("parameters") or {"type": "object", "properties": {}}
        schemas[name] = schema = Schema(given, f"the schema of {name}", not function.get("strict"))
        if schema.root.setdefault("type", "object") != "object":
            raise UserError(f"the parameters of {name} must have the type object")
        # Some templates fail without a description.
        own = {"name": name, "description": function.get("description") or ""}
        described.append(
            {"type": "function", "function": own | {"parameters": deepcopy(schema.root)}}
        )
        schema.prepared()
    chosen = _chosen(schemas, "auto" if choice is None else choice)
    is_named = isinstance(choice, Mapping)
    return Tools(
        described,
        chosen,
        is_named or choice == "required",
        are_parallel is not False and not is_named,
    )


def _function_of(tool: Any) -> Mapping[str, Any]:
    is_function = isinstance(tool, Mapping) and tool.get("type", "function") == "function"
    if not (is_function and isinstance(function := tool.get("function"), Mapping)):
        raise UserError(f"each of the tools must be like {_TOOL}")
    if not (isinstance(name := function.get("name"), str) and _NAME.fullmatch(name)):
        raise UserError(
            f"a tool's name has 1 to 128 letters, digits and signs of _./-, unlike {name!r:.60}"
        )
    return function


def _chosen(schemas: dict[str, Schema], choice: Any) -> dict[str, Schema]:
    if choice in ("none", "auto") or (choice == "required" and schemas):
        return {} if choice == "none" else schemas
    if choice == "required":
        raise UserError("tool_choice is required, and there are no tools: give some")
    if not (isinstance(choice, Mapping) and isinstance(choice.get("function"), Mapping)):
        raise UserError(
            'tool_choice must be "none", "auto", "required" or {"type": "function", "function": '
            f'{{"name": "f"}}}}, not {choice!r:.60}'
        )
    if (name := str(choice["function"].get("name"))) not in schemas:
        raise UserError(f"tool_choice names {name[:60]!r}, which is none of the tools")
    return {name: schemas[name]}
