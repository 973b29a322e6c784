"""A folder's tokenizer, as transformers' AutoTokenizer builds it, without importing that."""

import json
import re
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer, models, processors

from bitlean.errors import CheckpointError
from bitlean.files.hub import transformer_folder
from bitlean.files.json_files import optional_json
from bitlean.text.added_tokens import ROLES, add_tokens
from bitlean.text.classes import CLASSES, GENERIC, Settings, TokenizerClass, class_name, text_of

_SOURCES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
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
    *("is_local", "local_files_only", "processor_class", "legacy", "split_by_punct"),
    *("use_default_system_prompt", "spaces_between_special_tokens", "vocab_type", "unk_id"),
    *("response_template", "response_schema", "chat_control_tokens", "from_slow", "verbose"),
}


class Loaded(NamedTuple):
    backend: Any  # of the tokenizers library, or else one that transformers has only in Python
    settings: Settings  # in the words of tokenizer_config.json


class _Obstacle(NamedTuple):
    """Why a tokenizer is left to transformers."""

    setting: str
    changes_tokens: bool  # surely, and not just possibly


def load_tokenizer(
    folder: Path, overrides: Settings | None = None, *, lenient: bool = False
) -> Loaded | None:
    """None if the folder has no tokenizer. `overrides` are keywords for AutoTokenizer.

    Without transformers, a setting that needs it is an error, or if `lenient` a warning.
    """
    inner = transformer_folder(folder)
    source = next((path for name in _SOURCES for path in sorted(inner.glob(name))), None)
    if source is None:
        return None
    try:
        return _load(source, model_config(folder), overrides or {}, lenient)
    except ImportError as error:
        raise ModuleNotFoundError(f"cannot load {source}: {str(error).strip()}") from error
    except (CheckpointError, Warning):
        raise
    except Exception as error:  # the libraries raise nothing more precise
        raise CheckpointError(f"cannot load {source}: {error}. Fetch it again") from None


def model_config(folder: Path) -> Settings:
    inner = transformer_folder(folder)
    return optional_json(folder / "config.json") | optional_json(inner / "config.json")


def _load(source: Path, config: Settings, overrides: Settings, lenient: bool) -> Loaded:
    loaded, obstacle = None, _Obstacle("a tokenizer without tokenizer.json", True)
    if source.name == "tokenizer.json":
        text = source.read_text("utf-8")
        saved, settings = (
            Tokenizer.from_str(text),
            _settings(source.parent, config, overrides, text),
        )
        loaded = Loaded(_built(saved, text, source.parent, settings), settings)
        if (found := _obstacle(saved, settings, overrides)) is None:
            return loaded
        obstacle = found
    if find_spec("transformers"):
        return _load_with_transformers(source.parent, overrides)
    remedy = "needs transformers: pip install 'bitlean[hf]'"
    if loaded is None or (obstacle.changes_tokens and not lenient):
        raise ImportError(f"{obstacle.setting} {remedy}")
    warnings.warn(
        f"{source} is taken as it is, and may give other tokens than in training. To follow "
        f"{obstacle.setting} {remedy}",
        stacklevel=6,
    )
    return loaded


def _settings(folder: Path, config: Settings, overrides: Settings, tokenizer_json: str) -> Settings:
    """tokenizer_config.json, with what the older files and the class's defaults add to it."""
    settings = optional_json(folder / "tokenizer_config.json")
    if settings.get(RESOLVED):
        return settings
    if "added_tokens_decoder" not in settings:
        for name, token in optional_json(folder / "special_tokens_map.json").items():
            if (
                name.endswith("_token")
                and name not in ROLES
                and isinstance(settings.get(name), str)
            ):
                continue  # of the tokens that are a model's own, the config's wins
            is_one_token = isinstance(token, dict) and "content" in token
            settings[name] = token | {"special": True} if is_one_token else token
    kind = config.get("model_type")
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if kind is None and not named:  # TensorRT-LLM's config, beside a tokenizer that we wrote
        settings.setdefault(
            "model_input_names", [] if config.get("is_roberta") else ["token_type_ids"]
        )
        named = GENERIC
    name = class_name(named, str(kind), tokenizer_json)
    defaults = CLASSES[name].defaults if name in CLASSES else {}
    return defaults | settings | overrides | {"tokenizer_class": name}


def _class_of(saved: Any, settings: Settings) -> TokenizerClass | None:
    kind = CLASSES.get(settings["tokenizer_class"])
    return kind if kind and isinstance(saved.model, kind.model) else None


def _built(saved: Any, text: str, folder: Path, settings: Settings) -> Any:
    """It may add to `settings`."""
    if saved.truncation:
        settings.setdefault("truncation_side", saved.truncation["direction"])
    if saved.padding:
        settings.setdefault("pad_token", saved.padding["pad_token"])
    tokenizer = saved
    if not settings.get(RESOLVED):
        if kind := _class_of(saved, settings):
            kind.build(tokenizer := Tokenizer(_model(saved, text, settings, kind)), saved, settings)
            tokenizer.post_processor = saved.post_processor
        add_tokens(tokenizer, saved, folder, settings, kind)
        if kind and kind.pair:
            ends = (tokenizer.token_to_id(text_of(settings[end] or "")) for end in kind.ends)
            if None not in (ids := dict(zip(("first", "last"), ends, strict=True))).values():
                template = "first $A last", kind.pair, list(ids.items())
                tokenizer.post_processor = processors.TemplateProcessing(*template)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    return tokenizer


def _model(saved: Any, text: str, settings: Settings, kind: TokenizerClass) -> Any:
    """A class of Unigram chooses its own unknown token. Building one anew is slow."""
    if kind.model is not models.Unigram:
        return saved.model
    unknown = kind.unknown_id or saved.model.token_to_id(text_of(settings["unk_token"]))
    unknown = settings.get("unk_id", 0) if unknown is None else unknown
    if re.search(rf'"unk_id":\s*{unknown}\b', text) and not re.search(
        r'"byte_fallback":\s*true', text
    ):
        return saved.model
    return models.Unigram([*map(tuple, json.loads(text)["model"]["vocab"])], unknown, False)


def _obstacle(saved: Any, settings: Settings, overrides: Settings) -> _Obstacle | None:
    if settings.get(RESOLVED):
        return None
    for key in overrides.keys() & {"add_bos_token", "add_eos_token"}:  # saved ones are dropped
        return _Obstacle(f"the setting {key}", True)
    if settings.get("fix_mistral_regex"):
        return _Obstacle("the setting fix_mistral_regex", True)
    name, kind = settings["tokenizer_class"], _class_of(saved, settings)
    if name != GENERIC and not kind:
        return _Obstacle(f"the tokenizer_class {name}", False)
    for key, value in settings.items():
        if value and key not in _KNOWN_SETTINGS and not key.endswith("_token"):
            return _Obstacle(f"the setting {key}", False)
    return None


def _load_with_transformers(folder: Path, overrides: Settings) -> Loaded:
    from transformers import AutoTokenizer

    # A folder must not choose where else to load from, nor run code.
    options = overrides | {"trust_remote_code": False, "local_files_only": True}
    theirs: Any = AutoTokenizer.from_pretrained(folder, **options)
    names = (
        *("truncation_side", "model_max_length", "model_input_names", "split_special_tokens"),
        "clean_up_tokenization_spaces",
    )
    settings = theirs.special_tokens_map | {name: getattr(theirs, name) for name in names}
    if not theirs.is_fast:
        return Loaded(theirs, settings)
    theirs.backend_tokenizer.no_truncation()
    theirs.backend_tokenizer.no_padding()
    return Loaded(theirs.backend_tokenizer, settings)
