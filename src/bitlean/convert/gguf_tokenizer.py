"""GGUF's keys for a tokenizer.

They say all that llama.cpp can follow. One more key has what else it takes for bitlean to read the
file exactly as it reads the folder. One that llama.cpp would read quite otherwise is refused.
"""

import json
import logging
import re
from itertools import groupby
from typing import Any

import numpy as np

from bitlean.checkpoints.gguf.tokenizer import (
    BYTE,
    CONTROL,
    DIFFERENCES_KEY,
    DIFFERENCES_VERSION,
    IGNORE_MERGES,
    NORMAL,
    PREFIX,
    ROLES,
    RULES,
    SAMPLING_KEYS,
    STAGES,
    UNKNOWN,
    UNUSED,
    USER,
    splitter_for,
    tokenization_of,
)
from bitlean.decoder.model_settings import decisive_settings, sampling_settings
from bitlean.text.classes import SPACE
from bitlean.text.template import rendered
from bitlean.text.tokenization import Tokenization

Json = dict[str, Any]

log = logging.getLogger(__name__)

_FLAGS = ("lstrip", "rstrip", "single_word")
_SENTENCEPIECE_STEPS = [
    {"type": "Prepend", "prepend": SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
    # Gemma's. No space is left by then.
    {
        "type": "Split",
        "pattern": {"String": " "},
        "behavior": "MergedWithPrevious",
        "invert": False,
    },
]


def keys_of(tokenization: Tokenization, rows: int) -> Json:
    """With a token for each of the `rows` of the table of words."""
    ours = json.loads(tokenization.tokenizer.to_str())
    for token in ours["added_tokens"]:
        # One that any of the folder's files calls special is never printed, whatever its last flag.
        printed, whole = (
            tokenization.tokenizer.decode([token["id"]], skip) for skip in (True, False)
        )
        token["special"] |= printed != whole
    model = ours["model"]
    if model["type"] != "BPE":
        raise _refusal(f"has BPE tokenizers, and this is {model['type']}")
    for name in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(name):
            raise _refusal(f"has no place for the tokenizer's {name}")
    own = _vocabulary(tokenization, ours, rows) | _special_ids(tokenization, rows)
    own |= _sentencepiece(ours, own["tokens"]) if model["byte_fallback"] else _byte_level(ours)
    keys = {PREFIX + key: value for key, value in own.items() if value != []}
    if tokenization.template:
        keys["tokenizer.chat_template"] = tokenization.template
    for name, value in sampling_settings(tokenization.generation).items():
        # llama.cpp reads top_k only as a signed number.
        keys[SAMPLING_KEYS[name]] = np.int32(value) if name == "top_k" else float(value)
    plain = tokenization_of(keys)
    if differences := _differences(tokenization, ours, plain, rows):
        keys[DIFFERENCES_KEY] = json.dumps({"version": DIFFERENCES_VERSION} | differences)
    _check_comes_back(ours, json.loads(tokenization_of(keys).tokenizer.to_str()), rows)
    if lost := _lost_in_llama_cpp(tokenization, ours, plain):
        log.warning(
            f"GGUF has no key for {', '.join(lost)}. bitlean follows that in this file, and "
            "llama.cpp and Ollama do not."
        )
    if tokenization.template and own["add_bos_token"] and not _template_writes_bos(tokenization):
        log.warning("The chat template has no BOS token. From a GGUF file, a chat starts with one.")
    return keys


def _refusal(cause: str) -> NotImplementedError:
    return NotImplementedError(f"GGUF {cause}: keep the model's folder")


def _vocabulary(tokenization: Tokenization, ours: Json, rows: int) -> Json:
    model, added = ours["model"], {token["id"]: token for token in ours["added_tokens"]}
    texts = {id: text for text, id in model["vocab"].items()}
    if max(texts) >= rows:
        raise _refusal(
            f"needs a row for each token, and the model has {rows:,} for {max(texts) + 1:,}"
        )
    unknown = model["unk_token"] or (
        model["byte_fallback"] and tokenization.special.get("unk_token")
    )
    tokens, kinds = [], []
    for id in range(rows):
        text, kind = added[id]["content"] if id in added else texts.get(id), NORMAL
        if text is None:
            text, kind = f"[PAD{id}]", UNUSED
        elif model["byte_fallback"] and re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            kind = BYTE
        elif text == unknown:
            kind = UNKNOWN
        elif id in added:
            kind = CONTROL if added[id]["special"] else USER
        # With SentencePiece, llama.cpp looks for such a token before it turns spaces into marks.
        tokens.append(text.replace(SPACE, " ") if kind == USER and model["byte_fallback"] else text)
        kinds.append(kind)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if spaced := next((merge for merge in merges if " " in "".join(merge)), None):
        raise _refusal(f"has no place for the space in the tokenizer's merge {spaced}")
    return {"tokens": tokens, "token_type": kinds, "merges": [*map(" ".join, merges)]}


def _special_ids(tokenization: Tokenization, rows: int) -> Json:
    ends = dict.fromkeys([tokenization.id_of("eos_token"), *tokenization.end_ids])
    end_ids = [id for id in ends if id is not None and 0 <= id < rows]
    ids = {name: tokenization.id_of(role) for role, name in ROLES.items()}
    ids |= dict(zip(("eos", "eot", "eom"), end_ids, strict=False))
    own: Json = {f"{name}_token_id": id for name, id in ids.items() if id is not None and id < rows}
    if len(end_ids) > 3:
        own["eos_token_ids"] = end_ids
    around = tokenization.tokenizer.encode("").ids
    own["add_bos_token"] = tokenization.adds_bos and "bos_token_id" in own
    if around[own["add_bos_token"] :] == end_ids[:1] != []:
        own["add_eos_token"] = True
    return own


def _steps(stage: Json | None) -> list[Json]:
    """Without the nesting of sequences, and without what only changes offsets."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [{key: value for key, value in stage.items() if key != "trim_offsets"}]
    (inner,) = (value for key, value in stage.items() if key != "type")
    return [step for part in inner for step in _steps(part)]


def _byte_level(ours: Json) -> Json:
    for step in _steps(ours["normalizer"]):
        if step != {"type": "NFC"}:
            raise _refusal(f"has no place for the tokenizer's normalizer {step['type']}")
    steps, ignores_merges = _steps(ours["pre_tokenizer"]), ours["model"]["ignore_merges"]
    if any(step.get("add_prefix_space") for step in steps):
        raise _refusal("has no add_prefix_space for a byte-level tokenizer")
    for step in steps:  # each rule's pattern covers all text, so these two ways split alike
        if (step.get("behavior"), step.get("invert")) == ("Removed", True):
            step |= {"behavior": "Isolated", "invert": False}
    rules = [
        rule for rule in RULES if _steps(json.loads(splitter_for(rule).__getstate__())) == steps
    ]
    if not rules:
        raise NotImplementedError(
            "this tokenizer's pre_tokenizer splits words by none of GGUF's rules that bitlean "
            f"knows ({', '.join(RULES)}): convert it with llama.cpp"
        )
    for rule in rules:
        # Models of the last rule come both ways, and llama.cpp has one name for them.
        if ignores_merges == (rule in IGNORE_MERGES) or rule == "gpt-4o":
            return {"model": "gpt2", "pre": rule}
    raise _refusal(f"has no ignore_merges beside the rule {rules[0]}")


def _sentencepiece(ours: Json, tokens: list[str]) -> Json:
    adds_space = False
    for stage in ("normalizer", "pre_tokenizer"):
        for step in _steps(ours[stage]):
            is_metaspace = step["type"] == "Metaspace" and step["replacement"] == SPACE
            if not is_metaspace and step not in _SENTENCEPIECE_STEPS:
                raise _refusal(f"has no place for the tokenizer's {stage} {step['type']}")
            adds_space |= (
                step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never"
            )
    merges = enumerate(ours["model"]["merges"])
    ranks = {"".join(merge): -float(rank) for rank, merge in reversed([*merges])}
    scores = [ranks.get(token.replace(" ", SPACE), -1e9) for token in tokens]
    return {"model": "llama", "scores": scores, "add_space_prefix": adds_space}


def _added(described: Json, rows: int) -> dict[int, Json]:
    """Those that the model has a row for."""
    return {
        token["id"]: {key: value for key, value in token.items() if key != "id"}
        for token in described["added_tokens"]
        if token["id"] < rows
    }


def _differences(tokenization: Tokenization, ours: Json, plain: Tokenization, rows: int) -> Json:
    """`plain` is what GGUF's own keys give."""
    theirs = json.loads(plain.tokenizer.to_str())
    differences = {
        stage: ours[stage]
        for stage in STAGES
        if stage != "post_processor" and _steps(ours[stage]) != _steps(theirs[stage])
    }
    # Where a text stands among the special tokens shows only beside a text.
    text = next(iter(ours["model"]["vocab"]))
    if _around(tokenization.tokenizer, text) != _around(plain.tokenizer, text):
        differences["post_processor"] = ours["post_processor"]
    our_added, their_added = _added(ours, rows), _added(theirs, rows)
    pieces = len(ours["model"]["vocab"])
    generation = decisive_settings(tokenization.generation)
    others = {
        "model": {
            name: ours["model"][name]
            for name in ("unk_token", "fuse_unk", "ignore_merges")
            if ours["model"][name] != theirs["model"][name]
        },
        "added_tokens": {
            id: our_added.get(id)
            for id in sorted(our_added | their_added)
            if our_added.get(id) != their_added.get(id)
        },
        "pieces": pieces
        if pieces == max(ours["model"]["vocab"].values()) + 1 != len(theirs["model"]["vocab"])
        else None,
        "special": {k: v for k, v in tokenization.special.items() if plain.special.get(k) != v},
        "split_special_tokens": tokenization.tokenizer.encode_special_tokens,
        "generation": generation,
        "follows_merges": ours["model"]["merges"] != theirs["model"]["merges"],
    }
    return differences | {key: value for key, value in others.items() if value}


def _around(tokenizer: Any, text: str) -> list[int | None]:
    """The ids that it puts around a text, for which None stands."""
    found = tokenizer.encode(text)
    marks = zip(found.ids, found.special_tokens_mask, strict=True)
    return [id for id, _ in groupby(id if is_put else None for id, is_put in marks)]


def _check_comes_back(ours: Json, theirs: Json, rows: int) -> None:
    if _added(ours, rows) != _added(theirs, rows):
        raise _refusal("cannot keep the ids of the tokenizer's added_tokens")
    if not ours["model"]["vocab"].items() <= theirs["model"]["vocab"].items():
        raise _refusal("cannot keep the tokenizer's vocab")


def _lost_in_llama_cpp(tokenization: Tokenization, ours: Json, plain: Tokenization) -> list[str]:
    lost = [
        f"{flag} of added tokens" for flag in _FLAGS if any(t[flag] for t in ours["added_tokens"])
    ]
    if any(step.get("prepend_scheme") == "first" for step in _steps(ours["pre_tokenizer"])):
        lost.append('prepend_scheme="first"')
    if tokenization.tokenizer.encode_special_tokens:
        lost.append("split_special_tokens")
    if tokenization.tokenizer.encode("").ids != plain.tokenizer.encode("").ids:
        lost.append("the tokenizer's post_processor")
    return lost + list(decisive_settings(tokenization.generation))


def _template_writes_bos(tokenization: Tokenization) -> bool:
    chat = [{"role": "user", "content": "a"}]
    try:
        text = rendered(str(tokenization.template), chat, dict(tokenization.special), "")
    except ValueError:  # then no chat can tell
        return True
    return text.startswith(tokenization.special["bos_token"])
