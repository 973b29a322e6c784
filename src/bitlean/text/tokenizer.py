"""From texts to sequences of token ids.

The library only splits texts. Special tokens, truncation and windows are added here, since its own
settings for those are state that threads would share.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import tokenizers
from tokenizers import normalizers

from bitlean.errors import UserError, naming
from bitlean.text import long_texts
from bitlean.text.added_tokens import special_tokens
from bitlean.text.classes import GENERIC, Settings, normalizers_of
from bitlean.text.loading import RESOLVED, load_tokenizer, model_config

Text = TypeVar("Text", str, list[int])

_TYPED_BY_DEFAULT = ("bert", "roberta", "xlm-roberta", "camembert", "nomic_bert")
_MARKS = [2**31, 2**31 + 1]  # stand for the two texts in a template
HALF_A_PAIR = "a text has half of a surrogate pair: decode its bytes with the right encoding"


class Sequence(NamedTuple):
    """What a model reads at once: a text or a pair, with the special tokens."""

    ids: list[int]
    types: list[int]
    positions: list[int] | None = None  # if not the usual


def input_names(has_types: bool) -> list[str]:
    """The value of the setting model_input_names."""
    types = ["token_type_ids"] if has_types else []
    return ["input_ids", *types, "attention_mask"]


class _Piece(NamedTuple):
    text: int | None  # which text goes here, or None for a special token
    id: int
    type: int


class Tokenizer:
    """`settings` are in the words of tokenizer_config.json."""

    def __init__(self, backend: Any, settings: Settings) -> None:
        self.backend = backend
        self.keeps_end = settings.get("truncation_side") == "left"  # of a text that is cut
        self.max_length = int(settings.get("model_max_length", settings.get("max_len")) or 0)
        self.special_tokens = special_tokens(settings)
        self._splits_special = bool(settings.get("split_special_tokens"))
        self._has_types = "token_type_ids" in (settings.get("model_input_names") or ())
        self._unknown: int | None = None  # that is left out
        self._blank: int | None = None  # that stands for a text without tokens
        self._templates = {
            count: [
                _Piece(
                    _MARKS.index(id) if id in _MARKS else None, id, kind if self._has_types else 0
                )
                for id, kind in zip(*self._template(count), strict=True)
            ]
            for count in (1, 2)
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.backend.encode_special_tokens = self._splits_special  # its pickle leaves that out

    @staticmethod
    def find(
        folder: Path, overrides: Settings | None = None, *, lenient: bool = False
    ) -> "Tokenizer | None":
        """That of `load_tokenizer`, if the folder has one."""
        if (loaded := load_tokenizer(folder, overrides, lenient=lenient)) is None:
            return None
        (backend, settings), config = loaded, model_config(folder)
        if not config.get("type_vocab_size", config.get("model_type") in _TYPED_BY_DEFAULT):
            settings["model_input_names"] = []  # such a model ignores token types
        is_fast = isinstance(backend, tokenizers.Tokenizer)
        with naming(folder / "tokenizer_config.json"):
            return (Tokenizer if is_fast else _PythonTokenizer)(backend, settings)

    def to_json(self) -> str:
        return str(self.backend.to_str())

    def save(self, folder: Path) -> None:
        """With every setting applied, so that loading it needs no transformers."""
        settings: Settings = self.special_tokens | {
            RESOLVED: True,
            "tokenizer_class": GENERIC,
            "model_input_names": input_names(self._has_types),
            "truncation_side": "left" if self.keeps_end else "right",
            "split_special_tokens": self._splits_special,
        }
        if self.max_length:
            settings["model_max_length"] = self.max_length
        (folder / "tokenizer.json").write_text(self.to_json(), "utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), "utf-8")

    def add_lowercasing(self) -> None:
        """As sentence-transformers' do_lower_case does, which leaves special tokens whole."""
        parts = normalizers_of(self.backend)
        if not any(isinstance(part, normalizers.Lowercase) for part in parts):
            self.backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *parts])

    def drop_special_tokens(self) -> None:
        self._templates = {
            count: [piece for piece in template if piece.text is not None]
            for count, template in self._templates.items()
        }

    def keep_only_known_tokens(self, blank: int) -> None:
        """For a static embedder."""
        self.drop_special_tokens()
        model = json.loads(self.to_json())["model"]
        self._unknown = (
            self.token_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        )
        self._blank = blank

    def _template(self, count: int) -> tuple[list[int], list[int]]:
        """See where the library puts the special tokens, round texts of one marked token each."""
        texts = [tokenizers.Encoding() for _ in range(count)]
        for index, text in enumerate(texts):
            text.pad(1, pad_id=_MARKS[index], pad_type_id=index)
        joined = self.backend.post_process(*texts)
        return joined.ids, joined.type_ids

    def special_count(self, texts: int) -> int:
        """How many special tokens go with one text, or with two."""
        return len(self._templates[texts]) - texts

    def token_id(self, token: str) -> int | None:
        found: int | None = self.backend.token_to_id(token)
        return found

    def split(self, texts: list[str]) -> list[list[int]]:
        """Each text's ids, without special tokens around them."""
        return [text.ids for text in self._encode(self.backend.encode_batch_fast, texts)]

    def split_enough(self, texts: list[str], count: int) -> list[list[int]]:
        """Of a text with more than `count` tokens, tokens past one more may be left out."""
        return long_texts.split_enough(self, texts, count + 1)

    def split_with_offsets(self, texts: list[str]) -> list[Any]:
        """Return the library's encodings, for their ids, offsets and word_ids."""
        return self._encode(self.backend.encode_batch, texts)

    def _encode(self, encode_batch: Any, texts: list[str]) -> list[Any]:
        try:
            if len(texts) == 1:  # its threads take longer to wake than one text takes
                return [self.backend.encode(texts[0], add_special_tokens=False)]
            return list(encode_batch(texts, add_special_tokens=False))
        except (TypeError, UnicodeError):
            raise UserError(HALF_A_PAIR) from None

    def join(self, *texts: list[int]) -> Sequence:
        """One text or two, with the special tokens around them."""
        ids: list[int] = []
        types: list[int] = []
        for text, id, kind in self._templates[len(texts)]:
            if text is None:
                ids.append(id)
                types.append(kind)
            else:
                ids += texts[text]
                types += [kind] * len(texts[text])
        if self._blank is not None:
            ids = [id for id in ids if id != self._unknown] or [self._blank]
            types = [0] * len(ids)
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
        return self.join(*map(self.cut, texts, self._shares(texts, room))), True

    def _shares(self, texts: list[list[int]], room: int) -> list[int]:
        shorter = min(*map(len, texts), room // 2) if len(texts) == 2 else 0
        longer = int(len(texts) == 2 and len(texts[1]) >= len(texts[0]))
        return [room - shorter if index == longer else shorter for index in range(len(texts))]

    def cut(self, text: Text, size: int) -> Text:
        return text[max(len(text) - size, 0) :] if self.keeps_end else text[:size]


class _PythonTokenizer(Tokenizer):
    """One that transformers has only in Python, such as PhoBERT's or Japanese BERT's."""

    def _template(self, count: int) -> tuple[list[int], list[int]]:
        texts = [[mark] for mark in _MARKS[:count]]
        ids = self.backend.build_inputs_with_special_tokens(*texts)
        if not self._has_types:
            return ids, [0] * len(ids)
        return ids, self.backend.create_token_type_ids_from_sequences(*texts)

    def _lacks(self, what: str) -> NotImplementedError:
        name = type(self.backend).__name__
        return NotImplementedError(f"{name} exists only in Python, and has no {what}")

    def to_json(self) -> str:
        raise self._lacks("tokenizer.json to export: use the model as it is")

    def save(self, folder: Path) -> None:
        self.backend.save_pretrained(folder)

    def add_lowercasing(self) -> None:
        if not getattr(self.backend, "do_lower_case", False):
            raise self._lacks("do_lower_case: turn that off, and lower the texts yourself")

    def token_id(self, token: str) -> int | None:
        found: int | None = self.backend.get_vocab().get(token)
        return found

    def split(self, texts: list[str]) -> list[list[int]]:
        backend, options = self.backend, {"split_special_tokens": self._splits_special}
        return [backend.convert_tokens_to_ids(backend.tokenize(t, **options)) for t in texts]

    def split_enough(self, texts: list[str], count: int) -> list[list[int]]:
        return self.split([self.cut(text, long_texts.MAX_CHARACTERS) for text in texts])

    def split_with_offsets(self, texts: list[str]) -> list[Any]:
        raise self._lacks("offsets, which tag and answer need: run this model with transformers")

    def _shares(self, texts: list[list[int]], room: int) -> list[int]:
        excess = sum(map(len, texts)) - room
        kept = self.backend.truncate_sequences(*texts, num_tokens_to_remove=excess)
        return [len(text) for text in kept[: len(texts)]]


def windows(length: int, size: int) -> list[range]:
    """Cover `length` tokens with windows of `size` that overlap by a third or more."""
    if length <= size:
        return [range(length)]
    starts = [*range(0, length - size, size - size // 3), length - size]
    return [range(start, start + size) for start in starts]
