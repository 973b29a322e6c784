"""Keeping a model of transformers or diffusers true to its weights, without importing either."""

from functools import partial
from itertools import chain
from typing import Any

from torch import nn

from bitlean.formats.schemes import FORMAT_VERSION
from bitlean.nn.quantized_weight import QuantizedWeight

METHOD = "bitlean"

_MARKS = (
    *("hf_quantizer", "quantization_method", "is_quantized", "_weight_conversions"),
    *("hqq_quantized", "get_memory_footprint"),
)


def update_config(model: nn.Module) -> None:
    """After this, `save_pretrained` writes what `from_pretrained` can read."""
    if hasattr(type(model), "base_model_prefix"):
        _update_transformers(model)
    elif hasattr(type(model), "register_to_config") and hasattr(model, "_internal_dict"):
        _update_diffusers(model)
    else:
        for child in model.children():
            update_config(child)


def _update_transformers(top: Any) -> None:
    if record := _record_of(top):
        # transformers would save under the names and shapes that it loaded, splitting the codes.
        top._weight_conversions = []
        if not hasattr(top, "hf_quantizer"):
            top.config.quantization_config = record
        top.get_memory_footprint = partial(_footprint, top._modules, top._parameters, top._buffers)
        # PEFT prepares only models with a flag that it knows, and this one has no other effect.
        # With is_loaded_in_4bit or _8bit, it and transformers would call into bitsandbytes.
        top.hqq_quantized = True
    elif _is_ours(getattr(top.config, "quantization_config", None)):
        del top.config.quantization_config
        _unmark(top)
        for module in top.modules():
            getattr(getattr(module, "config", None), "__dict__", {}).pop("_is_quantized", None)


def _update_diffusers(top: Any) -> None:
    if record := _record_of(top):
        if not hasattr(top, "hf_quantizer"):
            top.register_to_config(quantization_config=record)
        top.get_memory_footprint = partial(_footprint, top._modules, top._parameters, top._buffers)
    elif _is_ours(top.config.get("quantization_config")):
        rest = {key: value for key, value in top.config.items() if key != "quantization_config"}
        top._internal_dict = type(top.config)(rest)
        _unmark(top)


def _record_of(model: nn.Module) -> dict[str, Any] | None:
    if not (schemes := [p.scheme for p in model.parameters() if isinstance(p, QuantizedWeight)]):
        return None
    scheme = max(sorted(set(schemes)), key=schemes.count)
    return {"quant_method": METHOD, "format_version": FORMAT_VERSION, "scheme": scheme}


def _is_ours(config: Any) -> bool:
    return config is not None and dict(config).get("quant_method") == METHOD


def _unmark(top: nn.Module) -> None:
    for name in _MARKS:
        top.__dict__.pop(name, None)


def _footprint(modules: Any, parameters: Any, buffers: Any, return_buffers: bool = True) -> int:
    """By the stored bytes. It takes the model's contents: the model itself would make a cycle."""
    model = nn.Module()
    model.__dict__.update(_modules=modules, _parameters=parameters, _buffers=buffers)
    tensors = chain(model.parameters(), model.buffers() if return_buffers else ())
    return sum(t.stored_bytes if isinstance(t, QuantizedWeight) else t.nbytes for t in tensors)
