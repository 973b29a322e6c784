"""Keeping a model of transformers or diffusers true to its weights, without importing either."""

from functools import partial, wraps
from itertools import chain
from pathlib import Path
from typing import Any

from torch import distributed, nn

from bitlean.checkpoints.safetensors_file import add_checksums
from bitlean.files.mapping import Identity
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
        _save_with_checksums(model)
    elif hasattr(type(model), "register_to_config") and hasattr(model, "_internal_dict"):
        _update_diffusers(model)
        _save_with_checksums(model)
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


def _save_with_checksums(top: Any) -> None:
    """Neither library has a hook for it, and a method of the instance would make a cycle."""
    original = getattr(type(top), "save_pretrained", None)
    if original is None or hasattr(original, "adds_checksums") or not _record_of(top):
        return

    @wraps(original)
    def save_pretrained(self: Any, save_directory: Any, *arguments: Any, **named: Any) -> Any:
        is_first = not (
            distributed.is_available() and distributed.is_initialized() and distributed.get_rank()
        )
        if not (_record_of(self) and is_first):
            return original(self, save_directory, *arguments, **named)
        before = {Identity.of(path) for path in Path(save_directory).glob("*.safetensors")}
        result = original(self, save_directory, *arguments, **named)
        for path in list(Path(save_directory).glob("*.safetensors")):
            if Identity.of(path) not in before:
                add_checksums(path)
        return result

    save_pretrained.adds_checksums = True  # type: ignore[attr-defined]
    type(top).save_pretrained = save_pretrained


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
