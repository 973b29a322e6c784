"""The frequencies of rotary position embeddings, with the usual ways of scaling them."""

import math
from typing import Any, NamedTuple

import torch

from bitlean.models.config import Config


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
    """`older_key` has the base in transformers 4, where `is_scaled` says if rope_scaling holds."""
    # Some releases of transformers save a null base beside those of each type of layer.
    given = {k: v for k, v in config.get("rope_parameters", {}).items() if v is not None}
    values = {
        "rope_theta": config.get(older_key, theta),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
        **((given.get(layer_type) or {}) if layer_type else given),
        **(config.get("rope_scaling", {}) if is_scaled else {}),
    }
    return Config({"rope_type": values.get("type")} | values)


def read_rope(config: Config, head_size: int, *where: Any) -> Rope:
    """`where` are the further arguments of `rope_settings`."""
    rope = rope_settings(config, *where)
    rope.require("partial_rotary_factor", 1)
    # "dynamic" begins past max_position_embeddings, where no sequence here goes.
    rope.require("rope_type", "default", "dynamic", "linear", "llama3", "yarn")
    base, kind, gain = rope.number("rope_theta"), rope.get("rope_type"), 1.0
    # In float32, as transformers does: far positions magnify the last bit.
    plain = 1.0 / base ** (
        torch.arange(0, head_size - 1, 2, dtype=torch.float32, device="cpu") / head_size
    )
    if kind not in ("linear", "llama3", "yarn"):
        return Rope(tuple(plain.tolist()))

    factor, kept = rope.number("factor"), torch.zeros_like(plain)  # the share that is not slowed
    if kind == "llama3":
        turns = rope.number("original_max_position_embeddings") * plain / (2 * math.pi)
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        kept = (turns - low) / (high - low)
    if kind == "yarn":
        rope.require("mscale", None)
        length = rope.number("original_max_position_embeddings")
        first, last = (
            head_size * math.log(length / (2 * math.pi * turns)) / (2 * math.log(base))
            for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
        )
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_size - 1)
        kept = 1 - (torch.arange(len(plain), device="cpu") - first) / (last - first or 0.001)
        gain = rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return Rope(tuple(torch.lerp(plain / factor, plain, kept.clamp(0, 1)).tolist()), gain)
