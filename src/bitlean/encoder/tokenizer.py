"""From texts to sequences of token ids.

The library only splits texts. Special tokens, truncation and windows are added here, since its own
settings for those are state that threads would share.
"""

import json
import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import tokenizers

from bitlean.convert.files import CheckpointError, optional_json
from bitlean.convert.hub import transformer_folder
from bitlean.encoder import long_texts, tokenizer_json
from bitlean.encoder.tokenizer_json import Obstacle, Settings
from bitlean.runtime.batching import Sequence

Text = TypeVar("Text", str, list[int])

_SOURCES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
_TYPED_BY_DEFAULT = ("bert", "roberta", "xlm-roberta", "camembert", "nomic_bert")
_MARKS = [2**31, 2**31 + 1]  # stand for the two texts in a template
_HALF_A_PAIR = "a text has half of a surrogate pair: decode its bytes with the right encoding"


class _Piece(NamedTuple):
    text: int | None  # which text goes here, or None for a special token
    id: int
    type: int


class Tokenizer:
    """`settings` are in the words of tokenizer_config.json."""

    def __init__(self, splitter: Any, settings: Settings) -> None:
        self._splitter = splitter
        self.keeps_end = settings.get("truncation_side") == "left"  # of a text that is cut
        self.max_length = int(settings.get("model_max_length", settings.get("max_len")) or 0)
        self.special_tokens = tokenizer_json.special_tokens(settings)
        self._splits_special = bool(settings.get("split_special_tokens"))
        self._has_types = "token_type_ids" in (settings.get("model_input_names") or ())
        self._templates = {
            count: [
                _Piece(_MARKS.index(id) if id in _MARKS else None, id, kind * self._has_types)
                for id, kind in zip(*self._template(count), strict=True)
            ]
            for count in (1, 2)
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._splitter.encode_special_tokens = self._splits_special  # its pickle leaves that out

    @staticmethod
    def find(
        folder: Path, overrides: Settings | None = None, *, lenient: bool = False
    ) -> "Tokenizer | None":
        """None if the folder has no tokenizer. `overrides` are keywords for AutoTokenizer.

        Without transformers, a setting that needs it is an error, or if `lenient` a warning.
        """
        inner = transformer_folder(folder)
        source = next((path for name in _SOURCES for path in sorted(inner.glob(name))), None)
        if source is None:
            return None
        config = optional_json(folder / "config.json") | optional_json(inner / "config.json")
        try:
            splitter, settings = _load(source, config, overrides or {}, lenient)
            default_types = 2 * (config.get("model_type") in _TYPED_BY_DEFAULT)
            if not config.get("type_vocab_size", default_types):  # such a model ignores them
                settings["model_input_names"] = []
            is_fast = isinstance(splitter, tokenizers.Tokenizer)
            return (Tokenizer if is_fast else _PythonTokenizer)(splitter, settings)
        except ImportError as error:
            raise ModuleNotFoundError(f"cannot load {source}: {str(error).strip()}") from error
        except (CheckpointError, Warning):
            raise
        except Exception as error:  # the libraries raise nothing more precise
            raise CheckpointError(f"cannot load {source}: {error}. Fetch it again") from None

    def to_json(self) -> str:
        return str(self._splitter.to_str())

    def save(self, folder: Path) -> None:
        """With every setting applied, so that loading it needs no transformers."""
        settings: Settings = self.special_tokens | {
            tokenizer_json.RESOLVED: True,
            "tokenizer_class": tokenizer_json.GENERIC,
            "model_input_names": [
                "input_ids",
                *["token_type_ids"] * self._has_types,
                "attention_mask",
            ],
            "truncation_side": "left" if self.keeps_end else "right",
            "split_special_tokens": self._splits_special,
        }
        if self.max_length:
            settings["model_max_length"] = self.max_length
        (folder / "tokenizer.json").write_text(self.to_json(), "utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), "utf-8")

    def add_lowercasing(self) -> None:
        tokenizer_json.add_lowercasing(self._splitter)

    def drop_special_tokens(self) -> None:
        self._templates = {
            count: [piece for piece in template if piece.text is not None]
            for count, template in self._templates.items()
        }

    def _template(self, count: int) -> tuple[list[int], list[int]]:
        """See where the library puts the special tokens, round texts of one marked token each."""
        self._splitter.no_truncation()
        self._splitter.no_padding()
        texts = [tokenizers.Encoding() for _ in range(count)]
        for index, text in enumerate(texts):
            text.pad(1, pad_id=_MARKS[index], pad_type_id=index)
        joined = self._splitter.post_process(*texts)
        return joined.ids, joined.type_ids

    def special_count(self, texts: int) -> int:
        return len(self._templates[texts]) - texts

    def token_id(self, token: str) -> int | None:
        found: int | None = self._splitter.token_to_id(token)
        return found

    def split(self, texts: list[str]) -> list[list[int]]:
        return [text.ids for text in self._encode(self._splitter.encode_batch_fast, texts)]

    def split_enough(self, texts: list[str], count: int) -> list[list[int]]:
        """Of a text with more than `count` tokens, tokens past one more may be left out."""
        return long_texts.split_enough(self, texts, count + 1)

    def split_with_offsets(self, texts: list[str]) -> list[Any]:
        """Return the library's encodings, for their ids, offsets and word_ids."""
        return self._encode(self._splitter.encode_batch, texts)

    def _encode(self, encode_batch: Any, texts: list[str]) -> list[Any]:
        try:
            if len(texts) == 1:  # its threads take longer to wake than one text takes
                return [self._splitter.encode(texts[0], add_special_tokens=False)]
            return list(encode_batch(texts, add_special_tokens=False))
        except (TypeError, UnicodeError):
            raise ValueError(_HALF_A_PAIR) from None

    def join(self, *texts: list[int]) -> Sequence:
        ids: list[int] = []
        types: list[int] = []
        for text, id, kind in self._templates[len(texts)]:
            if text is None:
                ids.append(id)
                types.append(kind)
            else:
                ids += texts[text]
                types += [kind] * len(texts[text])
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
        ids = self._splitter.build_inputs_with_special_tokens(*texts)
        if not self._has_types:
            return ids, [0] * len(ids)
        return ids, self._splitter.create_token_type_ids_from_sequences(*texts)

    def _lacks(self, what: str) -> NotImplementedError:
        name = type(self._splitter).__name__
        return NotImplementedError(f"{name} exists only in Python, and has no {what}")

    def to_json(self) -> str:
        raise self._lacks("tokenizer.json to export: use the model as it is")

    def save(self, folder: Path) -> None:
        self._splitter.save_pretrained(folder)

    def add_lowercasing(self) -> None:
        if not getattr(self._splitter, "do_lower_case", False):
            raise self._lacks("do_lower_case: turn that off, and lower the texts yourself")

    def token_id(self, token: str) -> int | None:
        found: int | None = self._splitter.get_vocab().get(token)
        return found

    def split(self, texts: list[str]) -> list[list[int]]:
        splitter, options = self._splitter, {"split_special_tokens": self._splits_special}
        return [splitter.convert_tokens_to_ids(splitter.tokenize(t, **options)) for t in texts]

    def split_enough(self, texts: list[str], count: int) -> list[list[int]]:
        return self.split([self.cut(text, long_texts.MAX_CHARACTERS) for text in texts])

    def split_with_offsets(self, texts: list[str]) -> list[Any]:
        raise self._lacks("offsets, which tag and answer need: run this model with transformers")

    def _shares(self, texts: list[list[int]], room: int) -> list[int]:
        excess = sum(map(len, texts)) - room
        kept = self._splitter.truncate_sequences(*texts, num_tokens_to_remove=excess)
        return [len(text) for text in kept[: len(texts)]]


def _load(source: Path, config: Settings, overrides: Settings, lenient: bool) -> tuple[Any, Any]:
    settings = tokenizer_json.saved_settings(source.parent, config, overrides)
    splitter, obstacle = None, Obstacle("a tokenizer without tokenizer.json", True)
    if source.name == "tokenizer.json":
        splitter = tokenizers.Tokenizer.from_file(str(source))
        if splitter.truncation:
            settings.setdefault("truncation_side", splitter.truncation["direction"])
        found = tokenizer_json.apply_settings(splitter, source.parent, settings, overrides)
        if found is None:
            return splitter, settings
        obstacle = found
    if find_spec("transformers"):
        return _load_with_transformers(source.parent, overrides)
    remedy = "needs transformers: pip install 'bitlean[hf]'"
    if splitter is None or (obstacle.changes_tokens and not lenient):
        raise ImportError(f"{obstacle.setting} {remedy}")
    warnings.warn(
        f"{source} is taken as it is, and may give other tokens than in training. To follow "
        f"{obstacle.setting} {remedy}",
        stacklevel=5,
    )
    return splitter, settings


def _load_with_transformers(folder: Path, overrides: Settings) -> tuple[Any, Settings]:
    from transformers import AutoTokenizer

    # A folder must not choose where else to load from, nor run code.
    options = overrides | {"trust_remote_code": False, "local_files_only": True}
    theirs: Any = AutoTokenizer.from_pretrained(folder, **options)
    names = ("truncation_side", "model_max_length", "model_input_names", "split_special_tokens")
    settings = theirs.special_tokens_map | {name: getattr(theirs, name) for name in names}
    return (theirs.backend_tokenizer if theirs.is_fast else theirs), settings


def windows(length: int, size: int) -> list[range]:
    """Cover `length` tokens with windows of `size` that overlap by a third or more."""
    if length <= size:
        return [range(length)]
    starts = [*range(0, length - size, size - size // 3), length - size]
    return [range(start, start + size) for start in starts]
