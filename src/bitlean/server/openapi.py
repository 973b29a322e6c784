"""The OpenAPI document, from the table of routes."""

from importlib.metadata import version
from typing import Any

from pydantic.json_schema import models_json_schema
from starlette.routing import compile_path

from bitlean.server.call import Route

_REFUSALS = {
    "400": "The body is not JSON, an input is empty, or OpenAI's prompt is past the context.",
    "404": "There is no model of that name.",
    "408": "The body came too slowly.",
    "413": "The body is too large.",
    "422": "A field is wrong or not supported, or a limit is passed.",
    "424": "The model is of another kind.",
    "429": "The queue is full.",
}
_IN_PATH = {"in": "path", "required": True, "schema": {"type": "string"}}


def document(routes: list[Route]) -> dict[str, Any]:
    references, schemas = models_json_schema(
        [(route.body, "validation") for route in routes if route.body],
        ref_template="#/components/schemas/{model}",
    )
    paths: dict[str, Any] = {}
    for route in routes:
        replies = {"200": str(route.handler.__doc__), **(_REFUSALS if route.body else {})}
        operation: dict[str, Any] = {"summary": route.handler.__name__.replace("_", " ")}
        replies["403"] = "A web page of another site has sent this."
        if route.needs_key:
            replies["401"] = "The server has a key, and this is not it."
            operation["security"] = [{}, {"key": []}]
        if route.body:
            content = {"application/json": {"schema": references[route.body, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        operation["responses"] = {status: {"description": text} for status, text in replies.items()}
        for path in route.paths:
            _, template, names = compile_path(path)
            paths.setdefault(template, {})[route.method.lower()] = operation
            if names:
                paths[template]["parameters"] = [_IN_PATH | {"name": name} for name in names]
    return {
        "openapi": "3.1.0",
        "info": {"title": "bitlean", "version": version("bitlean")},
        "paths": paths,
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
