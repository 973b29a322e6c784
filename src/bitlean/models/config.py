"""Reading a transformers config.json, which may leave out what has its class's default."""

import math
from collections.abc import Collection
from typing import Any

TASKS = {
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
    "ForQuestionAnswering": "answer",
    "ForMaskedLM": "lm",
    "ForCausalLM": "lm",
}
_ACTIVATIONS = {
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh"),
    **dict.fromkeys(["silu", "swish"], "silu"),
    "relu": "relu",
}
# Far above any real model's.
_MOST_LAYERS, _MOST_HEAD_SIZE, _MOST_EXPERTS, MOST_SIZE = 2**10, 2**12, 2**12, 2**24


def unsupported(name: str, value: Any) -> NotImplementedError:
    return NotImplementedError(
        f"bitlean's engine does not support {name}={value!r}: run this model with transformers"
    )


def task_of(architecture: str) -> str:
    """The kind of its head, or "" if it has none that bitlean knows."""
    return next((task for end, task in TASKS.items() if architecture.endswith(end)), "")


class Config:
    """Its methods check each value's type and range, and name the key that is wrong."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def get(self, name: str, default: Any = None) -> Any:
        return default if (value := self.values.get(name)) is None else value

    def require(self, name: str, *supported: Any, default: Any = None) -> None:
        """Refuse any other value. A setting that is left out has the first, or `default`."""
        if (value := self.get(name, supported[0] if default is None else default)) not in supported:
            raise unsupported(name, value)

    def size(self, name: str, default: int, most: int = MOST_SIZE, least: int = 1) -> int:
        if type(value := self.get(name, default)) is not int or not least <= value <= most:
            raise ValueError(
                f"{name} must be a whole number from {least} to {most:,}, not {value!r}"
            )
        return value

    def number(self, name: str, default: float | None = None, least: float = 1e-30) -> float:
        if (
            type(value := self.get(name, default)) not in (int, float)
            or not least <= value < math.inf
        ):
            raise ValueError(f"{name} must be a positive number, not {value!r}")
        return float(value)

    def epsilon(self, name: str, default: float) -> float:
        return self.number(name, default, least=0)

    def layers(self, default: int, name: str = "num_hidden_layers") -> int:
        return self.size(name, default, _MOST_LAYERS)

    def experts(self, name: str, default: int) -> int:
        return self.size(name, default, _MOST_EXPERTS)

    def head_size(self, hidden: int, heads: int, default: int | None = None) -> int:
        if not (default or self.get("head_dim")) and hidden % heads:
            raise ValueError(f"the hidden size, {hidden}, is no multiple of the {heads} heads")
        return self.size("head_dim", default or hidden // heads, _MOST_HEAD_SIZE)

    def activation(self, name: str, default: str) -> str:
        self.require(name, default, *_ACTIVATIONS)
        return _ACTIVATIONS[self.get(name, default)]

    def layer_types(self, default: list[str], known: Collection[str]) -> list[str]:
        kinds = self.get("layer_types") or default
        if len(kinds) != len(default):
            raise ValueError(f"layer_types has {len(kinds)} entries for {len(default)} layers")
        if unknown := set(kinds) - set(known):
            raise unsupported("layer_types", unknown.pop())
        return list(kinds)

    def sliding_layers(self, default: list[bool]) -> list[bool]:
        """Whether each layer has a window."""
        full, sliding = known = "full_attention", "sliding_attention"
        kinds = self.layer_types([sliding if slides else full for slides in default], known)
        return [kind == sliding for kind in kinds]

    def with_aliases(self, **own_names: str) -> "Config":
        """transformers takes each of these keys for the family's own, and lets it win."""
        given = {own: self.get(alias) for alias, own in own_names.items() if self.get(alias)}
        return Config(self.values | given)

    @property
    def architecture(self) -> str:
        names = self.get("architectures") or [""]
        return str(names if isinstance(names, str) else names[0])

    @property
    def task(self) -> str:
        return task_of(self.architecture)

    @property
    def labels(self) -> int:
        return len(self.get("id2label", ())) or self.size("num_labels", 2)
