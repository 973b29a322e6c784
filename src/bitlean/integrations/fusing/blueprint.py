"""A body as its config alone would build it, which is what the native block computes."""

import copy
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import nn

from bitlean.integrations.fusing.patching import Obstacle
from bitlean.models import spec_of
from bitlean.models.spec import ModelSpec

_SCALARS = (bool, int, float, str, type(None))
_WITHOUT_EFFECT = ("training", "gradient_checkpointing", "layer_idx", "inplace")
_PLAIN_ATTENTION = (None, "eager", "sdpa", "flex_attention")


def _read_spec(body: Any) -> ModelSpec:
    values: dict[str, Any] = body.config.to_dict() | {"architectures": None, "auto_map": None}
    try:
        if values.get("use_bidirectional_attention") is True:
            # Loading turns the window into a radius, and older transformers never turns it back.
            for layer in body.layers:
                if bound := layer.self_attn.sliding_window:
                    values["sliding_window"] = 2 * (bound - 1)
        return spec_of(values)
    except (NotImplementedError, ValueError, AttributeError) as error:
        raise Obstacle(str(error).partition(": run ")[0]) from None


def _plain_values(config: Any) -> dict[str, Any]:
    kinds = (*_SCALARS, list, tuple, dict)
    return {name: value for name, value in vars(config).items() if isinstance(value, kinds)}


class WatchedConfig:
    """A body's config with its spec. Hosts read some of it in each call, so it may not change."""

    def __init__(self, body: Any) -> None:
        self.spec = _read_spec(body)
        self._values = copy.deepcopy(_plain_values(body.config))
        self.check(body)

    def check(self, body: Any) -> None:
        if (kind := body.config._attn_implementation) not in _PLAIN_ATTENTION:
            raise Obstacle(f"its attn_implementation is {kind}")
        if (values := _plain_values(body.config)) != self._values:
            if _read_spec(body).blocks != self.spec.blocks:
                raise Obstacle("its config has changed: call fuse again")
            self._values = copy.deepcopy(values)


def empty_twin(body: Any) -> Any:
    """A new body from the same config, whose weights take no memory."""
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return type(body)(copy.deepcopy(body.config))


class Blueprint(NamedTuple):
    """A module's class and its plain attributes, such as an epsilon, and those of its children."""

    kind: type
    settings: dict[str, Any]
    children: dict[str, "Blueprint"]

    @classmethod
    def of(cls, module: nn.Module, followed: Collection[str], path: str = "") -> "Blueprint":
        """It leaves out the paths that are `followed` in each call."""
        settings = {
            name: value
            for name, value in vars(module).items()
            if isinstance(value, _SCALARS)
            and not name.startswith("_")
            and name not in _WITHOUT_EFFECT
            and path + name not in followed
        }
        children = {
            name: cls.of(child, followed, f"{path}{name}.")
            for name, child in module.named_children()
            if path + name not in followed
        }
        return cls(type(module), settings, children)

    def check(self, module: nn.Module) -> None:
        for name, value in self.settings.items():
            found = vars(module).get(name)
            if not isinstance(found, _SCALARS) or found != value:
                raise Obstacle(
                    f"the {name} of a {type(module).__name__} is not its config's, {value}"
                )
        for name, wanted in self.children.items():
            child = module._modules.get(name)
            if child is None or type(child) is not wanted.kind:
                raise Obstacle(
                    f"a {type(child).__name__} is where the config calls for a "
                    f"{wanted.kind.__name__}"
                )
            wanted.check(child)
