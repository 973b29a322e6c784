"""From plain text, or JSON Lines of chats or texts, to the documents of a language model."""

import json
import random
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitlean.cli.messages import UserError, listed, note, quoted
from bitlean.cli.tables import JSON_SUFFIXES
from bitlean.cli.text_files import read_text

Chat = list[dict[str, str]]
Document = str | Chat

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "developer": "system"}
_KEYS = ("messages", "conversations", "prompt", "text")
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_HELD_OUT_DOCUMENTS, _MAX_HELD_OUT_CHARACTERS = 500, 200_000
_SHAPES = (
    '{"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}, '
    '{"prompt": ..., "completion": ...} or {"text": ...}'
)


@dataclass(frozen=True)
class Corpus:
    train: list[Document]
    evaluation: list[Document]
    evaluation_name: str


def load_corpus(
    path: Path, eval_path: Path | None, encoding: str | None, holdout: float, seed: int
) -> Corpus:
    """Read and check both files. Without the second, hold out a share of the first."""
    documents = _documents_of(path, encoding)
    if eval_path is not None:
        return Corpus(documents, _documents_of(eval_path, encoding), f"tokens of {eval_path}")
    train, held_out = _hold_out(documents, holdout, seed)
    if held_out:
        note("Some of the text is held out for the perplexity; --holdout 0 trains on all")
        return Corpus(train, held_out, "held-out tokens")
    sample = [
        document[:_MAX_HELD_OUT_CHARACTERS] if isinstance(document, str) else document
        for document in train[:_MAX_HELD_OUT_DOCUMENTS]
    ]
    return Corpus(train, sample, "training tokens (none were held out)")


def _documents_of(path: Path, encoding: str | None) -> list[Document]:
    text = read_text(path, encoding)
    if not text.strip():
        raise UserError(f"{path} has no text: give it plain text or JSON Lines")
    if path.suffix.lower() in (".csv", ".tsv"):
        raise UserError(
            f"{path} is a table, and --task causal-lm reads plain text or JSON Lines: save the "
            "texts in a .txt or .jsonl file"
        )
    if not (path.suffix.lower() in JSON_SUFFIXES or _starts_with_record(text)):
        note(f"{path}: {len(text):,} characters of plain text")
        return [text]
    documents = []
    for place, record in _records(text):
        try:
            documents.append(_document(record))
        except ValueError as error:
            raise UserError(f"{path}, {place}: {error}") from None
    if not documents:
        raise UserError(f"{path} is an empty list: fill it with {_SHAPES}")
    chats = sum(not isinstance(document, str) for document in documents)
    note(f"{path}: {chats:,} chats and {len(documents) - chats:,} texts")
    return documents


def _starts_with_record(text: str) -> bool:
    first = _parsed(text.lstrip().partition("\n")[0])
    return isinstance(first, dict) and not first.keys().isdisjoint(_KEYS)


def _records(text: str) -> Iterable[tuple[str, Any]]:
    """Of JSON Lines, or of one JSON array."""
    if text.lstrip().startswith("[") and isinstance(items := _parsed(text), list):
        return ((f"item {number}", item) for number, item in enumerate(items, 1))
    lines = enumerate(text.split("\n"), 1)
    return ((f"line {number}", _parsed(line)) for number, line in lines if line.strip())


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _document(record: Any) -> Document:
    if not isinstance(fields := record, dict):
        raise ValueError("this is not one whole JSON object. Put each on a line of its own")
    messages = fields.get("messages") or fields.get("conversations")
    if messages is None and "prompt" in fields and "completion" in fields:
        turns = {"user": fields["prompt"], "assistant": fields["completion"]}
        messages = []
        for role, turn in turns.items():
            messages += turn if isinstance(turn, list) else [{"role": role, "content": turn}]
    if messages is None and "text" in fields:
        if not (text := _text(fields["text"], "'text'")).strip():
            raise ValueError("'text' is empty. Fill it in or delete the line")
        return text
    if not (isinstance(messages, list) and all(isinstance(item, dict) for item in messages)):
        raise ValueError(f"write each line as {_SHAPES}")
    chat = list(map(_message, messages))
    if not any(turn["role"] == "assistant" and turn["content"].strip() for turn in chat):
        raise ValueError(
            "the assistant says nothing to learn from. Add its answer or delete the line"
        )
    return chat


def _message(message: dict[str, Any]) -> dict[str, str]:
    name = str(message.get("role", message.get("from")))
    if (role := _ROLES.get(name.strip().lower())) is None:
        raise ValueError(f"a message has the role {quoted(name)}. Use {listed(_ROLES, 4)}")
    if message.get("tool_calls"):
        raise ValueError("a message has tool_calls. Write them into its content")
    if message.get("weight", 1) != 1:
        raise ValueError("a message has a weight, and all answers count alike here. Delete it")
    content = message.get("content", message.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "".join(_text(part.get("text"), "a part of a message") for part in content)
    return {"role": role, "content": _text(content, "a message's content")}


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} is no text. Put it in quotes, or delete the line")
    if _SURROGATE.search(value):
        raise ValueError(f"{name} holds half of a \\u escape pair. Mend or delete it")
    return value


def _hold_out(
    documents: list[Document], share: float, seed: int
) -> tuple[list[Document], list[Document]]:
    """Hold out whole documents, or the last lines or words of a single text."""
    if len(documents) == 1 and isinstance(text := documents[0], str):
        start = len(text) - min(int(share * len(text)), _MAX_HELD_OUT_CHARACTERS)
        ends = (text.find(mark, start, (start + len(text)) // 2) + 1 for mark in "\n ")
        cut = next(filter(None, ends), start)
        return ([text[:cut]], [text[cut:]]) if text[cut:].strip() else (documents, [])
    count = min(int(share * len(documents)), _MAX_HELD_OUT_DOCUMENTS)
    chosen = set(random.Random(seed).sample(range(len(documents)), count))
    train = [document for index, document in enumerate(documents) if index not in chosen]
    return train, [documents[index] for index in sorted(chosen)]
