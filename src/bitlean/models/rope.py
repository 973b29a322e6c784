"""The frequencies of rotary position embeddings, with the usual ways of scaling them."""

import math
from typing import Any, NamedTuple

import numpy as np

from bitlean.models.config import MOST_SIZE, Config

_BASE_KEYS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")


class Rope(NamedTuple):
    """With n frequencies, element i of a head turns with element i + n, and all after 2 n stay."""

    frequencies: tuple[float, ...]
    gain: float = 1.0
    # LongRoPE: all tokens of a sequence that is longer than the limit turn at these instead.
    long_frequencies: tuple[float, ...] = ()
    limit: int = 0


def rope_settings(
    config: Config,
    theta: float,
    layer_type: str | None = None,
    older_key: str = "rope_theta",
    is_scaled: bool = True,
) -> Config:
    """Gather RoPE's settings from all the places where a config may have them.

    `older_key` has the base in configs of transformers 4, where `is_scaled` says whether
    rope_scaling holds for this type of layer.
    """
    saved = config.get("rope_parameters", {})
    if layer_type:
        saved = saved.get(layer_type) or {}
    values = {
        "rope_theta": config.get(older_key, theta),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    } | _plain(saved)
    if is_scaled and (scaling := config.get("rope_scaling")):
        # Model cards tell users to add it to a config. It then replaces any saved scaling.
        values = {key: values[key] for key in _BASE_KEYS} | _plain(scaling)
    if not layer_type and (length := config.get("original_max_position_embeddings")):
        values["original_max_position_embeddings"] = length
    return Config(values)


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    """Without nulls, and with the older key "type" under its newer name."""
    given = {key: value for key, value in settings.items() if value is not None}
    return {"rope_type": given["type"]} | given if "type" in given else given


def context_of(config: Config, default: int) -> int:
    """The positions that a model can take. YaRN stretches those that it was trained on."""
    positions = config.size("max_position_embeddings", default)
    rope = rope_settings(Config(config.values | {"max_position_embeddings": positions}), 1)
    if rope.get("rope_type") != "yarn":
        return positions
    stretched = rope.number("original_max_position_embeddings") * rope.number("factor")
    return max(positions, int(min(stretched, MOST_SIZE)))


def read_rope(
    config: Config, head_size: int, *where: Any, turned_share: float | None = None
) -> Rope:
    """`where` are the further arguments of `rope_settings`.

    `turned_share` is the default of partial_rotary_factor, in a family that follows that.
    """
    rope = rope_settings(config, *where)
    # "dynamic" begins past max_position_embeddings, where no sequence here goes.
    kinds = "default", "dynamic", "linear", "llama3", "yarn", "proportional"
    rope.require("rope_type", *kinds, *(["longrope"] if turned_share == 1 else []))
    share = rope.number("partial_rotary_factor", turned_share or 1)
    if rope.get("rope_type") != "proportional":
        if turned_share is None:
            rope.require("partial_rotary_factor", 1)
        head_size = int(head_size * min(share, 2))
    if head_size % 2:
        raise ValueError(f"RoPE needs heads of an even size, not {head_size}")
    base, kind, gain = rope.number("rope_theta"), rope.get("rope_type"), 1.0
    with np.errstate(all="ignore"):
        # Each step is rounded to float32, as in transformers: far positions magnify the last bit.
        exponents = np.arange(0, head_size - 1, 2, dtype=np.float32) / np.float32(head_size)
        plain = 1 / (base ** exponents.astype(np.float64)).astype(np.float32)
        if kind == "longrope":
            return _long_rope(rope, plain, config.size("max_position_embeddings", 0))
        if kind == "proportional":
            plain[int(share * head_size // 2) :] = 0
            return Rope(tuple((plain / np.float32(rope.number("factor", 1))).tolist()))
        if kind not in ("linear", "llama3", "yarn"):
            return Rope(tuple(plain.tolist()))

        factor = rope.number("factor")
        kept = np.zeros(len(plain))  # the share of each frequency that is not slowed
        if kind == "llama3":
            kept = _kept_by_llama3(rope, plain.astype(np.float64))
        if kind == "yarn":
            kept = _kept_by_yarn(rope, head_size)
            gain = rope.number("attention_factor", _yarn_gain(rope, factor))
        kept = kept.clip(0, 1)
        scaled = plain * kept + plain / np.float32(factor) * (1 - kept)
        return Rope(tuple(scaled.astype(np.float32).tolist()), gain)


def _long_rope(rope: Config, plain: Any, positions: int) -> Rope:
    limit = rope.size("original_max_position_embeddings", 0, least=2)
    factor = max(rope.number("factor", positions / limit), 1)
    gain = rope.number("attention_factor", math.sqrt(1 + math.log(factor) / math.log(limit)))

    def slowed(name: str) -> tuple[float, ...]:
        factors = np.array(rope.get(name, ()), np.float32)
        if factors.shape != plain.shape or not (factors > 0).all():
            raise ValueError(f"{name} must be {len(plain)} positive numbers")
        return tuple((plain / factors).tolist())

    return Rope(slowed("short_factor"), gain, slowed("long_factor"), limit)


def _yarn_gain(rope: Config, factor: float) -> float:
    slope = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + slope * rope.number("mscale")) / (1 + slope * rope.number("mscale_all_dim"))
    return 1 + slope


def _kept_by_llama3(rope: Config, frequencies: Any) -> Any:
    turns = rope.number("original_max_position_embeddings") * frequencies / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return (turns - low) / (high - low)


def _kept_by_yarn(rope: Config, head_size: int) -> Any:
    length, base = rope.number("original_max_position_embeddings"), rope.number("rope_theta")
    first, last = (
        head_size * math.log(length / (2 * math.pi * turns)) / (2 * math.log(base))
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return 1 - (np.arange(head_size // 2) - first) / (last - first or 0.001)
