"""The terms of attention that depend on distance, worked out once from a model's weights."""

from collections.abc import Callable

import numpy as np

from bitlean.formats.floats import Array, Floats
from bitlean.models.spec import ModelSpec

Read = Callable[[str], Array]  # gives the floats of a weight


def distance_bias(spec: ModelSpec, read: Read) -> Floats | None:
    """[heads, distances], if the model has one."""
    if not spec.relative or spec.relative.is_disentangled:
        return None
    return np.ascontiguousarray(read("distances.weight")[list(spec.relative.buckets)].T, np.float32)


def distance_factors(spec: ModelSpec, read: Read, index: int) -> Floats | None:
    """A block's disentangled queries and keys, as [2, heads, head_size, buckets]."""
    if not (spec.relative and spec.relative.is_disentangled):
        return None
    attention, qkv = spec.blocks[index].attention, f"blocks.{index}.qkv"
    names = (
        "distances.weight",
        "distance_norm.weight",
        "distance_norm.bias",
        f"{qkv}.weight",
        f"{qkv}.bias",
    )
    # In float64, so that the bits do not depend on the threads.
    table, gain, bias, weight, offsets = (read(name).astype(np.float64) for name in names)
    rows = table - table.mean(axis=1, keepdims=True)
    rows = rows / np.sqrt(table.var(axis=1, keepdims=True) + spec.epsilon) * gain + bias
    end = sum(attention.qkv_sizes[:2])
    factors = weight[:end] @ rows.T + offsets[:end, None]
    return np.asarray(factors, np.float32).reshape(2, attention.heads, attention.head_size, -1)
