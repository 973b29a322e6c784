"""Keeping a transformers model's config true to its weights, without importing that library."""

from typing import Any

from torch import nn

from bitlean.formats.schemes import FORMAT_VERSION
from bitlean.nn.quantized_weight import QuantizedWeight

METHOD = "bitlean"


def update_config(model: nn.Module) -> None:
    """After this, `save_pretrained` writes what `from_pretrained` can read."""
    if hasattr(type(model), "base_model_prefix"):
        _update(model)
    else:
        for child in model.children():
            update_config(child)


def _update(top: Any) -> None:
    schemes = [p.scheme for p in top.parameters() if isinstance(p, QuantizedWeight)]
    config = getattr(top.config, "quantization_config", None)
    if schemes:
        # transformers would save under the names and shapes that it loaded, splitting the codes.
        top._weight_conversions = []
        if not hasattr(top, "hf_quantizer"):
            scheme = max(sorted(set(schemes)), key=schemes.count)
            record = {"quant_method": METHOD, "format_version": FORMAT_VERSION, "scheme": scheme}
            top.config.quantization_config = record
    elif config is not None and dict(config).get("quant_method") == METHOD:
        del top.config.quantization_config
        for name in ("hf_quantizer", "quantization_method", "is_quantized", "_weight_conversions"):
            top.__dict__.pop(name, None)
        for module in top.modules():
            getattr(getattr(module, "config", None), "__dict__", {}).pop("_is_quantized", None)
