"""Texts in a chat template, as sentence-transformers puts them there for a language model."""

import json
import re
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from bitlean.convert.files import optional_json

Item = str | tuple[str, str]

# The prompt of its model card, which its first checkpoints do not carry.
QWEN3_RERANKER = (
    "{% set texts = messages | map(attribute='content') | list %}"
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ texts[0] if texts | length > 2 else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ texts[-2] }}\n<Document>: {{ texts[-1] }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n\n"  # Jinja drops the last line break
)
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(?=\s*-?%\})")


def saved_template(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text("utf-8")
    saved = optional_json(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(saved, list):
        saved = {entry["name"]: entry["template"] for entry in saved}
    return saved.get("default") if isinstance(saved, dict) else saved


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    format: str = "auto"  # a message's content is its text if "flat", else a list of parts
    variables: dict[str, Any] = field(default_factory=dict)
    restores_end: bool = True  # what follows the texts, where they are cut

    def render(self, item: Item, prompt: str, variables: dict[str, Any]) -> str:
        turns = [("system", prompt)] if prompt else []
        if isinstance(item, str):
            turns.append(("user", item))
        else:
            turns += zip(("query", "document"), item, strict=True)
        has_parts = self.format == "structured" or (
            self.format == "auto" and any(sign in self.source for sign in _SIGNS_OF_PARTS)
        )
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if has_parts else text}
            for role, text in turns
        ]
        return rendered(self.source, messages, variables | self.variables, "Mend it")

    def carries_pairs(self, variables: dict[str, Any]) -> bool:
        """A template for chats may drop the roles "query" and "document"."""
        try:
            pairs = (("a", "b"), ("c", "b"), ("a", "c"))
            return len({self.render(pair, "", variables) for pair in pairs}) == len(pairs)
        except ValueError:
            return False


def rendered(source: str, messages: list[Any], variables: dict[str, Any], remedy: str) -> str:
    defaults = {"add_generation_prompt": False, "tools": None, "documents": None}
    try:
        return str(_compiled(source).render(defaults | variables, messages=messages))
    except Exception as error:  # a template can raise anything
        raise ValueError(f"the model's chat template fails: {error}. {remedy}") from None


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
