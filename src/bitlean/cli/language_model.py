"""A Hugging Face model as a causal language model: loading, tokenizing and scoring."""

import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM, DataCollatorForSeq2Seq

from bitlean.cli.chat_template import IGNORED, ChatTemplate
from bitlean.cli.messages import UserError, note
from bitlean.cli.pretrained import Row, Task, checked_max_length, load_pretrained
from bitlean.data.corpus import Corpus, Document

_CHARACTERS_AT_ONCE = 2**20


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
    chats = [item for item in [*corpus.train, *corpus.evaluation] if not isinstance(item, str)]
    template = ChatTemplate(tokenizer, chats[0]) if chats else None
    train = _encode(tokenizer, template, corpus.train, limit, "training")
    evaluation = _encode(tokenizer, template, corpus.evaluation, limit, "evaluation")
    ends = [tokenizer.eos_token_id] * (len(chats) < len(corpus.train) + len(corpus.evaluation))
    if template:
        template.report_losses()
        ends.append(template.stop_token)
    _stop_at(pretrained.model.generation_config, ends)
    padding = DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=IGNORED)

    def collate(rows: list[Row]) -> Any:
        # On the left, padding would shift the positions. Generation keeps the tokenizer's own side.
        side, tokenizer.padding_side = tokenizer.padding_side, "right"
        batch, tokenizer.padding_side = padding(rows), side
        return batch

    return Task(
        pretrained,
        "CAUSAL_LM",
        train,
        evaluation,
        collate,
        _sum_losses,
        lambda mean, count: {"perplexity": math.exp(min(mean, 700)), "evaluated_tokens": count},
    )


def _stop_at(generation_config: Any, tokens: list[int | None]) -> None:
    """Generation must end where training taught a text or an answer to."""
    known = generation_config.eos_token_id
    known = known if isinstance(known, list) else [known] * (known is not None)
    if new := [token for token in dict.fromkeys(tokens) if token not in (None, *known)]:
        generation_config.eos_token_id = [*known, *new]
        generation_config._from_model_config = False  # or loading could derive it anew


def _encode(
    tokenizer: Any,
    template: ChatTemplate | None,
    documents: list[Document],
    limit: int,
    purpose: str,
) -> list[Row]:
    """Texts run on from one to the next, and are cut into rows. Each chat is a row."""
    stream = [t for text in documents if isinstance(text, str) for t in _tokens(tokenizer, text)]
    pieces = [stream[start : start + limit] for start in range(0, len(stream), limit)]
    chats = [template.tokens(chat) for chat in documents if template and not isinstance(chat, str)]
    rows = [
        {"input_ids": ids[:limit], "labels": labels[:limit]}
        for ids, labels in [*zip(pieces, pieces, strict=True), *chats]
        if any(label != IGNORED for label in labels[1:limit])
    ]
    if cut := sum(len(ids) > limit for ids, _ in chats):
        lost = sum(set(labels[1:limit]) <= {IGNORED} for _, labels in chats)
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


def _sum_losses(model: Any, batch: Any) -> tuple[float, int]:
    count = int((batch["labels"][:, 1:] != IGNORED).sum())
    return float(model(**batch).loss) * count, count
