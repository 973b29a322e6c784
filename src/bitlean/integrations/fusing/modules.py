"""What the native block takes from a host's modules, and what it cannot follow there."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bitlean.backends.cpu.tensors import DTYPES
from bitlean.integrations.fusing.patching import Obstacle
from bitlean.nn.quantized_weight import QuantizedWeight

_KNOWN = ("torch.", "transformers.", "peft.tuners.lora.layer", "bitlean.")
# transformers' hooks record outputs that nobody has asked for here, and FSDP's gather weights.
_HARMLESS_HOOKS, _SHARDING_HOOKS = ("transformers.",), ("transformers.", "torch.distributed.")


class HostAdapter(NamedTuple):
    down: Any
    up: Any
    scale: float
    dropout: float


class HostLinear(NamedTuple):
    base: Any
    adapters: list[HostAdapter]


def is_sharded(module: nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def has_hooks(module: nn.Module, harmless: tuple[str, ...] = _HARMLESS_HOOKS) -> bool:
    tables = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return any(tables) and not all(
        (getattr(hook, "__module__", None) or "").startswith(harmless)
        for table in tables
        for hook in table.values()
    )


def check_unchanged(module: nn.Module, is_called: bool = False) -> None:
    """Of a module whose work the native block does. One that `is_called` has our forward."""
    if has_hooks(module, _SHARDING_HOOKS if is_called else _HARMLESS_HOOKS):
        raise Obstacle(f"a {type(module).__name__} has a hook")
    if not type(module).__module__.startswith(_KNOWN) or (
        "forward" in vars(module) and not is_called
    ):
        raise Obstacle(f"a {type(module).__name__} has a forward of its own")


def check_parameter(
    module: nn.Module, name: str, shape: tuple[int, ...], may_be_sharded: bool
) -> None:
    """Native code trusts what passes here."""
    tensor = module._parameters.get(name)
    if tensor is None:
        raise Obstacle(f"a {type(module).__name__} has no plain {name}")
    kind: type = type(tensor)
    is_known = kind in (nn.Parameter, Tensor) or (may_be_sharded and kind.__name__ == "DTensor")
    if not (tensor.is_contiguous() and (is_known or kind is QuantizedWeight)):
        raise Obstacle(
            f"the {name} of a {type(module).__name__} is a {kind.__name__}, or is transposed"
        )
    if not tensor.is_cpu:
        raise Obstacle(f"the model is on {tensor.device}, and the native block runs on a CPU")
    if tensor.shape != shape or tensor.dtype not in DTYPES:
        raise Obstacle(
            f"a {name} is {tuple(tensor.shape)} of {tensor.dtype}, where the config calls "
            f"for {shape} floats"
        )


def host_linear(module: Any, shape: tuple[int, ...], may_be_sharded: bool) -> HostLinear:
    adapters = []
    if type(module).__module__ == "peft.tuners.lora.layer":
        if module.disable_adapters and module.merged:
            raise Obstacle("a merged adapter is disabled")
        names = [] if module.disable_adapters or module.merged else module.active_adapters
        for name in (name for name in names if name in module.lora_A):
            if variant := module.lora_variant.get(name):
                raise Obstacle(f"an adapter is a variant of LoRA, {type(variant).__name__}")
            down, up = module.lora_A[name], module.lora_B[name]
            if up.bias is not None:
                raise Obstacle("an adapter has lora_bias")
            check_parameter(down, "weight", (down.out_features, shape[1]), may_be_sharded)
            check_parameter(up, "weight", (shape[0], down.out_features), may_be_sharded)
            adapters.append(
                HostAdapter(
                    down, up, module.scaling[name], dropout_of(module.lora_dropout[name], module)
                )
            )
        module = module.base_layer
    if not isinstance(module, nn.Linear):
        raise Obstacle(f"a linear layer is a {type(module).__module__}.{type(module).__name__}")
    check_parameter(module, "weight", shape, may_be_sharded)
    if module.bias is not None:
        check_parameter(module, "bias", shape[:1], may_be_sharded)
    return HostLinear(module, adapters)


def dropout_of(given: Any, owner: nn.Module) -> float:
    """Hosts hold a Dropout, an Identity or a number."""
    if isinstance(given, nn.Identity):
        return 0.0
    is_on = (given if isinstance(given, nn.Module) else owner).training
    probability = getattr(given, "p", given) * is_on
    if not 0 <= probability < 1:
        raise Obstacle(f"a dropout is {probability}")
    return float(probability)


def floats(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float32 else tensor.float()
