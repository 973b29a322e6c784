"""Quantized weights in a state_dict, where they are the plain tensors of formats/stored_keys."""

import json
from collections.abc import Mapping, MutableMapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitlean.backends.matrix import Matrix
from bitlean.formats.schemes import to_record
from bitlean.formats.stored_keys import BITSANDBYTES_NAMES, SUFFIXES, companions
from bitlean.nn.quantized_weight import QuantizedWeight, unknown_error
from bitlean.numerics import bitsandbytes_weights
from bitlean.numerics.int8_weights import Int8Format
from bitlean.numerics.schemes import from_record
from bitlean.ops.linear import FLOAT_DTYPES


def to_tensors(key: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    """They share the weight's memory."""
    format, parts, _, rows, _ = weight.matrix
    if rows != format.rows:
        raise ValueError(f"{key} is only some rows of a quantized weight: dequantize it to save it")
    record = json.dumps(to_record(format) | {"transposed": weight.transposed})
    # Kept, since savers tell tied weights by their memory, and must find all parts tied.
    layouts = weight.__dict__.setdefault("_layouts", {})
    if record not in layouts:
        layouts[record] = torch.tensor(list(record.encode()), dtype=torch.uint8, device="cpu")
    layout = layouts[record]
    tensors = {key if name == "codes" else f"{key}_{name}": part for name, part in parts.items()}
    return tensors | {f"{key}_error": weight.error, f"{key}_layout": layout}


def from_tensors(
    state: Mapping[str, Tensor], key: str, dtype: torch.dtype, transposed: bool
) -> QuantizedWeight:
    """Check and assemble a weight. bitsandbytes does not record `transposed`, and we do."""
    if key not in state:
        raise ValueError("its codes are missing")
    error = unknown_error(state[key].device)
    if f"{key}_layout" in state:
        record = bitsandbytes_weights.read_json(state[f"{key}_layout"])
        transposed = record.pop("transposed", None)
        format = from_record(record)
        parts = {s[1:]: state[key + s] for s in SUFFIXES[1:] if key + s in state}
        parts["codes"], error = state[key], parts.pop("error", error)
        if type(transposed) is not bool or error.shape != (1,) or error.dtype is not torch.float32:
            raise ValueError("its record is damaged")
    else:
        prefix = key.removesuffix("weight")
        names = ("weight", *BITSANDBYTES_NAMES)
        found = {name: state[prefix + name] for name in names if prefix + name in state}
        format, parts = bitsandbytes_weights.read(found)
    parts = {name: part.detach().contiguous() for name, part in parts.items()}
    format.check_sizes(parts)
    if not parts["codes"].is_meta:
        format.check_values(parts)
    return QuantizedWeight(Matrix.whole(format, parts), dtype, transposed, error)


def with_threshold(weight: QuantizedWeight, threshold: float) -> QuantizedWeight:
    format = weight.matrix.format
    if not (isinstance(format, Int8Format) and format.run_norm):
        return weight
    return weight.like(weight.matrix._replace(format=replace(format, threshold=float(threshold))))


def quantized_weights(module: nn.Module) -> dict[str, QuantizedWeight]:
    """The module's own, by name."""
    parameters: dict[str, Any] = module._parameters
    return {name: p for name, p in parameters.items() if isinstance(p, QuantizedWeight)}


def add_state_hooks(module: nn.Module) -> None:
    if _save not in module._state_dict_hooks.values():
        module._register_state_dict_hook(_save)
        module.register_load_state_dict_pre_hook(_load)


def remove_state_hooks(module: nn.Module) -> None:
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for number, hook in list(hooks.items()):
            if getattr(hook, "hook", hook) in (_save, _load):
                del hooks[number]


def _save(module: nn.Module, state: MutableMapping[str, Any], prefix: str, _: Any) -> None:
    for name, weight in quantized_weights(module).items():
        # With keep_vars, the caller wants the parameters themselves.
        if state.get(prefix + name, weight) is not weight:
            state.update(to_tensors(prefix + name, weight))


def _load(module: nn.Module, state: dict[str, Any], prefix: str, options: Any, *rest: Any) -> None:
    """Put a QuantizedWeight in place of what `state` has for each; torch then copies or assigns."""
    errors = rest[-1]
    for name, weight in quantized_weights(module).items():
        key = prefix + name
        try:
            if key in state:
                state[key] = _incoming(state, key, weight)
        except ValueError as error:
            errors.append(f"cannot load {key}: {error}")
            state[key] = weight
        for companion in companions(key):
            state.pop(companion, None)

        new = state.get(key)
        if options.get("assign_to_params_buffers") or not isinstance(new, QuantizedWeight):
            continue
        if new.matrix.format != weight.matrix.format and new.shape == weight.shape:
            room = new.with_tensors(partial(torch.zeros_like, device=weight.device))
            matrix = room.matrix._replace(int8_matmuls=weight.matrix.int8_matmuls)
            weight.hold(matrix, room.transposed, room.error)


def _incoming(state: dict[str, Any], key: str, weight: QuantizedWeight) -> Any:
    new, format = state[key], weight.matrix.format
    if any(companion in state for companion in companions(key)):
        new = from_tensors(state, key, weight.dtype, weight.transposed)
    if not isinstance(new, Tensor) or new.shape != weight.shape:
        return new  # torch reports it
    if not isinstance(new, QuantizedWeight):
        if new.dtype not in FLOAT_DTYPES:
            raise ValueError(f"it is {new.dtype}, and its scales are missing")
        return QuantizedWeight.from_floats(new, format, weight.transposed)
    if (new.scheme, new.transposed) != (weight.scheme, weight.transposed):
        raise ValueError(
            f"it was saved as {new.scheme}, and this layer is {weight.scheme}. Build the layer to "
            "match, or let bitlean.load do so"
        )
    return with_threshold(new, weight.threshold)
