"""The places where a model holds weights, and putting a quantized or a float one there."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from bitlean.nn.linear import LAYERS, Linear8bitLt, QuantizedLinear
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.nn.weight_state import add_state_hooks, quantized_weights, remove_state_hooks

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_OWN_CLASSES = (nn.Linear, *LAYERS.values())


class Site(NamedTuple):
    key: str  # in the state_dict
    module: nn.Module
    name: str

    @property
    def weight(self) -> nn.Parameter:
        return self.module.get_parameter(self.name)

    @property
    def label(self) -> str:
        return self.key.removesuffix(".weight")

    @property
    def transposed(self) -> bool:
        """transformers' Conv1D is a linear layer whose weight has a column for each output."""
        is_conv1d = any(kind.__name__ == "Conv1D" for kind in type(self.module).__mro__)
        return is_conv1d and hasattr(self.module, "nf")

    @property
    def is_linear(self) -> bool:
        if isinstance(self.module, nn.MultiheadAttention):
            return self.name in _ATTENTION_WEIGHTS
        return self.name == "weight" and (isinstance(self.module, nn.Linear) or self.transposed)

    @property
    def is_embedding(self) -> bool:
        return self.name == "weight" and isinstance(self.module, nn.Embedding)

    @property
    def is_trainable_int8(self) -> bool:
        return isinstance(self.module, Linear8bitLt) and self.module.has_fp16_weights

    @property
    def threshold(self) -> float:
        return self.module.threshold if isinstance(self.module, Linear8bitLt) else 0.0

    @property
    def can_change_class(self) -> bool:
        """A user's subclass keeps its own, and with it its forward."""
        return type(self.module) in _OWN_CLASSES

    def install(self, weight: nn.Parameter) -> None:
        """The module stays the same object, so hooks on it and references to it hold."""
        setattr(self.module, self.name, weight)
        kind: type[nn.Linear | QuantizedLinear] = nn.Linear
        if isinstance(weight, QuantizedWeight):
            kind = LAYERS[type(weight.matrix.format)]
            add_state_hooks(self.module)
        elif not quantized_weights(self.module):
            remove_state_hooks(self.module)
        if self.can_change_class:
            self.module.__class__ = kind


def sites_of(model: nn.Module) -> Iterator[Site]:
    """Every parameter, under each of its names."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"a torch.nn.Module is needed, not {type(model).__name__}")
    for path, module in model.named_modules(remove_duplicate=False):
        for name, param in module._parameters.items():
            if param is not None:
                yield Site(f"{path}.{name}" if path else name, module, name)


def tied_sites(model: nn.Module, ties: dict[str, str] | None = None) -> list[list[Site]]:
    """Group the sites by their parameter. `ties` names keys that will share another's."""
    sites = {site.key: site for site in sites_of(model)}
    groups: dict[int, list[Site]] = {}
    for key, site in sites.items():
        owner = sites.get((ties or {}).get(key, key), site)
        groups.setdefault(id(owner.weight), []).append(site)
    return list(groups.values())
