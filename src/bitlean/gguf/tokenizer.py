"""Between a GGUF's vocabulary and a tokenizer."""

import json
import re
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from bitlean.runtime.tokenization import Tokenization

_PREFIX, _SPACE = "tokenizer.ggml.", "\N{LOWER ONE EIGHTH BLOCK}"
_NORMAL, _UNKNOWN, _CONTROL, _USER, _UNUSED, _BYTE = range(1, 7)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
# llama.cpp stops at these too, so files need not list them.
_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|endoftext|>", "<|end|>")
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RULES = ("llama-bpe", "qwen2", "smollm", "gpt-2")
_SAME_RULES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}
_PROBE = "It'S 12345 o'clock,\n\n  (x)=3.14e²;\r\n\tCamelCase's 日本語 привет!?  \n end  "
_LONGEST_TOKEN = 2**10


def _splitter(rule: str) -> Any:
    in_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=rule in ("smollm", "gpt-2"))
    if rule == "gpt-2":
        return in_bytes
    if rule == "smollm":
        return splitters.Sequence([splitters.Digits(individual_digits=True), in_bytes])
    words = Regex(_WORDS % ("{1,3}" if rule == "llama-bpe" else ""))
    return splitters.Sequence([splitters.Split(words, "isolated"), in_bytes])


def _byte_level(own: dict[str, Any], ids: dict[str, int]) -> Any:
    if (rule := _SAME_RULES.get(own.get("pre", ""), own.get("pre"))) not in _RULES:
        raise NotImplementedError(
            f"its tokenizer splits words by the rule {rule!r}, and bitlean knows "
            f"{', '.join(_RULES)}: load the model's transformers folder"
        )
    merges = [tuple(merge.split(" ", 1)) for merge in own["merges"]]
    # The library panics at these, and no handler of errors catches that.
    if bad := next((m for m in merges if len(m) < 2 or "".join(m) not in ids), None):
        raise ValueError(f"its merge {bad} gives no token")
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=rule == "llama-bpe"))
    tokenizer.pre_tokenizer, tokenizer.decoder = _splitter(rule), decoders.ByteLevel()
    if rule == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(own: dict[str, Any], ids: dict[str, int]) -> Any:
    """Its scores rank the pieces, as merges do."""
    tokens, scores, kinds = own["tokens"], own["scores"], own["token_type"]
    pieces = [
        i for i, token in enumerate(tokens) if kinds[i] == _NORMAL and len(token) < _LONGEST_TOKEN
    ]
    merges = [
        (token[:cut], token[cut:])
        for token in (tokens[i] for i in sorted(pieces, key=lambda i: -scores[i]))
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    unknown = tokens[kinds.index(_UNKNOWN)] if _UNKNOWN in kinds else None
    tokenizer = Tokenizer(
        models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    adds_space = bool(own.get("add_space_prefix", True))
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * adds_space, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * adds_space)
    return tokenizer


def tokenization_of(keys: dict[str, Any]) -> Tokenization:
    own = {key.removeprefix(_PREFIX): value for key, value in keys.items()}
    if (model := keys[f"{_PREFIX}model"]) not in ("gpt2", "llama"):
        raise NotImplementedError(f"its tokenizer is of the kind {model!r}, not gpt2 or llama")
    tokens = keys[f"{_PREFIX}tokens"]
    kinds = own.setdefault("token_type", [_NORMAL] * len(tokens))
    if model == "llama":  # its converters write the spaces of such pieces as they are
        tokens = own["tokens"] = [
            token.replace(" ", _SPACE) if kind == _USER and not token.strip(" ") else token
            for token, kind in zip(tokens, kinds, strict=True)
        ]
        own["token_type"] = [
            _NORMAL if not token.strip(_SPACE) else kind
            for token, kind in zip(tokens, kinds, strict=True)
        ]
    ids = {token: id for id, token in enumerate(tokens)}
    try:
        tokenizer = (_byte_level if model == "gpt2" else _sentencepiece)(own, ids)
    except (NotImplementedError, LookupError):
        raise
    except Exception as error:  # the library raises nothing more precise
        raise ValueError(f"its tokenizer does not fit together: {error}") from None
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind != _USER, normalized=False)
            for token, kind in zip(tokens, own["token_type"], strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER)
        ]
    )
    found = {role: own.get(f"{name}_token_id") for role, name in _ROLES.items()}
    special = {role: tokens[id] for role, id in found.items() if id in range(len(tokens))}
    if own.get("add_bos_token", model == "llama" or own.get("pre") == "llama-bpe"):
        bos = special["bos_token"]
        start = {"id": "start", "ids": [ids[bos]], "tokens": [bos]}
        tokenizer.post_processor = processors.TemplateProcessing(
            single="start $A", pair="start $A start $B", special_tokens=[start]
        )
    ends = [own.get(f"{name}_token_id") for name in ("eos", "eot", "eom")] + [*map(ids.get, _ENDS)]
    end_ids: Any = tuple(id for id in dict.fromkeys(ends) if id in range(len(tokens)))
    template = keys.get("tokenizer.chat_template")
    return Tokenization(tokenizer, special, end_ids, None if template is None else str(template))


def keys_of(tokenization: Tokenization, rows: int) -> dict[str, Any]:
    """With a token for each of `rows`."""
    tokenizer = tokenization.tokenizer
    model, added = json.loads(tokenizer.to_str())["model"], tokenizer.get_added_tokens_decoder()
    if model["type"] != "BPE":
        raise NotImplementedError(
            f"GGUF's decoders have BPE tokenizers, and this is {model['type']}"
        )
    tokens, kinds = [], []
    for id in range(rows):
        token = tokenizer.id_to_token(id)
        is_byte = model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", token or "")
        kind = _UNUSED if token is None else _BYTE if is_byte else _NORMAL
        if id in added and not is_byte:
            kind = _CONTROL if added[id].special else _USER
            token = token if added[id].special else token.replace(_SPACE, " ")
        tokens.append(f"[PAD{id}]" if token is None else token)
        kinds.append(_UNKNOWN if token and token == model.get("unk_token") else kind)
    merges = [m.split(" ") if isinstance(m, str) else m for m in model["merges"]]
    own: dict[str, Any] = {"tokens": tokens, "token_type": kinds}
    if model.get("byte_fallback"):
        ranks = {"".join(merge): -float(rank) for rank, merge in reversed([*enumerate(merges)])}
        own |= {
            "model": "llama",
            "scores": [ranks.get(t.replace(" ", _SPACE), -1e9) for t in tokens],
        }
        first = tokenizer.encode("a", add_special_tokens=False).tokens[0]
        own["add_space_prefix"] = first.startswith(_SPACE)
    else:
        own |= {"model": "gpt2", "pre": _rule_of(tokenizer), "merges": [*map(" ".join, merges)]}
    ends = [tokenization.id_of("eos_token"), *tokenization.end_ids]
    ids = {name: tokenization.id_of(role) for role, name in _ROLES.items()}
    others = (id for id in dict.fromkeys(ends) if id is not None)
    ids |= dict(zip(("eos", "eot", "eom"), others, strict=False))
    own |= {f"{name}_token_id": id for name, id in ids.items() if id is not None and id < rows}
    own["add_bos_token"] = tokenization.adds_bos
    keys = {_PREFIX + key: value for key, value in own.items()}
    template = tokenization.template
    return keys | ({"tokenizer.chat_template": template} if template else {})


def _rule_of(tokenizer: Any) -> str:
    def words(splitter: Any) -> list[str]:
        return [word for word, _ in splitter.pre_tokenize_str(_PROBE)] if splitter else []

    if rule := next(
        (r for r in _RULES if words(_splitter(r)) == words(tokenizer.pre_tokenizer)), ""
    ):
        return rule
    raise NotImplementedError(
        f"this tokenizer splits words by none of GGUF's rules that bitlean knows "
        f"({', '.join(_RULES)}): convert it with llama.cpp"
    )
