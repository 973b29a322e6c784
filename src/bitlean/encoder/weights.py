"""An encoder's choice of scheme, and the file in which its weights are saved."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitlean.backends.matrix import Matrix
from bitlean.backends.transformer import Weights
from bitlean.convert.files import write_tensors
from bitlean.encoder.quant_config import QuantConfig
from bitlean.encoder.stored_names import is_named, stored_name
from bitlean.formats.schemes import check_scheme
from bitlean.models.layout import Module, modules_of
from bitlean.models.spec import ModelSpec
from bitlean.nn.quantized_weight import QuantizedWeight, unknown_error
from bitlean.nn.weight_state import to_tensors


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

    def check(self, spec: ModelSpec) -> None:
        for pattern in self.excluded:
            if not any(is_named(spec, module, pattern) for module in modules_of(spec)):
                raise ValueError(
                    f"exclude_modules has {pattern!r}, which names no module. They are called like "
                    "layers.0.attention.qkv, .attention.dense, .mlp.fc and .mlp.proj"
                )

    def scheme_of(self, spec: ModelSpec, module: Module) -> str | None:
        return None if any(is_named(spec, module, p) for p in self.excluded) else self.scheme


def write_weights(path: Path, weights: Weights) -> None:
    tensors: dict[str, Tensor] = {}
    for name, weight in weights.items():
        if isinstance(weight, Matrix):
            error = unknown_error(torch.device("cpu"))
            tensors |= to_tensors(
                stored_name(name), QuantizedWeight(weight, torch.float32, False, error)
            )
        else:
            tensors[stored_name(name)] = weight
    write_tensors(path, tensors)
