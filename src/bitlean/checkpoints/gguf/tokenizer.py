"""The tokenizer that a GGUF file's keys describe."""

import json
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from bitlean.formats.schemes import check_version
from bitlean.text.classes import SPACE, WORDS_PATTERN, sentencepiece_decoder
from bitlean.text.tokenization import Tokenization

PREFIX = "tokenizer.ggml."
# JSON: where the model's own tokenizer differs from what GGUF's keys say. See docs/formats.md.
DIFFERENCES_KEY, DIFFERENCES_VERSION = "tokenizer.bitlean.differences", 1
NORMAL, UNKNOWN, CONTROL, USER, UNUSED, BYTE = range(1, 7)
ROLES = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
# The ways to split words, by llama.cpp's names. The first two differ only in ignore_merges.
RULES = ("llama-bpe", "smaug-bpe", "qwen2", "smollm", "gpt-2", "qwen35", "tekken", "gpt-4o")
IGNORE_MERGES = ("llama-bpe", "tekken")  # a word that is a token stays whole
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BY_CASE = f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+", f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
# The alternatives of each rule's pattern.
_PATTERNS = {
    **dict.fromkeys(("llama-bpe", "smaug-bpe"), (WORDS_PATTERN % "{1,3}",)),
    "qwen2": (WORDS_PATTERN % "",),
    "qwen35": (
        _CONTRACTIONS,
        _BEFORE_WORD + r"[\p{L}\p{M}]+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
        _SPACES,
    ),
    "tekken": (*_BY_CASE, r"\p{N}", _SIGNS, _SPACES),
    "gpt-4o": (*(f"{word}{_CONTRACTIONS}?" for word in _BY_CASE), r"\p{N}{1,3}", _SIGNS, _SPACES),
}
_SAME_RULES = {
    "llama3": "llama-bpe",
    "llama-v3": "llama-bpe",
    "deepseek-r1-qwen": "qwen2",
    "dbrx": "smaug-bpe",
    "lfm2": "llama-bpe",
    "refact": "smollm",
    "starcoder": "smollm",
}
# llama.cpp stops at each of these, so files need not list them.
_END_TEXTS = (
    *("<|eot_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|flush|>"),
    *("<|calls|>", "<end_of_turn>", "<|endoftext|>", "</s>", "<|eom_id|>", "<EOT>", "_<EOT>"),
    *("[EOT]", "[EOS]", "<|end_of_text|>", "<end_of_utterance>", "<eos>", "<turn|>"),
    *("<|tool_response>", "[e~[", "<|ifm|im_end|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>",
)
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_LONGEST_TOKEN = 2**10
# By their names in generation_config.json.
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


def splitter_for(rule: str) -> Any:
    in_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=rule in ("smollm", "gpt-2"))
    if rule == "gpt-2":
        return in_bytes
    if rule == "smollm":
        return splitters.Sequence([splitters.Digits(individual_digits=True), in_bytes])
    words = Regex("|".join(_PATTERNS[rule]))
    return splitters.Sequence([splitters.Split(words, "isolated"), in_bytes])


def tokenization_of(keys: dict[str, Any]) -> Tokenization:
    own = {key.removeprefix(PREFIX): value for key, value in keys.items() if key.startswith(PREFIX)}
    if (model := keys[f"{PREFIX}model"]) not in ("gpt2", "llama", "gemma4"):
        raise NotImplementedError(
            f"its tokenizer is of the kind {model!r}, not gpt2, llama or gemma4"
        )
    differences = json.loads(keys.get(DIFFERENCES_KEY, '{"version": 1}'))
    check_version(differences["version"], DIFFERENCES_VERSION)
    tokens, kinds = _tokens(keys[f"{PREFIX}tokens"], own, differences)
    try:
        tokenizer = _tokenizer(tokens, kinds, own, differences)
    except (NotImplementedError, LookupError):
        raise
    except Exception as error:  # the library raises nothing more precise
        raise ValueError(f"its tokenizer does not fit together: {error}") from None
    found: dict[str, Any] = {role: own.get(f"{name}_token_id") for role, name in ROLES.items()}
    special = {role: tokens[id] for role, id in found.items() if id in range(len(tokens))}
    usual = model != "gpt2" or _rule(own) in IGNORE_MERGES
    adds_bos = bool(own.get("add_bos_token", usual))
    if "post_processor" not in differences:
        after = [special["eos_token"]] if own.get("add_eos_token") else []
        _put_around(tokenizer, [special["bos_token"]] if adds_bos else [], after)
    ends = [own.get(f"{name}_token_id") for name in _END_KEYS]
    ends += [
        *own.get("eos_token_ids", ()),
        *map(tokenizer.token_to_id, _END_TEXTS),
    ]  # the first is Ollama's
    if None not in map(tokenizer.token_to_id, ("<|return|>", "<|call|>")):
        # In gpt-oss's chats, that ends only one of a reply's messages.
        ends = [id for id in ends if id != tokenizer.token_to_id("<|end|>")]
    end_ids: Any = tuple(id for id in dict.fromkeys(ends) if type(id) is int and id >= 0)
    template = keys.get("tokenizer.chat_template")
    # With the digits that float32 has, 0.7 comes back as 0.7.
    sampling = {
        name: float(f"{value:.7g}") if isinstance(value := keys[key], float) else value
        for name, key in SAMPLING_KEYS.items()
        if key in keys
    }
    return Tokenization(
        tokenizer,
        special | differences.get("special", {}),
        end_ids,
        None if template is None else str(template),
        sampling | dict(differences.get("generation", {})),
        chats_get_bos=adds_bos,
    )


def _tokens(
    tokens: list[str], own: dict[str, Any], differences: dict[str, Any]
) -> tuple[list[str], list[int]]:
    """Each token's text and kind."""
    tokens, kinds = list(tokens), list(own.get("token_type", [NORMAL] * len(tokens)))
    if len(tokens) != len(kinds):
        raise ValueError(f"it has {len(tokens):,} tokens, and {len(kinds):,} types for them")
    if own["model"] == "llama":
        for id, token in enumerate(tokens):
            # Its converters write the spaces of such pieces as they are.
            if kinds[id] == USER and not token.strip(" "):
                tokens[id], kinds[id] = token.replace(" ", SPACE), NORMAL
            elif not token.strip(SPACE):
                kinds[id] = NORMAL
    for id, token in differences.get("added_tokens", {}).items():
        if token:
            tokens[int(id)] = token["content"]
    return tokens, kinds


def _tokenizer(
    tokens: list[str], kinds: list[int], own: dict[str, Any], differences: dict[str, Any]
) -> Any:
    # Rows that only fill up the table of words have no text. Nor are added tokens always pieces.
    count = differences.get("pieces", len(tokens))
    ids = dict(zip(tokens, range(count), strict=False))
    others = [id for id, kind in enumerate(kinds) if kind != NORMAL]
    for id in others:
        if kinds[id] == UNUSED and ids.get(tokens[id]) == id:
            del ids[tokens[id]]
    if own["model"] == "gpt2":
        tokenizer = _byte_level(own, ids)
    else:
        has_merges = own["model"] == "gemma4" or bool(differences.get("follows_merges"))
        tokenizer = _sentencepiece(tokens, kinds, own, ids, has_merges)
    for name, value in differences.get("model", {}).items():
        if name in ("unk_token", "fuse_unk", "ignore_merges"):
            setattr(tokenizer.model, name, value)
    if stages := {name: differences[name] for name in STAGES if name in differences}:
        empty = {"model": {"type": "BPE", "vocab": {}, "merges": []}}
        holder = Tokenizer.from_str(json.dumps(stages | empty))
        for name in stages:
            setattr(tokenizer, name, getattr(holder, name))
    added = {
        id: {"content": tokens[id], "special": kinds[id] != USER, "normalized": False}
        for id in others
        if kinds[id] in (UNKNOWN, CONTROL, USER)
    } | {int(id): token for id, token in differences.get("added_tokens", {}).items()}
    tokenizer.add_tokens([AddedToken(**token) for _, token in sorted(added.items()) if token])
    tokenizer.encode_special_tokens = bool(differences.get("split_special_tokens"))
    return tokenizer


def _rule(own: dict[str, Any]) -> Any:
    return _SAME_RULES.get(own.get("pre", ""), own.get("pre"))


def _pairs(merges: list[str]) -> list[tuple[str, str]]:
    """All at once, since there are up to half a million."""
    halves = " ".join(merges).split(" ") if merges else []
    if len(halves) != 2 * len(merges):
        raise ValueError("a merge is not two tokens")
    return list(zip(halves[::2], halves[1::2], strict=True))


def _bpe(ids: dict[str, int], merges: list[tuple[str, str]], **options: Any) -> Any:
    try:
        return Tokenizer(models.BPE(ids, merges, **options))
    except BaseException:  # the library may panic, which is no Exception
        if wrong := next((merge for merge in merges if "".join(merge) not in ids), None):
            raise ValueError(f"its merge {wrong} gives no token") from None
        raise


def _byte_level(own: dict[str, Any], ids: dict[str, int]) -> Any:
    if (rule := _rule(own)) not in RULES:
        raise NotImplementedError(
            f"its tokenizer splits words by the rule {rule!r}, and bitlean knows "
            f"{', '.join(RULES)}: load the model's transformers folder"
        )
    tokenizer = _bpe(ids, _pairs(own["merges"]), ignore_merges=rule in IGNORE_MERGES)
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter_for(rule), decoders.ByteLevel()
    if rule in ("qwen2", "qwen35"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(
    tokens: list[str], kinds: list[int], own: dict[str, Any], ids: dict[str, int], has_merges: bool
) -> Any:
    if has_merges:
        merges = _pairs(own["merges"])
    else:  # its scores rank the pieces, as merges do
        pieces = [
            id for token, id in ids.items() if kinds[id] == NORMAL and len(token) < _LONGEST_TOKEN
        ]
        merges = [
            (token[:cut], token[cut:])
            for token in (tokens[id] for id in sorted(pieces, key=lambda id: -own["scores"][id]))
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]
    unknown = tokens[kinds.index(UNKNOWN)] if UNKNOWN in kinds else None
    tokenizer = _bpe(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    adds_space = bool(own.get("add_space_prefix", True))
    steps: list[Any] = [normalizers.Prepend(SPACE)] if adds_space else []
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = sentencepiece_decoder(adds_space)
    return tokenizer


def _put_around(tokenizer: Any, before: list[str], after: list[str]) -> None:
    """Let it put these tokens around each text."""
    marks = [
        {"id": name, "ids": [*map(tokenizer.token_to_id, tokens)], "tokens": tokens}
        for name, tokens in (("before", before), ("after", after))
    ]
    tokenizer.post_processor = processors.TemplateProcessing(
        "before $A after", "before $A after before $B after", marks
    )
