"""From plain text, or records of chats or texts, to the documents of a language model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitlean.data.columns import ColumnNames
from bitlean.data.messages import DataError, listed, log, quoted
from bitlean.data.source import Source, opened
from bitlean.data.splits import hold_out, text_key, warn_of_overlap
from bitlean.data.table import SURROGATE
from bitlean.data.tables import JSON_SUFFIXES, first_line, read_table

Chat = list[dict[str, str]]
Document = str | Chat

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "developer": "system"}
_KEYS = ("messages", "conversations", "prompt", "text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MESSAGE_KEYS = ("role", "from", "content", "value", "weight")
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
    path: Path,
    eval_path: Path | None,
    encoding: str | None,
    holdout: float,
    seed: int,
    legacy: bool = False,
) -> Corpus:
    """Read and check both files. Without the second, hold out a share of the first.

    `legacy` gives the documents and the split of a run whose record has format version 1.
    """
    documents = _documents_of(path, encoding, legacy)
    if eval_path is not None:
        evaluation = _documents_of(eval_path, encoding, legacy)
        warn_of_overlap(map(_key, documents), list(map(_key, evaluation)), eval_path)
        return Corpus(documents, evaluation, f"tokens of {eval_path}")
    train, held_out = _hold_out(documents, holdout, seed, legacy)
    if held_out:
        log.info("Some of the text is held out for the perplexity; --holdout 0 trains on all")
        return Corpus(train, held_out, "held-out tokens")
    sample = [
        document[:_MAX_HELD_OUT_CHARACTERS] if isinstance(document, str) else document
        for document in train[:_MAX_HELD_OUT_DOCUMENTS]
    ]
    return Corpus(train, sample, "training tokens (none were held out)")


def _documents_of(path: Path, encoding: str | None, legacy: bool) -> list[Document]:
    with opened(path, encoding, whole=True) as source:
        if source.kind == "text" and not first_line(source):
            raise DataError(f"{path} has no text: give it plain text or JSON Lines")
        if source.kind == "xlsx" or source.suffix in (".csv", ".tsv"):
            raise DataError(
                f"{path} is a table, and --task causal-lm reads plain text, JSON Lines or Parquet: "
                "save the texts in a .txt or .jsonl file"
            )
        if source.kind == "text" and not _has_records(source):
            text = "".join(source.take())
            log.info(f"{path}: {len(text):,} characters of plain text")
            return [text]
        table = read_table(source, ColumnNames())
    documents, unread = [], dict[str, int]()
    keys = [name if name.lower() in table.columns else name.lower() for name in table.columns]
    for number, (line, cells) in enumerate(table.rows, 1):
        fields = {key: cell for key, cell in zip(keys, cells, strict=True) if cell is not None}
        try:
            documents.append(_document(fields, legacy))
        except ValueError as error:
            in_one_line = number > 1 and line == table.rows[0].line
            raise table.error(line, f"in item {number}, " * in_one_line + str(error)) from None
        for key in fields:
            if fields[key] not in ("", [], {}):
                unread.setdefault(key, line)
    if unread:
        log.warning(
            f"{path}, line {min(unread.values())}: not learned are {listed(unread)}. Write what "
            "the model should see of them into the text or the messages"
        )
    chats = sum(not isinstance(document, str) for document in documents)
    log.info(f"{path}: {chats:,} chats and {len(documents) - chats:,} texts")
    return documents


def _has_records(source: Source) -> bool:
    """Plain text may begin like JSON, so without the extension its first line must be a record."""
    try:
        return source.suffix in JSON_SUFFIXES or bool(json.loads(first_line(source)).keys() & _KEYS)
    except (ValueError, RecursionError, AttributeError):
        return False


def _document(fields: dict[str, Any], legacy: bool) -> Document:
    """Takes out of `fields` what it reads, and adds what the messages have besides."""
    messages = fields.pop("messages", None) or fields.pop("conversations", None)
    if messages is None and "prompt" in fields and "completion" in fields:
        turns = {"user": fields.pop("prompt"), "assistant": fields.pop("completion")}
        messages = []
        for role, turn in turns.items():
            messages += turn if isinstance(turn, list) else [{"role": role, "content": turn}]
    if messages is None and "text" in fields:
        if not (text := _text(fields.pop("text"), "'text'")).strip():
            raise ValueError("'text' is empty. Fill it in or delete the line")
        return text
    if not (isinstance(messages, list) and all(isinstance(item, dict) for item in messages)):
        raise ValueError(f"write each line as {_SHAPES}")
    messages = [{key: value for key, value in m.items() if value is not None} for m in messages]
    chat = list(map(_message, messages))
    for message, turn in zip(messages, chat, strict=True):
        for name in _REASONING_KEYS:
            is_open = turn["role"] == "assistant" and "<think>" not in turn["content"]
            if is_open and isinstance(message.get(name), str) and message[name] and not legacy:
                reasoning = _text(message.pop(name), repr(name)).strip()
                turn["content"] = f"<think>\n{reasoning}\n</think>\n\n{turn['content']}"
        fields |= {key: value for key, value in message.items() if key not in _MESSAGE_KEYS}
    if not any(turn["role"] == "assistant" and turn["content"].strip() for turn in chat):
        raise ValueError(
            "the assistant says nothing to learn from. Add its answer or delete the line"
        )
    key = next((key for key in ("system", "system_prompt") if fields.get(key)), None)
    if key and not legacy and chat[0]["role"] != "system":
        chat.insert(0, _message({"role": "system", "content": fields.pop(key)}))
    elif key and fields[key] == chat[0]["content"]:
        del fields[key]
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
    if SURROGATE.search(value):
        raise ValueError(f"{name} holds half of a \\u escape pair. Mend or delete it")
    return value


def _key(document: Document) -> bytes:
    return text_key(document if isinstance(document, str) else json.dumps(document))


def _hold_out(
    documents: list[Document], share: float, seed: int, legacy: bool
) -> tuple[list[Document], list[Document]]:
    """Hold out whole documents, or the last lines or words of a single text."""
    if len(documents) == 1 and isinstance(text := documents[0], str):
        start = len(text) - min(int(share * len(text)), _MAX_HELD_OUT_CHARACTERS)
        ends = (text.find(mark, start, (start + len(text)) // 2) + 1 for mark in "\n ")
        cut = next(filter(None, ends), start)
        return ([text[:cut]], [text[cut:]]) if text[cut:].strip() else (documents, [])
    keys = None if legacy else list(map(_key, documents))
    return hold_out(documents, keys, [""] * len(documents), share, seed, _MAX_HELD_OUT_DOCUMENTS)
