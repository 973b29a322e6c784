"""From plain text, or records of chats or texts, to the documents of a language model."""

import json
from typing import Any

from bitlean.data.columns import ColumnNames
from bitlean.data.dataset import Rows, Split
from bitlean.data.given import Given
from bitlean.data.messages import DataError, listed, log, quoted
from bitlean.data.source import Source
from bitlean.data.splits import hold_out, text_key
from bitlean.data.table import SURROGATE, Row
from bitlean.data.tables import JSON_SUFFIXES, first_line

Chat = list[dict[str, str]]
Document = str | Chat

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "developer": "system"}
_EXCHANGES = [
    *(("prompt", answer) for answer in ("completion", "response")),
    *(("instruction", answer) for answer in ("output", "response")),
    *(("question", "answer"), ("input", "output")),
]
CHAT_KEYS = [("messages",), ("conversations",), *_EXCHANGES]
_CONTEXTS = ("input", "context")  # of an instruction
_KEYS = ("messages", "conversations", "prompt", "instruction", "text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MESSAGE_KEYS = ("role", "from", "content", "value", "weight")
_MAX_HELD_OUT, _MAX_HELD_OUT_CHARACTERS = 500, 200_000
_SHAPES = (
    '{"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}, '
    '{"prompt": ..., "completion": ...}, {"instruction": ..., "input": ..., "output": ...} or '
    '{"text": ...}, or give a table such columns'
)


def read_documents(given: Given, trained: Rows | None) -> Rows:
    """A plain text is one document, and so is each record of a table."""
    if any(given.reading.columns[:3]):
        raise DataError(
            "--task causal-lm finds its columns by their names, such as prompt and completion: "
            "leave out --label-column, --text-column and --text-pair-column"
        )
    if (source := given.rewound()) and source.kind == "text":
        if not first_line(source):
            raise DataError(f"{given.name} has no text: give it plain text or JSON Lines")
        if source.suffix not in (".csv", ".tsv") and not _has_records(source):
            text = "".join(source.take())
            log.info(f"{given.name}: {len(text):,} characters of plain text")
            return Rows([text])
    table = given.table(ColumnNames(expected=tuple(keys[0] for keys in CHAT_KEYS)))
    keys = [name if name.lower() in table.columns else name.lower() for name in table.columns]
    unread: dict[str, int] = {}

    def document_of(numbered: tuple[int, Row]) -> Document:
        number, (line, cells) = numbered
        fields = {key: cell for key, cell in zip(keys, cells, strict=True) if cell is not None}
        try:
            document = _document(fields, given.reading.legacy, keys)
        except ValueError as error:
            if number > 1 and line == table.rows[0].line:  # an array on one line
                raise table.error(line, f"in item {number}, {error}") from None
            raise table.error(line, str(error)) from None
        for key in fields:
            if fields[key] not in ("", [], {}):
                unread.setdefault(key, line)
        return document

    documents = given.parsed(enumerate(table.rows, 1), document_of)
    if unread:
        log.warning(
            f"{table.place(min(unread.values()))}: not learned are {listed(unread)}. Write what "
            "the model should see of them into the text or the messages"
        )
    chats = sum(not isinstance(document, str) for document in documents)
    log.info(f"{given.name}: {chats:,} chats and {len(documents) - chats:,} texts")
    return Rows(documents)


def _has_records(source: Source) -> bool:
    """Plain text may begin like JSON, so without the extension its first line must be a record."""
    try:
        return source.suffix in JSON_SUFFIXES or bool(json.loads(first_line(source)).keys() & _KEYS)
    except (ValueError, RecursionError, AttributeError):
        return False


def _turns(fields: dict[str, Any], legacy: bool, columns: list[str]) -> list[Any] | None:
    """From a column for what is asked and one for the answer."""
    for asking, answering in _EXCHANGES[:1] if legacy else _EXCHANGES:
        has_gap = answering in columns and "text" not in fields  # refused below, by its cause
        if asking in fields and (answering in fields or has_gap):
            asked, answer = fields.pop(asking), fields.pop(answering, "")
            if asking == "instruction":
                parts = {asking: asked} | {k: fields.pop(k) for k in _CONTEXTS if k in fields}
                texts = (_text(value, repr(name)) for name, value in parts.items())
                asked = "\n\n".join(text for text in texts if text.strip())
            return [
                message
                for role, turn in {"user": asked, "assistant": answer}.items()
                for message in (
                    turn if isinstance(turn, list) else [{"role": role, "content": turn}]
                )
            ]
    return None


def _document(fields: dict[str, Any], legacy: bool, columns: list[str]) -> Document:
    """Takes out of `fields` what it reads, and adds what the messages have besides."""
    messages = fields.pop("messages", None) or fields.pop("conversations", None)
    if messages is None:
        messages = _turns(fields, legacy, columns)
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
    """One turn, as its role and its text."""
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


def document_key(document: Document) -> bytes:
    """Equal for documents that must not be on both sides of a split."""
    return text_key(document if isinstance(document, str) else json.dumps(document))


def split_documents(documents: list[Document], share: float, seed: int, legacy: bool) -> Split:
    """Hold out whole documents, or the last lines or words of a single text."""
    if len(documents) == 1 and isinstance(text := documents[0], str):
        start = len(text) - min(int(share * len(text)), _MAX_HELD_OUT_CHARACTERS)
        ends = (text.find(mark, start, (start + len(text)) // 2) + 1 for mark in "\n ")
        cut = next(filter(None, ends), start)
        split: Split = ([text[:cut]], [text[cut:]]) if text[cut:].strip() else (documents, [])
    else:
        keys = None if legacy else list(map(document_key, documents))
        split = hold_out(documents, keys, [""] * len(documents), share, seed, _MAX_HELD_OUT)
    return split


def sample_of(documents: list[Document]) -> list[Document]:
    """What to measure on if nothing is held out."""
    return [
        document[:_MAX_HELD_OUT_CHARACTERS] if isinstance(document, str) else document
        for document in documents[:_MAX_HELD_OUT]
    ]
