"""From texts to sequences of token ids.

The library only splits texts. Special tokens, truncation and windows are added here, since its own
settings for those are state that threads would share.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import tokenizers

from bitlean.convert.files import CheckpointError, optional_json

Text = TypeVar("Text", str, list[int])

_OVERRULED = {
    "do_lower_case": ("normalizer", "lowercase"),
    "strip_accents": ("normalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "handle_chinese_chars"),
    "add_prefix_space": ("pre_tokenizer", "add_prefix_space"),
}
_VOCABULARIES = ("vocab.txt", "vocab.json", "sentencepiece.bpe.model")


class Sequence(NamedTuple):
    ids: list[int]
    types: list[int]
    positions: list[int] | None = None  # if not the usual


class _Piece(NamedTuple):
    text: int | None  # which text goes here, or None for a special token
    id: int
    type: int


class Tokenizer:
    def __init__(self, splitter: Any, keeps_end: bool = False) -> None:
        self.keeps_end = keeps_end  # of a text that is cut
        splitter.no_truncation()
        splitter.no_padding()
        self._splitter = splitter
        self._templates = {count: self._read_template(count) for count in (1, 2)}

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """None if the folder has no tokenizer."""
        path = folder / "tokenizer.json"
        source = next(
            (folder / n for n in (path.name, *_VOCABULARIES) if (folder / n).is_file()), None
        )
        if source is None:
            return None
        saved = optional_json(folder / "tokenizer_config.json")
        try:
            if source == path:
                splitter = tokenizers.Tokenizer.from_file(str(path))
                _apply_saved_settings(splitter, saved)
            else:
                from transformers import AutoTokenizer

                splitter = AutoTokenizer.from_pretrained(
                    folder, trust_remote_code=False
                ).backend_tokenizer
            return cls(splitter, saved.get("truncation_side") == "left")
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"{folder} has no tokenizer.json, and building one needs {error.name}: install it"
            ) from error
        except Exception as error:  # tokenizers raises nothing more precise
            raise CheckpointError(f"cannot load {source}: {error}. Fetch it again") from None

    def to_json(self) -> str:
        return str(self._splitter.to_str())

    def _read_template(self, count: int) -> list[_Piece]:
        """See where the library puts the special tokens, round texts of one marked token each."""
        marks = [2**31 + index for index in range(count)]
        texts = [tokenizers.Encoding() for _ in marks]
        for index, text in enumerate(texts):
            text.pad(1, pad_id=marks[index], pad_type_id=index)
        joined = self._splitter.post_process(*texts)
        return [
            _Piece(marks.index(token) if token in marks else None, token, kind)
            for token, kind in zip(joined.ids, joined.type_ids, strict=True)
        ]

    def special_count(self, texts: int) -> int:
        return len(self._templates[texts]) - texts

    def split(self, texts: list[str]) -> list[list[int]]:
        return [text.ids for text in self._encode(self._splitter.encode_batch_fast, texts)]

    def split_with_offsets(self, texts: list[str]) -> list[Any]:
        """Return the library's encodings, for their ids, offsets and word_ids."""
        return self._encode(self._splitter.encode_batch, texts)

    def _encode(self, encode_batch: Any, texts: list[str]) -> list[Any]:
        try:
            if len(texts) == 1:  # its threads take longer to wake than one text takes
                return [self._splitter.encode(texts[0], add_special_tokens=False)]
            return list(encode_batch(texts, add_special_tokens=False))
        except (TypeError, UnicodeError):
            raise ValueError(
                "a text has half of a surrogate pair: decode its bytes with the right encoding"
            ) from None

    def join(self, *texts: list[int]) -> Sequence:
        ids: list[int] = []
        types: list[int] = []
        for piece in self._templates[len(texts)]:
            added = [piece.id] if piece.text is None else texts[piece.text]
            ids += added
            types += [piece.type] * len(added)
        return Sequence(ids, types)

    def place_of_last(self, *texts: list[int]) -> int:
        """Where the last of these texts starts, once they are joined."""
        template = self._templates[len(texts)]
        before = template[: [piece.text for piece in template].index(len(texts) - 1)]
        return sum(1 if piece.text is None else len(texts[piece.text]) for piece in before)

    def fit(self, texts: Iterable[list[int]], max_length: int) -> tuple[Sequence, bool]:
        """Join one text or two, and tell whether they were cut. The longer one is cut first."""
        texts = list(texts)
        room = max_length - self.special_count(len(texts))
        if sum(map(len, texts)) <= room:
            return self.join(*texts), False
        shorter = min(*map(len, texts), room // 2) if len(texts) == 2 else 0
        longer = int(len(texts) == 2 and len(texts[1]) >= len(texts[0]))
        sizes = [room - shorter if index == longer else shorter for index in range(len(texts))]
        return self.join(*map(self.cut, texts, sizes)), True

    def cut(self, text: Text, size: int) -> Text:
        return text[max(len(text) - size, 0) :] if self.keeps_end else text[:size]


def _apply_saved_settings(splitter: Any, saved: dict[str, Any]) -> None:
    """transformers lets tokenizer_config.json overrule these, and some models rely on that."""
    for name, (part, attribute) in _OVERRULED.items():
        target = getattr(splitter, part)
        if isinstance(saved.get(name), bool) and hasattr(target, attribute):
            setattr(target, attribute, saved[name])


def windows(length: int, size: int) -> list[range]:
    """Cover `length` tokens with windows of `size` that overlap by a third or more."""
    if length <= size:
        return [range(length)]
    starts = [*range(0, length - size, size - size // 3), length - size]
    return [range(start, start + size) for start in starts]
