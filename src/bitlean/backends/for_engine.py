"""All that the engine asks of PyTorch. It comes here only through torch_edge.py."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitlean.backends import gpu
from bitlean.backends.arrays import to_matrix, to_quantized, to_tensor
from bitlean.backends.matrix import Matrix
from bitlean.backends.ranks import Ranks
from bitlean.backends.reference.transformer import ReferenceDense, ReferenceEngine
from bitlean.backends.threads import safe_from_fork
from bitlean.engine.interface import Engine, NamedWeights, Placement, Rank
from bitlean.formats.floats import Array, Floats
from bitlean.formats.layouts import Layout
from bitlean.formats.quantized import Quantized
from bitlean.models.spec import ModelSpec
from bitlean.numerics import bitsandbytes_weights
from bitlean.numerics.grouped_weights import GroupedFormat
from bitlean.numerics.schemes import format_of

__all__ = ["Ranks", "ReferenceDense"]

_DISTANCES = {"euclidean": 2, "manhattan": 1}


def device_name(device: Any, has_ranks: bool) -> str:
    """Checked, and with a number. Under torchrun, a rank takes its own GPU."""
    own = int(os.environ["LOCAL_RANK"]) if has_ranks and "LOCAL_RANK" in os.environ else None
    return str(gpu.checked_device(device, own))


def new_engine(spec: ModelSpec, weights: NamedWeights, placement: Placement, rank: Rank) -> Engine:
    device, kind = torch.device(placement.device), ReferenceEngine
    if gpu.wants_triton(device):
        from bitlean.backends.gpu_transformer import GpuEngine  # its attention is slow to import

        kind = GpuEngine

    def build() -> Engine:
        with torch.inference_mode(False), torch.device("cpu"):
            return kind(spec, weights, rank, device, getattr(torch, placement.dtype))

    return safe_from_fork(build)


def quantize(layout: Layout, weight: Array, importance: Floats | None) -> Quantized:
    def work() -> Quantized:
        with torch.device("cpu"):
            format = format_of(layout)
            if importance is None:
                return to_quantized(Matrix.whole(format, format.quantize(to_tensor(weight))))
            assert isinstance(format, GroupedFormat)
            parts = format.empty_parts(torch.device("cpu"))
            format.fill_codes(parts, to_tensor(weight), to_tensor(importance))
            return to_quantized(Matrix.whole(format, parts))

    return safe_from_fork(work)


def dequantize(matrix: Quantized) -> Floats:
    return safe_from_fork(lambda: to_matrix(matrix).decode(torch.float32).numpy())


def from_bitsandbytes(key: str, arrays: dict[str, Array]) -> Quantized:
    prefix = key.removesuffix("weight")
    tensors = {name.removeprefix(prefix): to_tensor(array) for name, array in arrays.items()}
    matrix = to_quantized(Matrix.whole(*bitsandbytes_weights.read(tensors)))
    matrix.check()
    return matrix


def as_tensor(array: Array, like: Any = None) -> Tensor:
    """On the device of `like`, if that is a tensor."""
    return to_tensor(array).to(like.device if isinstance(like, Tensor) else "cpu")


def similarity(name: str, first: Any, second: Any, pairwise: bool) -> Tensor:
    """As sentence-transformers' function of that name."""
    if name not in (names := ("cosine", "dot", *_DISTANCES)):
        raise ValueError(f"similarity_fn_name must be one of {names}, not {name!r}")
    first, second = (
        torch.atleast_2d(v if isinstance(v, Tensor) else torch.tensor(np.asarray(v))).float()
        for v in (first, second)
    )
    if name == "cosine":
        first, second = (torch.nn.functional.normalize(v, dim=-1) for v in (first, second))
    if (norm := _DISTANCES.get(name)) and pairwise:
        return -torch.pairwise_distance(first, second, p=norm, eps=0)
    if norm:
        return -torch.cdist(first, second, p=norm)
    scores: Tensor = (first * second).sum(dim=-1) if pairwise else first @ second.T
    return scores
