"""A transformer on the native kernels: one call for a whole forward pass."""

import ctypes
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitlean.checkpoints.adapter import Adapter
from bitlean.engine.cache_layout import Cache, CacheLayout, cache_layout
from bitlean.engine.description import Description
from bitlean.engine.interface import ACTIVATIONS, POOLINGS, Batch, Rank, Ropes, Weights
from bitlean.engine.packing import Packed, copied, pack
from bitlean.formats.floats import Array, Floats
from bitlean.formats.layouts import GROUP_TYPES
from bitlean.formats.quantized import Quantized, Weight
from bitlean.models.spec import ModelSpec
from bitlean.native import abi
from bitlean.native.allocator import release_freed_memory
from bitlean.native.library import Kernels
from bitlean.native.matrices import dequantize, rows_of

_LONG_PROMPT = 256  # tokens in a step. Making its workspace anew takes no time beside them.


class NativeEngine:
    """Describes its weights to the library once, and keeps them alive."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: dict[str, Packed],
        rank: Rank,
        kernels: Kernels,
        threads: int | None,
    ) -> None:
        self._spec, self._weights, self._rank = spec, weights, rank
        self._kernels, self._threads = kernels, threads
        self._ropes = Ropes(spec)
        self._described = Description(spec, weights, list(self._ropes.tables), self._as_floats)
        self._model = self._described.model
        if rank.sum:
            self._model.rank, self._model.sum_over_ranks = rank.number, abi.SumOverRanks(self._sum)
        self._failure: BaseException | None = None
        self._adapters: list[ctypes.Array[abi.Adapted]] = []
        # A call takes one and puts it back, so calls from several threads never share.
        self._workspaces: list[NDArray[np.uint8]] = []
        self._has_read_prompt = False

    def _as_floats(self, name: str) -> Array:
        weight = self._weights[name].unpack()
        if isinstance(weight, Quantized):
            return dequantize(self._kernels, self._threads, weight)
        return weight

    def _sum(self, values: Any, count: int) -> int:
        assert self._rank.sum
        try:
            self._rank.sum(np.ctypeslib.as_array(values, (count,)))
        except BaseException as error:  # none can cross native code, so `run` raises it
            self._failure = error
            return 1
        return 0

    def run(self, batch: Batch, poolings: tuple[str, ...] = (), unpooled: int = 0) -> Floats:
        count, hidden = len(batch.starts) - 1, self._spec.hidden
        shape = (count, len(poolings) * hidden) if poolings else (len(batch.words), hidden)
        return self._forward(batch, batch.positions, shape, poolings, unpooled)

    def logits(self, batch: Batch, cache: Cache, counts: list[int]) -> Floats:
        assert self._described.head
        if self._has_read_prompt and len(batch.words) == len(counts):
            self._workspaces, self._has_read_prompt = [], False  # a reply needs far less
            release_freed_memory()
        self._has_read_prompt |= len(batch.words) > _LONG_PROMPT
        lists = [pages for memory in cache.memories for pages in memory.pages]
        addresses = [0 if page is None else page.ctypes.data for pages in lists for page in pages]
        pages = np.array(addresses, np.uint64)
        firsts = np.array([*accumulate(map(len, lists), initial=0)], np.int64)
        states = np.array([memory.state.ctypes.data for memory in cache.memories], np.uint64)
        described = abi.Cache(
            *(pages.ctypes.data, firsts.ctypes.data, len(cache.layout.pools)),
            *(states.ctypes.data, cache.layout.places.ctypes.data, cache.layout.is_rounded),
        )
        (head,) = self._described.head
        starts, adapters = np.array([*accumulate(counts, initial=0)], np.int64), None
        if any(numbers := [memory.adapter for memory in cache.memories]):
            tables = np.array([0, *map(ctypes.addressof, self._adapters)], np.uint64)
            adapters = tables[numbers].repeat(np.diff(batch.starts))
        return self._forward(
            *(batch, self._ropes.rows_of(batch, cache), (sum(counts), head.rows), (), 0),
            *map(ctypes.pointer, (described, head)),
            *(starts.ctypes.data, None if adapters is None else adapters.ctypes.data),
        )

    def add_adapter(self, adapter: Adapter) -> int:
        self._adapters.append(self._described.adapter(adapter))
        return len(self._adapters)

    def is_batch_invariant(self) -> bool:
        """Weights that are in neither panels nor groups take another route for few rows."""
        layouts = (w.layout for w in self._weights.values() if w.layout and "panels" not in w.parts)
        return all(layout.scheme in GROUP_TYPES for layout in layouts)

    def cache_layout(self, is_rounded: bool) -> CacheLayout:
        return cache_layout(self._spec, is_rounded)

    def _forward(
        self,
        batch: Batch,
        rope_rows: NDArray[np.int32],
        shape: tuple[int, int],
        poolings: tuple[str, ...],
        unpooled: int,
        *more: Any,
    ) -> Floats:
        output = np.empty(shape, np.float32)
        ropes = [table.covering(rope_rows) for table in self._ropes.tables.values()]
        described = abi.Batch(
            *(array.ctypes.data for array in batch),
            len(batch.starts) - 1,
            (ctypes.c_void_p * len(ropes))(*(rows.ctypes.data for rows in ropes)),
            rope_rows.ctypes.data,
            (ctypes.c_int32 * len(poolings))(*map(POOLINGS.index, poolings)),
            *(len(poolings), unpooled, output.ctypes.data, *more),
        )
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = np.empty(0, np.uint8)
        runtime, size = self._kernels.runtime(self._threads), ctypes.c_int64(len(workspace))
        forward = self._kernels.functions.bitlean_forward
        status = forward(runtime, self._model, described, workspace.ctypes.data, size)
        if status == abi.OUT_OF_MEMORY:
            del workspace  # before the larger one is made
            workspace = np.empty(size.value, np.uint8)
            status = forward(runtime, self._model, described, workspace.ctypes.data, size)
        self._workspaces.append(workspace)
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        abi.check_status(status)
        return output

    def weights(self) -> Weights:
        return {name: weight.unpack() for name, weight in self._weights.items()}

    def sizes(self) -> dict[str, int]:
        return {name: weight.nbytes for name, weight in self._weights.items()}

    def words(self) -> Array:
        return self._described.floats["words.weight"]


class NativeDense:
    """A layer of a head. A row's result does not depend on the others."""

    def __init__(
        self,
        weight: Weight,
        bias: Floats | None,
        activation: str,
        kernels: Kernels,
        threads: int | None,
    ) -> None:
        if not isinstance(weight, Quantized) and weight.dtype.name not in abi.DTYPES:
            weight = weight.astype(np.float32)
        (self._packed,) = copied([("", pack(weight, kernels.panel_width()))], slab=0).values()
        (self._view,), self._bias, self._activation = self._packed.views(), bias, activation
        self._kernels, self._threads = kernels, threads

    def weight(self) -> Weight:
        return self._packed.unpack()

    def __call__(self, rows: Floats) -> Floats:
        weight = self._view
        rows = np.ascontiguousarray(rows, np.float32).reshape(len(rows), weight.columns)
        output = np.empty((len(rows), weight.rows), np.float32)
        status = self._kernels.functions.bitlean_linear(
            self._kernels.runtime(self._threads),
            weight,
            rows_of(rows),
            None if self._bias is None else self._bias.ctypes.data,
            ACTIVATIONS.index(self._activation),
            output.ctypes.data,
        )
        abi.check_status(status)
        return output
