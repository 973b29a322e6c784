"""A GGUF's keys for its model, and what all architectures read from them."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from bitlean.formats.floats import Array
from bitlean.models.config import Config
from bitlean.models.rope import read_rope

ROPE_DIVISORS = "rope_freqs.weight"
LONG_ROPE = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
ROPE_TENSORS = (ROPE_DIVISORS, *LONG_ROPE.values())
# These change no logit of a text. Ollama keeps a model's part for images in the same file.
_HARMLESS_KEYS = ("vocab_size", "rope.scaling.finetuned", "pooling_type", "vision.", "mm.")
# Converters write these for any model. Where llama.cpp passes them over, so does bitlean.
_USUAL_KEYS = (
    *("attention.sliding_window", "attention.sliding_window_pattern", "rope.freq_base_swa"),
    *("rope.local.freq_base", "rope.scaling.original_context_length"),
    *("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"),
)


class Header(Config):
    """The keys are without the architecture's name. It notes which of them are read."""

    def __init__(
        self, keys: Mapping[str, Any], names: Collection[str], ropes: Mapping[str, Array]
    ) -> None:
        """`names` are those of the file's tensors, and `ropes` has those of ROPE_TENSORS."""
        self.architecture_name = keys["general.architecture"]
        self._prefix = prefix = f"{self.architecture_name}."
        super().__init__(
            {k.removeprefix(prefix): v for k, v in keys.items() if k.startswith(prefix)}
        )
        self.names, self.ropes, self._read = names, dict(ropes), set(_USUAL_KEYS)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return super().get(name, default)

    def needed(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise KeyError(self._prefix + name)
        return value

    def pass_over(self, *starts: str) -> None:
        self._read.update(name for name in self.values if name.startswith(starts))

    @property
    def block_count(self) -> int:
        """Without those that only draft further tokens."""
        return self.layers(0, "block_count") - self.size("nextn_predict_layers", 0, least=0)

    @property
    def key_length(self) -> int:
        usual = self.size("embedding_length", 0) // self.size("attention.head_count", 0)
        return self.size("attention.key_length", usual, 2**12)

    def by_block(self, name: str, default: Any = None) -> list[Any]:
        """Of a key that has one value, or one for each block."""
        value = self.needed(name) if default is None else self.get(name, default)
        return value[: self.block_count] if isinstance(value, list) else [value] * self.block_count

    def sliding_blocks(self, period: int) -> list[str]:
        """As transformers' layer_types. A number is the period of the blocks without a window."""
        pattern = self.get("attention.sliding_window_pattern", period)
        if not isinstance(pattern, list):
            pattern = [
                not pattern or (index + 1) % pattern > 0 for index in range(self.block_count)
            ]
        has_window = self.get("attention.sliding_window")
        return [
            "sliding_attention" if slides and has_window else "full_attention" for slides in pattern
        ]

    def require_scale(self, usual: float) -> None:
        """Of attention's scores, if the file has one: that, as a file rounds it."""
        scale = self.get("attention.scale")
        if not (isinstance(scale, float) and math.isclose(scale, usual, rel_tol=1e-6)):
            self.require("attention.scale", 0)

    def rope(self) -> dict[str, Any]:
        """As transformers' rope_parameters."""
        base = self.number(
            "rope.freq_base", self.get("rope.global.freq_base", 1e4)
        )  # that is Ollama's
        self.require(
            "rope.scaling.type",
            "linear",
            "none",
            "yarn",
            *(["longrope"] if self.ropes.keys() & LONG_ROPE.values() else []),
        )
        kind = self.get("rope.scaling.type", "linear")
        factor = self.get("rope.scaling.factor", self.get("rope.scale_linear"))
        if not factor or kind in ("none", "longrope"):
            return {"rope_type": "default", "rope_theta": base}
        rope = {"rope_type": kind, "rope_theta": base, "factor": factor}
        if kind == "yarn":
            length = self.get("rope.scaling.original_context_length", self.get("context_length"))
            rope["original_max_position_embeddings"] = length
            given = {
                name: self.get(f"rope.scaling.yarn_{name}")
                for name in ("beta_fast", "beta_slow", "truncate")
            }
            rope |= {name: value for name, value in given.items() if value is not None}
        return rope

    def refuse_the_rest(self) -> None:
        """A key that is neither followed nor harmless must be off, or have its default."""
        defaults: dict[str, Any] = {"attention.causal": True, "rope.scaling.attn_factor": 1}
        defaults |= {"rope.scaling.yarn_attn_factor": 1, "rope.section_order": "tyxz"}
        size, local_size = self.key_length, self.key_length
        if "attention.key_length_swa" in self._read:
            local_size = self.values.get("attention.key_length_swa", size)
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            defaults |= {key: size, f"{key}_swa": local_size}
        for key, value in self.values.items():
            is_known = key in self._read or key.startswith(_HARMLESS_KEYS)
            if not is_known and value != defaults.get(key, 0):
                raise NotImplementedError(
                    f"bitlean does not follow its {self._prefix}{key}={value!r:.60}: run it "
                    "with llama.cpp"
                )
        if self.ropes:
            raise NotImplementedError(
                f"bitlean has no use for its {min(self.ropes)}: run it with llama.cpp"
            )


def divisors_of(rope: dict[str, Any], size: int) -> Array:
    """What each frequency is divided by. One that is off has a huge divisor."""
    plain, scaled = (
        np.array(read_rope(Config({"rope_parameters": given}), size, 1e4).frequencies)
        for given in ({"rope_theta": rope["rope_theta"]}, rope)
    )
    divisors = np.divide(plain, scaled, np.full(len(plain), 1e30), where=scaled > 0)
    return np.asarray(divisors, np.float32)
