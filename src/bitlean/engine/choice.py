"""The one place where a model is given to a backend: the native kernels, or else PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bitlean.checkpoints.source import Source
from bitlean.engine.description import packed_for_engine
from bitlean.engine.interface import Engine, NamedWeights, Placement, Rank
from bitlean.engine.native import NativeDense, NativeEngine
from bitlean.engine.packing import copied
from bitlean.engine.weight_cache import Origin, cached
from bitlean.engine.weights import Plan, read_body
from bitlean.formats.floats import Array, Floats
from bitlean.formats.quantized import Weight
from bitlean.models.spec import ModelSpec
from bitlean.native.allocator import release_freed_memory
from bitlean.native.library import kernels_in_use, select_kernels
from bitlean.torch_edge import torch_side


def load_engine(source: Source, plan: Plan, placement: Placement, rank: Rank) -> Engine:
    spec = source.spec.shard(plan.ranks)
    origin = Origin(source.path, repr(plan), repr(source.spec), source.files())
    release_freed_memory()  # that of reading the tokenizer, before the weights come
    engine = new_engine(
        spec, partial(read_body, source, plan, placement.threads), placement, rank, origin
    )
    release_freed_memory()
    return engine


def new_engine(
    spec: ModelSpec,
    read: Callable[[], NamedWeights],
    placement: Placement,
    rank: Rank,
    origin: Origin | None = None,
) -> Engine:
    """With an `origin`, packed weights are kept in the cache, and `read` may never be called."""
    if placement.device != "cpu" or not (kernels := kernels_in_use()).library:
        engine: Engine = _pytorch().new_engine(spec, read(), placement, rank)
        return engine
    width = kernels.panel_width()

    def pack() -> Any:
        return packed_for_engine(spec, read(), width)

    if origin is None:
        return NativeEngine(spec, copied(pack()), rank, kernels, placement.threads)
    weights = cached(origin._replace(settings=f"{origin.settings} in panels of {width}"), pack)
    return NativeEngine(spec, weights, rank, kernels, placement.threads)


def _pytorch() -> Any:
    return torch_side(f"since {select_kernels().reason}, the engine")


class DenseLayer:
    """A layer of a head, on the CPU. Unpickled, it takes the kernels of its new machine."""

    def __init__(
        self,
        weight: Weight,
        bias: Array | None,
        activation: str = "identity",
        threads: int | None = None,
    ) -> None:
        offsets = None if bias is None else bias.astype(np.float32)
        self._arguments = offsets, activation, threads
        if (kernels := kernels_in_use()).library:
            self._layer = NativeDense(weight, offsets, activation, kernels, threads)
        else:
            self._layer = _pytorch().ReferenceDense(weight, offsets, activation)

    def __call__(self, rows: Floats) -> Floats:
        return self._layer(rows)

    def __reduce__(self) -> tuple[Callable[..., "DenseLayer"], tuple[Any, ...]]:
        return DenseLayer, (self._layer.weight(), *self._arguments)
