"""The common tokenizers, as transformers 5 builds them, without its seconds of importing.

transformers takes tokenizer.json as it is only for its generic class. Any other class keeps the
vocabulary, and builds the rest anew from tokenizer_config.json.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import models, normalizers, pre_tokenizers, processors

from bitlean.convert.files import optional_json

Settings = dict[str, Any]

GENERIC = "PreTrainedTokenizerFast"
RESOLVED = "bitlean_resolved"  # marks a tokenizer.json to which every setting has been applied
# Those that are followed here or by the caller, and those that change no token.
_KNOWN_SETTINGS = {
    *(RESOLVED, "tokenizer_class", "model_max_length", "max_len", "model_input_names"),
    *("truncation_side", "split_special_tokens", "chat_template", "added_tokens_decoder"),
    *("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"),
    *("do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space"),
    *("do_basic_tokenize", "never_split", "trim_offsets", "errors", "sp_model_kwargs"),
    *("max_length", "stride", "truncation_strategy", "clean_up_tokenization_spaces"),
    *("padding_side", "pad_to_multiple_of", "pad_token_type_id", "backend", "use_fast"),
    *("name_or_path", "special_tokens_map_file", "tokenizer_file", "full_tokenizer_file"),
    *("is_local", "local_files_only", "processor_class"),
}


class Obstacle(NamedTuple):
    """Why a tokenizer is left to transformers."""

    setting: str
    changes_tokens: bool  # surely, and not just possibly


def _word_piece(splitter: Any, settings: Settings) -> None:
    splitter.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    splitter.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    splitter.model.unk_token = _content(settings["unk_token"])
    splitter.model.continuing_subword_prefix, splitter.model.max_input_chars_per_word = "##", 100


def _byte_pairs(splitter: Any, settings: Settings) -> None:
    splitter.normalizer = normalizers.Sequence([])
    splitter.pre_tokenizer = pre_tokenizers.ByteLevel(settings.get("add_prefix_space", False))
    splitter.model.dropout = None


def _unigram(splitter: Any, settings: Settings) -> None:
    maps = [part for part in _parts(splitter) if isinstance(part, normalizers.Precompiled)]
    splitter.normalizer = normalizers.Sequence(maps[:1])
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    splitter.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace("▁", scheme)]
    )


class _Class(NamedTuple):
    model: type
    build: Callable[[Any, Settings], None]
    defaults: Settings
    pair: str
    ends: tuple[str, str] = ("cls_token", "sep_token")


_BERT = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_ROBERTA = {f"{name}_token": f"<{name}>" for name in ("unk", "pad", "mask")}
_ROBERTA |= {"bos_token": "<s>", "cls_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"}
_TYPED, _UNTYPED = "first $A last $B:1 last:1", "first $A last last $B last"
_CLASSES = {
    "BertTokenizer": _Class(
        models.WordPiece, _word_piece, _BERT | {"model_input_names": ["token_type_ids"]}, _TYPED
    ),
    "DistilBertTokenizer": _Class(models.WordPiece, _word_piece, _BERT, _TYPED),
    "MPNetTokenizer": _Class(
        models.WordPiece, _word_piece, _ROBERTA | {"unk_token": "[UNK]"}, _UNTYPED
    ),
    "RobertaTokenizer": _Class(models.BPE, _byte_pairs, _ROBERTA, _UNTYPED),
    "XLMRobertaTokenizer": _Class(
        models.Unigram, _unigram, _ROBERTA, _UNTYPED, ("bos_token", "eos_token")
    ),
}
_CLASS_OF_TYPE = {
    **dict.fromkeys(["bert", "distilbert", "nomic_bert"], "BertTokenizer"),
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
# For these model types, transformers distrusts the class that a folder names.
_FORCED_CLASSES = {"modernbert": GENERIC, "qwen2": "Qwen2Tokenizer"}


def saved_settings(folder: Path, config: Settings, overrides: Settings) -> Settings:
    """tokenizer_config.json, with what the older files and the class's defaults add to it."""
    settings = optional_json(folder / "tokenizer_config.json")
    if settings.get(RESOLVED):
        return settings
    if "added_tokens_decoder" not in settings:
        settings |= optional_json(folder / "special_tokens_map.json")
    kind = config.get("model_type")
    name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if kind is None and not name:  # TensorRT-LLM's config, beside a tokenizer that we wrote
        settings.setdefault(
            "model_input_names", ["token_type_ids"] * (not config.get("is_roberta"))
        )
        name = GENERIC
    name = _FORCED_CLASSES.get(str(kind), name) or _CLASS_OF_TYPE.get(str(kind), f"{kind}'s")
    name = GENERIC if name in (GENERIC, "TokenizersBackend") else name.removesuffix("Fast")
    defaults = _CLASSES[name].defaults if name in _CLASSES else {}
    return defaults | settings | overrides | {"tokenizer_class": name}


def special_tokens(settings: Settings) -> dict[str, str]:
    """By their names, such as eos_token."""
    return {
        name: _content(token)
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def apply_settings(
    splitter: Any, folder: Path, settings: Settings, overrides: Settings
) -> Obstacle | None:
    """Make the tokenizer of tokenizer.json what transformers would build, or say why not."""
    splitter.encode_special_tokens = bool(settings.get("split_special_tokens"))
    if settings.get(RESOLVED):
        return None
    found = list(_obstacles(splitter, folder, settings, overrides))
    kind = _CLASSES.get(settings["tokenizer_class"])
    if kind and isinstance(splitter.model, kind.model):
        kind.build(splitter, settings)
        first, last = (splitter.token_to_id(_content(settings[end] or "")) for end in kind.ends)
        if first is not None and last is not None:
            splitter.post_processor = processors.TemplateProcessing(
                "first $A last", kind.pair, [("first", first), ("last", last)]
            )
    return max(found, key=lambda obstacle: obstacle.changes_tokens, default=None)


def _obstacles(
    splitter: Any, folder: Path, settings: Settings, overrides: Settings
) -> Iterator[Obstacle]:
    name = settings["tokenizer_class"]
    if name != GENERIC and not (
        name in _CLASSES and isinstance(splitter.model, _CLASSES[name].model)
    ):
        yield Obstacle(f"the tokenizer_class {name}", False)
    for key, value in settings.items():
        if value and key not in _KNOWN_SETTINGS and not key.endswith("_token"):
            yield Obstacle(f"the setting {key}", False)
    for key in overrides.keys() & {"add_bos_token", "add_eos_token"}:  # saved ones are dropped
        yield Obstacle(f"the setting {key}", True)

    added = splitter.get_added_tokens_decoder()
    if (listed := settings.get("added_tokens_decoder")) is not None:
        agrees = all(
            int(index) in added and all(getattr(added[int(index)], k) == v for k, v in t.items())
            for index, t in listed.items()
        )
        if not agrees or (name != GENERIC and len(listed) != len(added)):
            yield Obstacle("added_tokens_decoder", True)
    wanted = [*special_tokens(settings).values()]
    for key in (
        "additional_special_tokens",
        "extra_special_tokens",
        "model_specific_special_tokens",
    ):
        extras = settings.get(key) or []
        wanted += map(_content, extras.values() if isinstance(extras, dict) else extras)
    if listed is None:
        wanted += optional_json(folder / "added_tokens.json")
    contents = {token.content for token in added.values()}
    for token in wanted:
        if token not in contents:
            yield Obstacle(f"the added token {token}", splitter.token_to_id(token) is None)
    if splitter.encode_special_tokens and name != GENERIC:  # a class decides which are special
        yield Obstacle("split_special_tokens", False)


def add_lowercasing(splitter: Any) -> None:
    """As sentence-transformers' do_lower_case does, which leaves special tokens whole."""
    parts = _parts(splitter)
    if not any(isinstance(part, normalizers.Lowercase) for part in parts):
        splitter.normalizer = normalizers.Sequence([normalizers.Lowercase(), *parts])


def _parts(splitter: Any) -> list[Any]:
    whole: Any = splitter.normalizer
    if isinstance(whole, normalizers.Sequence):
        return list(whole)  # type: ignore[call-overload,no-any-return]
    return [] if whole is None else [whole]


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)
