"""What each common tokenizer class of transformers 5 builds around a vocabulary.

transformers takes tokenizer.json as it is only for its generic class. Any other class keeps the
vocabulary and the merges, and builds the rest anew from tokenizer_config.json.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

Settings = dict[str, Any]

GENERIC = "PreTrainedTokenizerFast"
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
# Qwen takes one digit at a time, and Llama 3 up to three.
WORDS_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def text_of(token: Any) -> str:
    """A setting names a token by its text, or by a dict with its flags too."""
    return str(token["content"] if isinstance(token, dict) else token)


def normalizers_of(tokenizer: Any) -> list[Any]:
    whole: Any = tokenizer.normalizer
    if isinstance(whole, normalizers.Sequence):
        return list(whole)  # type: ignore[call-overload,no-any-return]
    return [] if whole is None else [whole]


def sentencepiece_decoder(strips_space: bool) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", 1)] if strips_space else steps)


def _word_piece(new: Any, saved: Any, settings: Settings) -> None:
    new.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    new.pre_tokenizer, new.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    new.model.unk_token = text_of(settings["unk_token"])
    new.model.continuing_subword_prefix, new.model.max_input_chars_per_word = "##", 100


def _reset_merging(model: Any, falls_back_to_bytes: bool, unknown: str | None = None) -> None:
    model.fuse_unk = model.byte_fallback = falls_back_to_bytes
    model.unk_token, model.dropout, model.ignore_merges = unknown, None, False
    model.continuing_subword_prefix = model.end_of_word_suffix = None


def _gpt2(new: Any, saved: Any, settings: Settings) -> None:
    _reset_merging(new.model, falls_back_to_bytes=False)
    new.pre_tokenizer = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")))
    new.decoder = decoders.ByteLevel()


def _qwen2(new: Any, saved: Any, settings: Settings) -> None:
    _reset_merging(new.model, falls_back_to_bytes=False)
    words = pre_tokenizers.Split(Regex(WORDS_PATTERN % ""), "isolated")
    in_bytes = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")), use_regex=False)
    new.normalizer, new.decoder = normalizers.NFC(), decoders.ByteLevel()
    new.pre_tokenizer = pre_tokenizers.Sequence([words, in_bytes])


def _llama(new: Any, saved: Any, settings: Settings) -> None:
    _reset_merging(new.model, falls_back_to_bytes=True)
    adds_space, scheme = settings.get("add_prefix_space") in (None, True), "never"
    if adds_space:  # with `legacy`, after each special token too
        scheme = "always" if settings.get("legacy") else "first"
    new.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    new.decoder = sentencepiece_decoder(adds_space)


def _gemma(new: Any, saved: Any, settings: Settings) -> None:
    _reset_merging(new.model, falls_back_to_bytes=True, unknown=text_of(settings["unk_token"]))
    new.normalizer, new.decoder = normalizers.Replace(" ", SPACE), sentencepiece_decoder(False)
    new.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")


def _character_maps(saved: Any) -> list[Any]:
    return [part for part in normalizers_of(saved) if isinstance(part, normalizers.Precompiled)][:1]


def _xlm_roberta(new: Any, saved: Any, settings: Settings) -> None:
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    new.normalizer = normalizers.Sequence(_character_maps(saved))
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE, scheme)]
    new.pre_tokenizer, new.decoder = (
        pre_tokenizers.Sequence(words),
        decoders.Metaspace(SPACE, scheme),
    )


def _deberta(new: Any, saved: Any, settings: Settings) -> None:
    steps: list[Any] = [normalizers.Lowercase()] if settings.get("do_lower_case") else []
    strip = normalizers.Strip(left=False, right=True)
    if maps := _character_maps(saved):
        steps += [*maps, strip, normalizers.Replace(Regex(" {2,}"), " ")]
    else:
        steps += [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]
    scheme = "always" if settings.get("add_prefix_space", True) else "first"
    words: list[Any] = [pre_tokenizers.Metaspace(SPACE, scheme)]
    if settings.get("split_by_punct"):
        words.insert(0, pre_tokenizers.Punctuation())
    new.normalizer, new.decoder = normalizers.Sequence(steps), decoders.Metaspace(SPACE, scheme)
    new.pre_tokenizer = pre_tokenizers.Sequence(words)


class TokenizerClass(NamedTuple):
    model: type
    build: Callable[[Any, Any, Settings], None]  # takes the new tokenizer, and the saved one
    defaults: Settings
    pair: str | None = None  # the template of two texts. Without one, the saved template holds.
    ends: tuple[str, str] = ("cls_token", "sep_token")
    mask_strips_left: bool = False  # if the class has to add it
    resets_special_flags: bool = False


_WITH_TYPES = {"model_input_names": ["token_type_ids"]}
_BERT = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_DEBERTA = _BERT | _WITH_TYPES | {"bos_token": "[CLS]", "eos_token": "[SEP]"}
_LLAMA = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_ROBERTA = _LLAMA | {
    "cls_token": "<s>",
    "sep_token": "</s>",
    "pad_token": "<pad>",
    "mask_token": "<mask>",
}
_CAMEMBERT = _ROBERTA | {
    "additional_special_tokens": [f"<{name}>NOTUSED" for name in ("s", "/s", "unk")]
}
_GEMMA = {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")}
_GPT2 = dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>")
_QWEN2 = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>")
_TYPED, _UNTYPED = "first $A last $B:1 last:1", "first $A last last $B last"
_BOS_AND_EOS = "bos_token", "eos_token"

CLASSES = {
    "BertTokenizer": TokenizerClass(models.WordPiece, _word_piece, _BERT | _WITH_TYPES, _TYPED),
    "DistilBertTokenizer": TokenizerClass(models.WordPiece, _word_piece, _BERT, _TYPED),
    "MPNetTokenizer": TokenizerClass(
        models.WordPiece,
        _word_piece,
        _ROBERTA | {"unk_token": "[UNK]"},
        _UNTYPED,
        mask_strips_left=True,
    ),
    "RobertaTokenizer": TokenizerClass(models.BPE, _gpt2, _ROBERTA, _UNTYPED),
    "XLMRobertaTokenizer": TokenizerClass(
        models.Unigram, _xlm_roberta, _ROBERTA, _UNTYPED, _BOS_AND_EOS
    ),
    "CamembertTokenizer": TokenizerClass(
        models.Unigram, _xlm_roberta, _CAMEMBERT, _UNTYPED, _BOS_AND_EOS, mask_strips_left=True
    ),
    "DebertaV2Tokenizer": TokenizerClass(models.Unigram, _deberta, _DEBERTA, _TYPED),
    "GPT2Tokenizer": TokenizerClass(models.BPE, _gpt2, _GPT2),
    "Qwen2Tokenizer": TokenizerClass(models.BPE, _qwen2, _QWEN2, resets_special_flags=True),
    "LlamaTokenizer": TokenizerClass(models.BPE, _llama, _LLAMA),
    "GemmaTokenizer": TokenizerClass(models.BPE, _gemma, _GEMMA),
}
_CLASS_OF_TYPE = {
    **dict.fromkeys(["bert", "distilbert", "nomic_bert"], "BertTokenizer"),
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "camembert": "CamembertTokenizer",
    "deberta-v2": "DebertaV2Tokenizer",
    "llama": GENERIC,
    "qwen3": "Qwen2Tokenizer",
    "gemma3_text": "GemmaTokenizer",
}
# For these model types, transformers distrusts the class that a folder names.
_FORCED_CLASSES = {"modernbert": GENERIC, "qwen2": "Qwen2Tokenizer"}


def class_name(named: str | None, model_type: str, tokenizer_json: str) -> str:
    """The class that AutoTokenizer takes, given the one that the folder names."""
    name = _FORCED_CLASSES.get(model_type, named) or _CLASS_OF_TYPE.get(
        model_type, f"{model_type}'s"
    )
    if name in (GENERIC, "TokenizersBackend"):
        return GENERIC
    name = name.removesuffix("Fast")
    # Many models of Llama's shape name its class for a tokenizer of another kind.
    return GENERIC if name == "LlamaTokenizer" and '"ByteLevel"' in tokenizer_json else name
