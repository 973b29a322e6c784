"""Rendering chats in a model's template, and choosing the tokens to learn."""

from collections import Counter
from contextlib import suppress
from typing import Any

from bitlean.data.messages import quoted
from bitlean.errors import UserError
from bitlean.text.escaping import Escaping
from bitlean.text.template import rendered
from bitlean.training.batches import IGNORED
from bitlean.training.progress import log

Chat = list[dict[str, str]]

_MARK = "\0"
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' and eos_token else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)


class ChatTemplate:
    """Templates differ in how they render a part of a chat, so each part is found in the whole."""

    def __init__(self, tokenizer: Any, example: Chat) -> None:
        if not tokenizer.chat_template:
            log.warning(
                "The model has no chat template, so it gets a plain one, which is saved with it"
            )
            tokenizer.chat_template = _PLAIN_TEMPLATE
        if not tokenizer.is_fast:
            raise UserError("chats need a tokenizer with a tokenizer.json: choose another model")
        self._tokenizer, self._escaping = tokenizer, Escaping(tokenizer.backend_tokenizer)
        self._source, self._special = tokenizer.get_chat_template(), tokenizer.special_tokens_map
        self._dropped = Counter[str]()
        self._examples: dict[str, str] = {}
        self._closing, self._closing_token = self._find_closing(example)

    @property
    def stop_token(self) -> int | None:
        """Where an answer ends. A closing of ordinary words is followed by the end token."""
        own = self._closing_token
        return self._tokenizer.eos_token_id if own is None else own

    def tokens(self, chat: Chat) -> tuple[list[int], list[int]]:
        """Return the ids and their labels. Only the assistant's turns count, with their ends."""
        # As in a Decoder's prompt. An answer's special tokens are meant, such as those of a call.
        chat = [m if m["role"] == "assistant" else self._escaping.escaped(m) for m in chat]
        text, answers = self._text_and_answers(chat)
        ids, offsets = self._tokenize(text)
        labels, stops = [IGNORED] * len(ids), []
        for start, end in answers:
            if text.startswith(self._closing, end):
                end += len(self._closing)
            else:  # some templates close the last turn otherwise than the rest
                end = len(text) - len(text[end:].lstrip()) + 1
            inside = [i for i, (first, last) in enumerate(offsets) if last > start and first < end]
            for index in inside:
                labels[index] = ids[index]
            stops += [index + 1 for index in inside[-1:]]
        if self._closing_token is None and self.stop_token is not None:
            for index in stops:
                if index == len(ids):
                    ids, labels = [*ids, self.stop_token], [*labels, IGNORED]
                labels[index] = self.stop_token
        return ids, labels

    def prompt(self, chat: Chat) -> list[int]:
        """The ids from which the model writes the next answer."""
        return self._tokenize(self._render(self._escaping.escaped(chat), is_prompt=True))[0]

    def report_losses(self) -> None:
        for role, count in self._dropped.items():
            log.warning(
                f"The model's chat template drops or changes text in {count:,} {role} messages, "
                f"such as {quoted(self._examples[role])}: the model will not see it as written. "
                "Move that text, or give the model another template"
            )

    def _text_and_answers(self, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
        text = self._render(chat)
        shown, restored = list(chat), dict[str, str]()
        for index, message in enumerate(chat):
            around, content = self._around(chat, index), _squeezed(message["content"])
            # Counted, since the same words may stand elsewhere too.
            elsewhere = _squeezed(_MARK.join(around or [text])).count(content)
            if not content or _squeezed(text).count(content) > elsewhere:
                continue
            is_reasoning = message["role"] == "assistant" and "</think>" in content
            if is_reasoning and around and not around[0].rstrip().endswith("think>"):
                # Stripping it is meant for a chat's history, and not for training.
                restored[mark := f"\1{index}\1"] = message["content"]
                shown[index] = {**message, "content": mark}
            else:
                self._dropped[message["role"]] += 1
                self._examples.setdefault(message["role"], message["content"])

        def filled(part: str) -> str:
            for mark, content in restored.items():
                part = part.replace(mark, content)
            return part

        text, answers = filled(self._render(shown)) if restored else text, []
        for index, message in enumerate(chat):
            if message["role"] == "assistant" and (around := self._around(shown, index)):
                before, after = map(filled, around)
                start = _shared_length(text, before)
                answers.append((start, len(text) - _shared_length(text[start:][::-1], after[::-1])))
        return text, answers

    def _around(self, chat: Chat, index: int) -> tuple[str, str] | None:
        """The text before and after a message's content, unless the template leaves it out."""
        marked = [*chat[:index], {**chat[index], "content": _MARK}, *chat[index + 1 :]]
        mark = _MARK
        while any(mark in message["content"] for message in chat):
            marked[index]["content"] = mark = f"{mark}\2"
        before, found, after = self._render(marked).partition(mark)
        return (before, after) if found else None

    def _find_closing(self, example: Chat) -> tuple[str, int | None]:
        """The text that closes an answer, and its last token if that is a special one."""
        index = next(i for i, message in enumerate(example) if message["role"] == "assistant")
        if (around := self._around(example[: index + 1], index)) is None:
            raise UserError("the model's chat template leaves out the answers: give it another")
        ids, offsets = self._tokenize(after := around[1])
        visible = [i for i, (first, last) in enumerate(offsets) if after[first:last].strip()]
        # What follows only the last turn, or begins the next, is no part of it.
        with suppress(UserError):
            longer = [*example[: index + 1], {"role": "user", "content": "a"}]
            others, _ = self._tokenize((self._around(longer, index) or around)[1])
            visible = [i for i in visible if ids[: i + 1] == others[: i + 1]] or visible[:1]
        added = {index: str(token) for index, token in self._tokenizer.added_tokens_decoder.items()}
        if special := [i for i in visible if added.get(ids[i], "\0") in after]:  # not an unknown
            last = special[0]
            while last + 1 in special:
                last += 1
            # Some templates always go on to open another answer: a token, and then its role.
            if last > special[0] and after[offsets[last][1] :][:1].isalpha():
                last -= 1
            return after[: offsets[last][1]].rstrip(), ids[last]
        return after[: offsets[visible[-1]][1]].rstrip() if visible else "", None

    def _tokenize(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        # transformers leaves the settings of its last call in the backend.
        self._tokenizer.backend_tokenizer.no_truncation()
        self._tokenizer.backend_tokenizer.no_padding()
        return self._escaping.encode(text)

    def _render(self, chat: Chat, is_prompt: bool = False) -> str:
        remedy = f"Mend or delete the chat that begins {quoted(chat[0]['content'])}"
        variables = self._special | {"add_generation_prompt": is_prompt}
        return rendered(self._source, chat, variables, remedy)


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _shared_length(text: str, start: str) -> int:
    if text.startswith(start):
        return len(start)
    return next((i for i, (a, b) in enumerate(zip(text, start, strict=False)) if a != b), len(text))
