"""A Hugging Face model as a causal language model: loading, tokenizing and scoring."""

import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM, DataCollatorForSeq2Seq

from bitlean.cli.corpus import Chat, Corpus, Document
from bitlean.cli.messages import UserError, note, quoted
from bitlean.cli.pretrained import Row, Task, checked_max_length, load_pretrained

_IGNORED = -100  # as a label
_CHARACTERS_AT_ONCE = 2**20
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' and eos_token else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)


def load_language_model(name: str, arguments: Namespace, corpus: Corpus) -> Task:
    def check_is_causal(config: Any) -> None:
        # With such a model, each token would see the next one, which it is to predict.
        if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
            raise UserError(f"{name!r} is an encoder: --task causal-lm needs a model like GPT-2")

    auto_class = AutoModelForCausalLM
    pretrained = load_pretrained(name, arguments, auto_class, "language model", check_is_causal)
    if pretrained.fresh:
        raise UserError(f"{name!r} has no weights for {pretrained.fresh[0]}: use a language model")
    tokenizer, limit = pretrained.tokenizer, checked_max_length(arguments.max_length, pretrained, 2)
    has_chats = any(not isinstance(item, str) for item in [*corpus.train, *corpus.evaluation])
    if has_chats and not tokenizer.chat_template:
        note(f"{name} has no chat template, so it gets a plain one, which is saved with it")
        tokenizer.chat_template = _PLAIN_TEMPLATE
    padding = DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=_IGNORED)

    def collate(rows: list[Row]) -> Any:
        # On the left, padding would shift the positions. Generation keeps the tokenizer's own side.
        side, tokenizer.padding_side = tokenizer.padding_side, "right"
        batch, tokenizer.padding_side = padding(rows), side
        return batch

    return Task(
        pretrained,
        "CAUSAL_LM",
        _encode(tokenizer, corpus.train, limit, "training"),
        _encode(tokenizer, corpus.evaluation, limit, "evaluation"),
        collate,
        _sum_losses,
        lambda mean, count: {"perplexity": math.exp(min(mean, 700)), "evaluated_tokens": count},
    )


def _encode(tokenizer: Any, documents: list[Document], limit: int, purpose: str) -> list[Row]:
    """Texts run on from one to the next, and are cut into rows. Each chat is a row."""
    stream = [t for text in documents if isinstance(text, str) for t in _tokens(tokenizer, text)]
    pieces = [stream[start : start + limit] for start in range(0, len(stream), limit)]
    chats = [_chat_tokens(tokenizer, chat) for chat in documents if not isinstance(chat, str)]
    rows = [
        {"input_ids": ids[:limit], "labels": labels[:limit]}
        for ids, labels in [*zip(pieces, pieces, strict=True), *chats]
        if any(label != _IGNORED for label in labels[1:limit])
    ]
    if cut := sum(len(ids) > limit for ids, _ in chats):
        lost = sum(set(labels[1:limit]) <= {_IGNORED} for _, labels in chats)
        note(
            f"{cut:,} chats are cut at {limit} tokens; {lost:,} lose every answer, and are left out"
        )
    if not rows:
        raise UserError(
            f"no token is left to predict for {purpose}: add text, or raise --max-length"
        )
    return rows


def _tokens(tokenizer: Any, text: str) -> Iterator[int]:
    # Only the tokens before the text: some tokenizers add their own end, and most do not.
    marked, bos = tokenizer("a").input_ids, tokenizer.bos_token_id
    yield from [bos] * (marked[0] == bos)
    start = 0
    while start < len(text):
        end = text.find("\n", start + _CHARACTERS_AT_ONCE, start + 2 * _CHARACTERS_AT_ONCE) + 1
        end = end or start + 2 * _CHARACTERS_AT_ONCE
        yield from tokenizer(text[start:end], add_special_tokens=False, verbose=False).input_ids
        start = end
    yield from [tokenizer.eos_token_id] * (tokenizer.eos_token_id is not None)


def _chat_tokens(tokenizer: Any, chat: Chat) -> tuple[list[int], list[int]]:
    """Return the ids and their labels. Only the assistant's turns count, with their ends."""

    def render(messages: Chat) -> str:
        try:
            return str(tokenizer.apply_chat_template(messages, tokenize=False))
        except Exception as error:  # a template raises what it likes
            raise UserError(
                f"the model's chat template refuses the chat that begins "
                f"{quoted(chat[0]['content'])} ({error}). Mend or delete it"
            ) from error

    # Templates differ in how they render a part of a chat, so each answer is found in the whole.
    text, spans = render(chat), []
    for index, message in enumerate(chat):
        if message["role"] == "assistant":
            marked = render([*chat[:index], {**message, "content": "\0"}, *chat[index + 1 :]])
            before, _, after = marked.partition("\0")
            start = _shared_length(text, before)
            end = len(text) - _shared_length(text[start:][::-1], after[::-1])
            # The first token after it, past any white space, ends the turn.
            spans.append((start, len(text) - len(text[end:].lstrip())))
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, offsets, labels = encoded.input_ids, encoded.offset_mapping, []
    for token, (first, last) in zip(ids, offsets, strict=True):
        counts = any(last > start and first <= end for start, end in spans)
        labels.append(token if counts else _IGNORED)
    return ids, labels


def _shared_length(text: str, start: str) -> int:
    if text.startswith(start):
        return len(start)
    return next((i for i, (a, b) in enumerate(zip(text, start, strict=False)) if a != b), len(text))


def _sum_losses(model: Any, batch: Any) -> tuple[float, int]:
    count = int((batch["labels"][:, 1:] != _IGNORED).sum())
    return float(model(**batch).loss) * count, count
