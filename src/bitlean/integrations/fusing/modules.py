"""What the native block takes from a host's modules, and what it cannot follow there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from bitlean.backends.cpu.tensors import DTYPES
from bitlean.integrations.fusing.patching import Obstacle
from bitlean.nn.quantized_weight import QuantizedWeight

# transformers wraps some forwards with the package `kernels`, where that is installed.
_KNOWN = ("torch.", "transformers.", "kernels.", "peft.tuners.lora.layer", "bitlean.")
# These record outputs that nobody has asked for here, and FSDP's gather weights.
_HARMLESS_HOOKS = ("transformers.utils.output_capturing",)
SHARDING_HOOKS = (*_HARMLESS_HOOKS, "torch.distributed.")


class HostAdapter(NamedTuple):
    """An active LoRA adapter: its two linear layers, and their settings."""

    down: Any
    up: Any
    scale: float
    dropout: float


class HostLinear(NamedTuple):
    """A linear layer, out of PEFT's wrapper."""

    base: Any
    adapters: list[HostAdapter]


def is_sharded(module: nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def home_of(function: Callable[..., Any]) -> str:
    """The module that has its code. functools.wraps gives a patch the __module__ of its target."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def has_hooks(module: nn.Module, harmless: tuple[str, ...] = _HARMLESS_HOOKS) -> bool:
    """Other than those that come from the `harmless` packages."""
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


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def has_own_forward(module: nn.Module, is_called: bool = False) -> bool:
    """Whether it, or its class, has code from elsewhere. One that `is_called` has our forward."""
    kind = type(module)
    if not (kind.__module__.startswith(_KNOWN) and home_of(kind.forward).startswith(_KNOWN)):
        return True
    return "forward" in vars(module) and not is_called


def check_unchanged(module: nn.Module, is_called: bool = False) -> None:
    """Of a module whose work the native block does. One that `is_called` has our forward."""
    if has_hooks(module, SHARDING_HOOKS if is_called else _HARMLESS_HOOKS):
        raise Obstacle(f"a {type(module).__name__} has a hook")
    if has_own_forward(module, is_called):
        raise Obstacle(f"a {type(module).__name__} has a forward of its own")


def check_parameter(
    module: nn.Module, name: str, shape: tuple[int, ...], may_be_sharded: bool
) -> None:
    check_tensor(module, name, module._parameters.get(name), shape, may_be_sharded)


def check_tensor(
    module: nn.Module,
    name: str,
    tensor: Tensor | None,
    shape: tuple[int, ...],
    may_be_sharded: bool,
) -> None:
    """Native code trusts what passes here."""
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
    """Raises an Obstacle unless it is a plain product of that shape, with or without LoRA."""
    adapters = []
    if (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear"):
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
    forward = type(module).forward
    if not (forward is nn.Linear.forward or home_of(forward).startswith("bitlean.nn.linear")):
        raise Obstacle(f"a linear layer is a {type(module).__module__}.{type(module).__name__}")
    check_parameter(module, "weight", shape, may_be_sharded)
    if module.bias is not None:
        check_parameter(module, "bias", shape[:1], may_be_sharded)
    return HostLinear(module, adapters)


def dropout_of(given: Any, owner: nn.Module) -> float:
    """Hosts hold a Dropout, an Identity or a number."""
    if isinstance(given, nn.Identity):
        return 0.0
    if isinstance(given, nn.Dropout):
        owner, given = given, given.p
    if not isinstance(given, int | float):
        raise Obstacle(f"a dropout is a {type(given).__name__}")
    probability = given if owner.training else 0.0
    if not 0 <= probability < 1:
        raise Obstacle(f"a dropout is {probability}")
    return float(probability)


def floats(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float32 else tensor.float()
