"""What a model's generation_config.json asks of every reply, followed as transformers does."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from bitlean.decoder.processors import BAN, Processor, ban_repeated_ngrams, ban_while, bias_ending
from bitlean.decoder.sampling import MODEL_SETTINGS, Sampling
from bitlean.errors import CheckpointError

# Each has the value that does nothing.
FOLLOWED: dict[str, Any] = {
    **dict.fromkeys(("stop_strings", "sequence_bias", "bad_words_ids"), None),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), None),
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
    """Those that change even a greedy reply, and that no caller can set."""
    defaults = FOLLOWED | REFUSED
    return {
        key: value
        for key, value in settings.items()
        if key in defaults and value not in (None, [], defaults[key])
    }


def sampling_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Those that hold where a caller gives none."""
    settings = {key: saved[key] for key in MODEL_SETTINGS if saved.get(key) is not None}
    if (samples := saved.get("do_sample")) is not None:
        settings["temperature"] = settings.get("temperature", 1.0) if samples else 0.0
    if settings.get("top_k") == -1:  # vLLM's word for all
        settings["top_k"] = 0
    try:
        Sampling(0, **settings)
    except ValueError as error:
        raise CheckpointError(f"in the model's own settings, {error}: mend that") from None
    return settings


class ModelSettings(NamedTuple):
    sampling: dict[str, Any]
    biases: list[Processor]  # which come before a penalty for repetition
    bans: list[Processor]
    stop_strings: tuple[str, ...]  # a reply ends with the token that completes one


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

    biases, bans = list[Processor](), list[Processor]()
    for key, value in settings.items():
        try:
            kept = biases if key == "sequence_bias" else bans
            kept += _processors(key, value, end_ids, ids_of)
        except (ValueError, TypeError) as error:
            raise CheckpointError(
                f"cannot use {key} of the model's generation_config.json: {error}. Mend it"
            ) from None
    stop = settings.get("stop_strings", ())
    stops = tuple(map(str, stop if isinstance(stop, list | tuple) else [stop]))
    return ModelSettings(sampling_settings(saved), biases, bans, stops)


def _processors(
    key: str, value: Any, end_ids: list[int], ids_of: Callable[[Any], list[int]]
) -> list[Processor]:
    match key:
        case "sequence_bias":
            return [partial(bias_ending, ids_of(ids), float(bias)) for ids, bias in value]
        case "bad_words_ids":
            words = [ids for ids in map(ids_of, value) if len(ids) > 1 or ids[0] not in end_ids]
            return [partial(bias_ending, ids, BAN) for ids in words]
        case "no_repeat_ngram_size" if int(value) > 0:
            return [partial(ban_repeated_ngrams, int(value))]
        case "suppress_tokens":
            return [partial(ban_while, ids_of(value), lambda total, new: True)]
        case "begin_suppress_tokens":
            return [partial(ban_while, ids_of(value), lambda total, new: new == 0)]
        case "min_length" if int(value) > 0:
            return [partial(ban_while, end_ids, lambda total, new: total < int(value))]
        case "min_new_tokens" if int(value) > 0:
            return [partial(ban_while, end_ids, lambda total, new: new < int(value))]
        case "stop_strings":
            return []
    raise ValueError(f"{value!r} is not positive")
