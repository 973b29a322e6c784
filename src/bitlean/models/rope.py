"""The frequencies of rotary position embeddings, with the usual ways of scaling them."""

import math
from typing import Any, NamedTuple

import numpy as np

from bitlean.models.config import MOST_SIZE, Config

_BASE_KEYS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # element i of a head turns with element i + head_size / 2
    gain: float = 1.0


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


def read_rope(config: Config, head_size: int, *where: Any) -> Rope:
    """`where` are the further arguments of `rope_settings`."""
    rope = rope_settings(config, *where)
    rope.require("partial_rotary_factor", 1)
    # "dynamic" begins past max_position_embeddings, where no sequence here goes.
    rope.require("rope_type", "default", "dynamic", "linear", "llama3", "yarn")
    base, kind, gain = rope.number("rope_theta"), rope.get("rope_type"), 1.0
    with np.errstate(all="ignore"):
        # Each step is rounded to float32, as in transformers: far positions magnify the last bit.
        exponents = np.arange(0, head_size - 1, 2, dtype=np.float32) / np.float32(head_size)
        plain = 1 / (base ** exponents.astype(np.float64)).astype(np.float32)
        if kind not in ("linear", "llama3", "yarn"):
            return Rope(tuple(plain.tolist()))

        factor = rope.number("factor")
        kept = np.zeros(len(plain))  # the share of each frequency that is not slowed
        if kind == "llama3":
            kept = _kept_by_llama3(rope, plain.astype(np.float64))
        if kind == "yarn":
            kept = _kept_by_yarn(rope, head_size)
            gain = rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        kept = kept.clip(0, 1)
        scaled = plain * kept + plain / np.float32(factor) * (1 - kept)
        return Rope(tuple(scaled.astype(np.float32).tolist()), gain)


def _kept_by_llama3(rope: Config, frequencies: Any) -> Any:
    turns = rope.number("original_max_position_embeddings") * frequencies / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return (turns - low) / (high - low)


def _kept_by_yarn(rope: Config, head_size: int) -> Any:
    rope.require("mscale", None)
    length, base = rope.number("original_max_position_embeddings"), rope.number("rope_theta")
    first, last = (
        head_size * math.log(length / (2 * math.pi * turns)) / (2 * math.log(base))
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return 1 - (np.arange(head_size // 2) - first) / (last - first or 0.001)
