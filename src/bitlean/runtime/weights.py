"""From a checkpoint's tensors to the weights of one rank, quantized."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bitlean.backends.matrix import Matrix
from bitlean.backends.transformer import Weights
from bitlean.convert.files import Checkpoint, CheckpointError
from bitlean.formats.schemes import format_for
from bitlean.models.layout import Entry, Module, entries_of
from bitlean.models.spec import ModelSpec
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.ops.linear import FLOAT_DTYPES, is_finite, quantize

_OLDER_KINDS = {"weight": "gamma", "bias": "beta"}  # of a norm


class MissingTensorError(CheckpointError):
    """Or it has another shape than the config calls for."""


def find_tensor(checkpoint: Checkpoint, keys: list[str], shape: tuple[int, ...]) -> Tensor:
    key = next((key for key in keys if key in checkpoint.tensors), None)
    if key is None:
        file = next(iter(checkpoint.files.values()), "the checkpoint")
        problem = f"{file} lacks {keys[0]}, which config.json calls for"
    elif (tensor := checkpoint.tensors[key]).shape != shape or tensor.dtype not in FLOAT_DTYPES:
        problem = (
            f"{checkpoint.files[key]} has {key} as {tuple(tensor.shape)} of {tensor.dtype}, "
            f"where config.json calls for {shape} floats"
        )
    else:
        return tensor
    raise MissingTensorError(f"{problem}: fetch or export the model again")


def find_pieces(checkpoint: Checkpoint, spec: ModelSpec, entry: Entry) -> list[Tensor]:
    """As they are stored, under transformers' names."""
    prefixes, kinds = (
        ["", *(f"{prefix}." for prefix in spec.prefixes)],
        (entry.kind, _OLDER_KINDS[entry.kind]),
    )

    def keys(name: str) -> list[str]:
        return [f"{prefix}{name}.{kind}" for prefix in prefixes for kind in kinds]

    choices = entry.module.sources
    names = next((c for c in choices if checkpoint.tensors.keys() & keys(c[0])), choices[0])
    shapes = entry.piece_shapes(len(names))
    return list(map(find_tensor, [checkpoint] * len(names), map(keys, names), shapes))


def from_transformers(checkpoint: Checkpoint, spec: ModelSpec, entry: Entry) -> Tensor:
    """It may be mapped from its file."""
    return joined(find_pieces(checkpoint, spec, entry), spec, entry)


def joined(found: list[Tensor], spec: ModelSpec, entry: Entry) -> Tensor:
    pieces = [
        piece.dequantize() if isinstance(piece, QuantizedWeight) else piece for piece in found
    ]
    if spec.norm_offset and entry.module.role == "norm":
        return pieces[0].float() + spec.norm_offset
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


def check_finite(tensor: Tensor, entry: Entry) -> None:
    if not is_finite(tensor):
        raise CheckpointError(
            f"the model has NaN or infinity in {'+'.join(entry.module.sources[0])}.{entry.kind}: "
            "train or fetch it again"
        )


def quantized(weight: Tensor, scheme: str, block: int | None = None) -> Matrix:
    """`block` is that of a 4-bit scheme, if not the usual."""
    changes: dict[str, Any] = {"block": block} if block else {"signs": scheme == "int8"}
    return quantize(replace(format_for(scheme, *weight.shape), **changes), weight)


def read_weights(
    spec: ModelSpec,
    read: Callable[[Entry], Tensor | None],
    scheme_of: Callable[[Module], str | None],
    block: int | None = None,
    rank: int = 0,
    ranks: int = 1,
) -> tuple[Weights, dict[str, Tensor]]:
    """Return the body's weights and the head's. The body's may be mapped from their files.

    `read` gives None for a weight that is tied to the table of words.
    """
    body: Weights = {}
    head: dict[str, Tensor] = {}
    for entry in entries_of(spec):
        if (tensor := read(entry)) is None:
            continue
        module, scheme = entry.module, scheme_of(entry.module)
        is_matrix = module.role == "linear" and entry.kind == "weight"
        if isinstance(tensor, QuantizedWeight):
            if is_matrix and not tensor.transposed:
                body[entry.name] = tensor.matrix
                continue
            tensor = tensor.dequantize()
        tensor = entry.shard(tensor, rank, ranks)
        check_finite(tensor, entry)

        has_all_words = tensor.ndim == 2 and (module.name == "words" or module.role == "vocabulary")
        # In float32 such a table would outweigh all the quantized layers.
        if scheme and has_all_words and tensor.itemsize > 2 and is_finite(halves := tensor.half()):
            tensor = halves
        if module.role in ("head", "vocabulary"):
            head[entry.name] = tensor.to(
                tensor.dtype if has_all_words else torch.float32, copy=True
            )
        else:
            body[entry.name] = quantized(tensor, scheme, block) if scheme and is_matrix else tensor
    return body, head
