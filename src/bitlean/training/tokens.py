"""From texts to the rows of tokens that a transformers model takes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bitlean.encoder.texts import chunks
from bitlean.errors import UserError
from bitlean.text.tokenizer import windows
from bitlean.training.batches import Tokens, as_tokens


def text_rows(tokenizer: Any, items: Sequence[Sequence[str]]) -> list[Tokens]:
    """Of single texts or of pairs, cut at the tokenizer's `model_max_length`."""
    rows = []
    for chunk in chunks(texts if texts[1:] else texts[0] for texts in items):
        columns = [chunk] if isinstance(chunk[0], str) else map(list, zip(*chunk, strict=True))
        encoded = tokenizer(*columns, truncation=True, return_attention_mask=False)
        for values in zip(*encoded.values(), strict=True):
            row = as_tokens(**dict(zip(encoded.keys(), values, strict=True)))
            # A text may hold nothing that the tokenizer keeps.
            rows.append(row if values[0] else as_tokens(**{n: [0] for n in encoded}))
    return rows


class Windowed(NamedTuple):
    """A text that is read to its end, as the encoder reads it."""

    encoding: Any  # without special tokens
    windows: list[range]
    rows: list[Tokens]  # one for each window
    first: int  # where a row's text begins


def windowed_rows(tokenizer: Any, texts: list[str]) -> Iterator[Windowed]:
    if not tokenizer.is_fast:
        raise UserError("tagging needs a tokenizer with a tokenizer.json: choose another model")
    sample = tokenizer("a", return_special_tokens_mask=True)
    plain = [place for place, is_special in enumerate(sample.special_tokens_mask) if not is_special]
    before, after = sample.input_ids[: plain[0]], sample.input_ids[plain[-1] + 1 :]
    size = tokenizer.model_max_length - len(before) - len(after)
    for chunk in chunks(texts):
        for encoding in tokenizer(chunk, add_special_tokens=False, verbose=False).encodings:
            plan = windows(len(ids := encoding.ids), size)
            rows = [[*before, *ids[w.start : w.stop], *after] or [0] for w in plan]
            yield Windowed(encoding, plan, [as_tokens(input_ids=row) for row in rows], len(before))


def encodings(tokenizer: Any, texts: list[str]) -> list[Any]:
    """Of whole texts, without special tokens."""
    return [plan.encoding for plan in windowed_rows(tokenizer, texts)]
