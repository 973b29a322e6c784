"""The tokens that a quantized model is fitted on: a user's documents, or its own writing."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from bitlean.data.corpus import Document
from bitlean.decoder.generator import Generator
from bitlean.decoder.sampling import Sampling
from bitlean.decoder.scheduler import Scheduler
from bitlean.engine.language_model import LanguageModel
from bitlean.errors import UserError
from bitlean.text.prompts import Prompts
from bitlean.text.template import rendered
from bitlean.text.tokenization import Tokenization

Sequences = list[list[int]]

LENGTH = 256  # of a sequence; a chat may have twice that
_AT_ONCE = 32
_CHARACTERS_IN_A_TOKEN = 16  # at most, on average
_MARK = "Zq7TURNq7Z"
_CHAT_EVERY = 4  # sequences of the model's own


def progress_bar(name: str, total: int, unit: str) -> Any:
    gap = 0.1 if sys.stderr and sys.stderr.isatty() else 15  # a log file keeps every redraw
    return tqdm(desc=name, total=total, unit=unit, mininterval=gap)


def up_to(sequences: Iterable[list[int]], tokens: int) -> Iterator[list[int]]:
    """The first of them that have so many tokens in all."""
    if tokens > 0:
        for ids in sequences:
            yield ids
            if (tokens := tokens - len(ids)) <= 0:
                return


def _start_of_text(tokenization: Tokenization) -> list[int]:
    return list(tokenization.tokenizer.encode("").ids[: tokenization.adds_bos])


def _start_of_chat(tokenization: Tokenization) -> list[int] | None:
    """All that stands before a user's first words."""
    try:
        chat = [{"role": "user", "content": _MARK}]
        text = rendered(tokenization.template or "", chat, dict(tokenization.special), "")
    except UserError:
        return None
    start, is_there, _ = text.partition(_MARK)
    return tokenization.tokenizer.encode(start, add_special_tokens=False).ids if is_there else None


def own_writing(model: LanguageModel, tokenization: Tokenization, tokens: int) -> Sequences:
    """What the model writes from random first words: texts, and both sides of some chats."""
    # Without the model's own penalties, stop texts and end tokens, which are meant for replies.
    writer = Generator(model, tokenization._replace(generation={}, end_ids=()))
    length, random = min(LENGTH, model.spec.max_length), np.random.default_rng(0)
    words = min(tokenization.tokenizer.get_vocab_size(False), model.spec.vocabulary)
    text, chat = _start_of_text(tokenization), _start_of_chat(tokenization)
    scheduler = Scheduler(model, _AT_ONCE)
    for seed in range(-(-tokens // length)):
        is_chat = chat and len(chat) < length // 2 and seed % _CHAT_EVERY == 0
        prompt = [*(chat if chat and is_chat else text), int(random.integers(words))]
        size = length - len(prompt)
        sampling = Sampling(size, temperature=1.0, seed=seed, reuse_prefix=False, speculate=False)
        scheduler.waiting.append(writer.start(prompt, sampling))
    sequences = list(scheduler.waiting)
    total = sum(one.sampling.max_new_tokens for one in sequences)
    with progress_bar("Sampling", total, " tokens") as bar:
        for _ in scheduler.run():
            bar.update()
    return [sequence.ids for sequence in sequences]


def of_documents(
    documents: list[Document], tokenization: Tokenization, context: int
) -> Iterator[list[int]]:
    """In a random order, and tokenized only as they are taken. A chat starts as a prompt does."""
    length, start = min(LENGTH, context), _start_of_text(tokenization)
    text = "\n\n".join(
        item if isinstance(item, str) else "\n".join(turn["content"] for turn in item)
        for item in documents
        if isinstance(item, str) or not tokenization.template
    )
    size = _CHARACTERS_IN_A_TOKEN * length
    pieces: list[Document] = [text[first : first + size] for first in range(0, len(text), size)]
    pieces += [item for item in documents if not isinstance(item, str) and tokenization.template]
    prompts, later = Prompts(tokenization, 2**24), []
    for index in np.random.default_rng(0).permutation(len(pieces)):
        if not isinstance(piece := pieces[index], str):
            ids = prompts.of_chat(piece, {"add_generation_prompt": False})
            yield ids[: min(2 * length, context)]
            continue
        ids = tokenization.tokenizer.encode(piece, add_special_tokens=False).ids
        step = length - len(start)
        windows = [start + ids[first : first + step] for first in range(0, len(ids), step)]
        yield from windows[:1]
        later += windows[1:]  # so that the first ones come from all over the text
    yield from later
