"""From a folder to the weights of one rank, quantized; and from those to a file of ours."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitlean.backends.encoder import TABLES, Weight
from bitlean.backends.matrix import Matrix
from bitlean.convert.files import CheckpointError, write_tensors
from bitlean.convert.selection import name_matches
from bitlean.encoder.folders import ModelFolder
from bitlean.encoder.layout import Module, entries_of, modules_of
from bitlean.encoder.quant_config import QuantConfig
from bitlean.formats.schemes import check_scheme, format_for
from bitlean.nn.quantized_weight import QuantizedWeight, unknown_error
from bitlean.nn.weight_state import to_tensors
from bitlean.ops.linear import encode, is_finite


class Quantization(NamedTuple):
    scheme: str | None
    excluded: tuple[str, ...] = ()
    block: int | None = None  # of a 4-bit scheme, if not the usual

    @classmethod
    def of(cls, quant: Any) -> "Quantization":
        if isinstance(quant, cls):
            return quant
        if isinstance(quant, QuantConfig):
            block = quant.group_size if quant.scheme == "nf4" else None
            return cls(quant.scheme, tuple(quant.exclude_modules or ()), block)
        if quant is not None:
            check_scheme(quant)
        return cls(None if quant is None else str(quant))


def _is_named(module: Module, pattern: str) -> bool:
    """By TensorRT-LLM's name or by transformers'."""
    names = [
        f"bert.{module.name}",
        *(f"{p}.{n}" for p in ("bert", "roberta") for n in module.theirs),
    ]
    return any(name_matches(name, pattern) for name in names)


def read_weights(
    folder: ModelFolder, quantization: Quantization, rank: int, ranks: int
) -> tuple[dict[str, Weight], dict[str, Tensor]]:
    """Return the body's weights and the head's. The body's may be mapped from their files."""
    for pattern in quantization.excluded:
        if not any(_is_named(module, pattern) for module in modules_of(folder.config)):
            raise ValueError(
                f"exclude_modules has {pattern!r}, which names no module. They are called like "
                "layers.0.attention.qkv, .attention.dense, .mlp.fc and .mlp.proj"
            )
    saved_scheme = folder.own_scheme
    body: dict[str, Weight] = {}
    head: dict[str, Tensor] = {}
    for entry in entries_of(folder.config):
        module, tensor = entry.module, folder.tensor(entry)
        is_matrix = module.role == "linear" and entry.kind == "weight"
        if isinstance(tensor, QuantizedWeight):
            if is_matrix and not tensor.transposed:
                body[entry.name] = tensor.matrix
                continue
            tensor = tensor.dequantize()
        tensor = entry.shard(tensor, rank, ranks)
        if not is_finite(tensor):
            raise CheckpointError(
                f"{folder.path} has NaN or infinity in {entry.name}: train or fetch it again"
            )

        keeps_float = saved_scheme or any(_is_named(module, p) for p in quantization.excluded)
        scheme = None if keeps_float else quantization.scheme
        if module.role == "head":
            head[entry.name] = tensor.to(torch.float32, copy=True)
        elif scheme and is_matrix:
            format = format_for(scheme, *tensor.shape)
            changes: dict[str, Any] = {"block": quantization.block} if quantization.block else {}
            body[entry.name] = encode(replace(format, **changes), tensor)
        elif scheme and module.name == TABLES[0] and tensor.itemsize > 2:
            # In float32 it would outweigh all the quantized layers.
            halves = tensor.half()
            body[entry.name] = halves if is_finite(halves) else tensor
        else:
            body[entry.name] = tensor
    return body, head


def write_weights(path: Path, weights: dict[str, Weight]) -> None:
    tensors: dict[str, Tensor] = {}
    for name, weight in weights.items():
        if isinstance(weight, Matrix):
            error = unknown_error(torch.device("cpu"))
            tensors |= to_tensors(name, QuantizedWeight(weight, torch.float32, False, error))
        else:
            tensors[name] = weight
    write_tensors(path, tensors)
