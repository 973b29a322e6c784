"""What a model's generation_config.json asks of every reply, followed as transformers does."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bitlean.errors import CheckpointError
from bitlean.formats.floats import Floats

# Changes the logits in place. It takes them, all ids so far, and how many of those are the prompt.
Processor = Callable[[Floats, list[int], int], None]

# Each has the value that does nothing.
FOLLOWED: dict[str, Any] = {
    **dict.fromkeys(("stop_strings", "sequence_bias", "bad_words_ids"), None),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), None),
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
}
REFUSED: dict[str, Any] = {
    **dict.fromkeys(
        ("num_beams", "num_beam_groups", "encoder_repetition_penalty", "guidance_scale"), 1
    ),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(
        ("forced_bos_token_id", "forced_eos_token_id", "max_time", "dola_layers"), None
    ),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), None),
    **dict.fromkeys(("constraints", "force_words_ids"), None),
}


def decisive_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that change even a greedy reply. The caller says how to sample, and how much."""
    defaults = FOLLOWED | REFUSED
    return {
        key: value
        for key, value in settings.items()
        if key in defaults and value not in (None, [], defaults[key])
    }


class ModelSettings(NamedTuple):
    processors: tuple[Processor, ...] = ()
    stop_strings: tuple[str, ...] = ()  # a reply ends with the token that completes one


def model_settings(saved: Mapping[str, Any], end_ids: list[int], vocabulary: int) -> ModelSettings:
    settings = decisive_settings(saved)
    if refused := [key for key in settings if key in REFUSED]:
        raise NotImplementedError(
            f"the model's generation_config.json has {refused[0]}={settings[refused[0]]!r:.60}, "
            "which bitlean cannot follow: remove it from a copy of the folder, or use transformers"
        )

    def ids_of(given: Any) -> list[int]:
        if not (given and all(type(id) is int and 0 <= id < vocabulary for id in given)):
            raise ValueError(f"{given!r:.60} are none of the model's token ids")
        return list(given)

    processors: list[Processor] = []
    for key, value in sorted(settings.items(), key=lambda item: item[0] != "sequence_bias"):
        try:
            processors += _processors(key, value, end_ids, ids_of)
        except (ValueError, TypeError) as error:
            raise CheckpointError(
                f"cannot use {key} of the model's generation_config.json: {error}. Mend it"
            ) from None
    stop = settings.get("stop_strings", ())
    return ModelSettings(
        tuple(processors), tuple(map(str, stop if isinstance(stop, list | tuple) else [stop]))
    )


def _processors(
    key: str, value: Any, end_ids: list[int], ids_of: Callable[[Any], list[int]]
) -> list[Processor]:
    match key:
        case "sequence_bias":
            return [partial(_bias_ending, ids_of(ids), float(bias)) for ids, bias in value]
        case "bad_words_ids":
            words = [ids for ids in map(ids_of, value) if len(ids) > 1 or ids[0] not in end_ids]
            return [partial(_bias_ending, ids, -np.inf) for ids in words]
        case "repetition_penalty" if float(value) > 0:
            return [partial(_penalize_repetition, float(value))]
        case "no_repeat_ngram_size" if int(value) > 0:
            return [partial(_ban_repeated_ngrams, int(value))]
        case "suppress_tokens":
            return [partial(_ban_while, ids_of(value), lambda total, new: True)]
        case "begin_suppress_tokens":
            return [partial(_ban_while, ids_of(value), lambda total, new: new == 0)]
        case "min_length" if int(value) > 0:
            return [partial(_ban_while, end_ids, lambda total, new: total < int(value))]
        case "min_new_tokens" if int(value) > 0:
            return [partial(_ban_while, end_ids, lambda total, new: new < int(value))]
        case "stop_strings":
            return []
    raise ValueError(f"{value!r} is not positive")


def _bias_ending(word: list[int], bias: float, logits: Floats, ids: list[int], prompt: int) -> None:
    """Bias the token that would complete the word."""
    if len(word) == 1 or (len(word) <= len(ids) and ids[1 - len(word) :] == word[:-1]):
        logits[word[-1]] += bias


def _penalize_repetition(penalty: float, logits: Floats, ids: list[int], prompt: int) -> None:
    seen = np.array(ids)
    logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)


def _ban_repeated_ngrams(size: int, logits: Floats, ids: list[int], prompt: int) -> None:
    if len(ids) >= size:
        ngrams = np.lib.stride_tricks.sliding_window_view(np.array(ids), size)
        start_so = (ngrams[:, :-1] == ids[len(ids) - size + 1 :]).all(axis=1)
        logits[ngrams[start_so, -1]] = -np.inf


def _ban_while(
    banned: Sequence[int],
    holds: Callable[[int, int], bool],
    logits: Floats,
    ids: list[int],
    prompt: int,
) -> None:
    """`holds` takes the numbers of all tokens and of the new ones."""
    if holds(len(ids), len(ids) - prompt):
        logits[list(banned)] = -np.inf
