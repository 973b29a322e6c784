"""Merging an adapter into its base, without rounding it away."""

import logging
import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bitlean.convert.hosts import update_config
from bitlean.convert.quantization import dequantize
from bitlean.convert.sites import Site
from bitlean.lora.peft_import import import_peft
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.ops.linear import FLOAT_DTYPES

_logger = logging.getLogger("bitlean")
_TOLERATED_ERROR = 0.25  # of the adapter's size


@dataclass
class _Survival:
    """Sums over the layers, of the change that an adapter wants and the one that is made."""

    wanted: float = 0.0
    kept: float = 0.0
    error: float = 0.0

    def add(self, before: Tensor, exact: Tensor, rounded: Tensor) -> None:
        wanted, made = exact - before, rounded.float() - before
        self.wanted += float(wanted.square().sum())
        self.kept += float((wanted * made).sum())
        self.error += float((made - wanted).square().sum())

    @property
    def relative_error(self) -> float:
        return math.sqrt(self.error / self.wanted) if self.wanted else 0.0

    def __str__(self) -> str:
        return (
            f"{self.kept / self.wanted if self.wanted else 1:.0%} of the adapter survives, and the "
            f"rounding error is {self.relative_error:.0%} of its size"
        )


@torch.no_grad()
def merge(peft_model: Any, *, requantize: bool = False, dtype: torch.dtype | None = None) -> Any:
    """Merge the active LoRA adapters, in place, and return the base model, in float.

    The adapter's trained copies of `modules_to_save` take the places of the originals.

    Args:
        requantize: return each layer to its scheme, and log how much of the adapter survives.
        dtype: of the result. By default the model's own, or float32 if that would spoil the
        adapter.
    """
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise ValueError(f"dtype must be None or a float dtype, not {dtype!r}")
    layers = _layers_to_merge(peft_model, requantize)
    survival, own_dtypes = _Survival(), {}
    for layer in layers:
        site = Site("weight", layer.get_base_layer(), "weight")
        old = site.weight
        is_quantized = isinstance(old, QuantizedWeight)
        # A new parameter, or a tied embedding table would change with the output head.
        before = old.float().dequantize() if is_quantized else old.to(_at_least_float32(old))
        site.install(nn.Parameter(before.clone(), requires_grad=False))
        layer.merge(adapter_names=_unmerged(layer))
        exact = site.weight
        if isinstance(old, QuantizedWeight) and requantize:
            weight = QuantizedWeight.from_floats(exact, old.matrix.format, old.transposed)
            survival.add(before, exact, weight.dequantize())
            site.install(weight.like(dtype=old.dtype).as_parameter())
            continue
        survival.add(before, exact, exact.to(dtype or old.dtype))
        own_dtypes[exact] = dtype or old.dtype
        if dtype or requantize:
            exact.data = exact.to(own_dtypes[exact])

    model = _unwrapped(peft_model)
    for module in model.modules():
        _untie_config(module)
    if requantize:
        update_config(model)
    else:
        for param in dequantize(model).parameters():
            param.requires_grad = param.is_floating_point()
    is_spoiled = survival.relative_error > _TOLERATED_ERROR
    if requantize:
        remedy = ": to keep it whole, merge without requantize, or do not merge"
        _logger.warning("after requantizing, %s%s", survival, remedy if is_spoiled else "")
    elif is_spoiled and dtype:
        _logger.warning("in %s, %s: to keep it whole, merge in float32", dtype, survival)
    elif is_spoiled:
        _logger.warning("the merged model is float32, since in its own dtype only %s", survival)
        dtype = torch.float32
    if dtype:
        return model.to(dtype)
    for param, own_dtype in own_dtypes.items():
        param.data = param.to(own_dtype)
    return model


def _at_least_float32(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def _layers_to_merge(model: Any, requantize: bool) -> list[Any]:
    """Check all, so that no model is left half merged."""
    peft = import_peft()
    if not isinstance(model, nn.Module):
        raise TypeError(f"merge takes a model with a LoRA adapter, not {type(model).__name__}")
    tuner_layer = peft.tuners.tuners_utils.BaseTunerLayer
    layers: dict[str, Any] = {n: m for n, m in model.named_modules() if isinstance(m, tuner_layer)}
    for name, layer in layers.items():
        is_lora = isinstance(layer, peft.tuners.lora.LoraLayer)
        if not is_lora or layer.get_base_layer()._parameters.get("weight") is None:
            raise ValueError(
                f"{name} is no LoRA over a layer's weight: call bitlean.dequantize(model), and "
                "then PEFT's merge_and_unload()"
            )
    for key, param in model.named_parameters():
        name, *own = re.split(r"\.(?:lora_|modules_to_save\.)", key, maxsplit=1)
        if own and not param.isfinite().all():
            raise ValueError(f"the adapter of {name} has NaN or infinity: merge an earlier one")
    if not layers:
        raise ValueError("the model has no adapter to merge: give it what get_peft_model returned")
    if requantize and not any(isinstance(p, QuantizedWeight) for p in model.parameters()):
        raise ValueError("nothing is quantized: merge without requantize, then bitlean.quantize")
    return [layer for layer in layers.values() if _unmerged(layer)]


def _unmerged(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name not in layer.merged_adapters]


def _unwrapped(module: Any) -> Any:
    """Without PEFT's wrappers, at any depth. Its own `unload` would bring back untrained heads."""
    peft = import_peft()
    if isinstance(module, peft.PeftModel | peft.PeftMixedModel):
        return _unwrapped(module.base_model)
    if isinstance(module, peft.tuners.tuners_utils.BaseTuner):
        return _unwrapped(module.model)
    if isinstance(module, peft.tuners.lora.LoraLayer):
        return _unwrapped(module.get_base_layer())
    if isinstance(module, peft.utils.ModulesToSaveWrapper):
        trained = [name for name in module.active_adapters if name in module.modules_to_save]
        return _unwrapped(module.modules_to_save[trained[0]] if trained else module.original_module)
    for name, child in list(module._modules.items()):
        if child is not None:
            module._modules[name] = _unwrapped(child)
    for name in ("peft_config", "_hf_peft_config_loaded"):
        module.__dict__.pop(name, None)
    return module


def _untie_config(model: Any) -> None:
    """Or `from_pretrained` would tie a merged head to its embedding table again."""
    is_pretrained = hasattr(type(model), "base_model_prefix")
    if is_pretrained and getattr(model.config, "tie_word_embeddings", False):
        head = model.get_output_embeddings()
        if head is not None and head.weight is not model.get_input_embeddings().weight:
            model.config.tie_word_embeddings = False
