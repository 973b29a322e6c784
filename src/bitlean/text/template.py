"""Chat templates: finding a model's, and rendering it in Jinja's sandbox."""

import json
import re
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from bitlean.errors import UserError
from bitlean.files.json_files import optional_json

_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(?=\s*-?%\})")


def saved_template(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text("utf-8")
    saved = optional_json(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(saved, list):
        saved = {entry["name"]: entry["template"] for entry in saved}
    return saved.get("default") if isinstance(saved, dict) else saved


def rendered(source: str, messages: list[Any], variables: dict[str, Any], remedy: str) -> str:
    """Whatever the template raises becomes a UserError, which ends in `remedy`."""
    defaults = {"add_generation_prompt": False, "tools": None, "documents": None}
    try:
        return str(_compiled(source).render(defaults | variables, messages=messages))
    except Exception as error:  # a template can raise anything
        raise UserError(f"the model's chat template fails: {error}. {remedy}") from None


def _fail(message: str) -> NoReturn:
    raise ValueError(message)


@lru_cache(maxsize=8)
def _compiled(source: str) -> Any:
    """In Jinja's sandbox, with what transformers offers to templates."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # few models need it

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    sandbox.globals["raise_exception"] = _fail
    sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    # Those tags only mark what training learns.
    plain = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    return sandbox.from_string(plain)
