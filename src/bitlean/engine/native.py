"""A transformer on the native kernels: one call for a whole forward pass."""

import ctypes
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitlean.engine.distances import distance_bias, distance_factors
from bitlean.engine.interface import (
    ACTIVATIONS,
    PAGE_TOKENS,
    POOLINGS,
    Batch,
    Cache,
    NamedWeights,
    Rank,
    RopeTable,
    Weights,
)
from bitlean.engine.packing import Packed, as_values, copied, pack
from bitlean.formats.floats import Array, Floats
from bitlean.formats.layouts import GROUP, padded_width
from bitlean.formats.quantized import Quantized, Weight
from bitlean.models.spec import (
    HEAD_NORMS,
    NORM_PLACES,
    SUBLAYERS,
    TABLES,
    BlockSpec,
    ModelSpec,
)
from bitlean.native import abi
from bitlean.native.library import Kernels
from bitlean.native.matrices import dequantize, rows_of

_UNLIMITED = 2**40  # keys on one side of a query
_MULTIPLIED = ("blocks", "vocabulary")


def packed_for_engine(
    spec: ModelSpec, weights: NamedWeights, width: int
) -> Iterator[tuple[str, Packed]]:
    """`width` is the rows of a panel."""
    for name, weight in weights:
        module, _, rest = name.partition(".")
        if isinstance(weight, Quantized) or (weight.ndim == 2 and module in _MULTIPLIED):
            pieces = 1
            if rest.endswith(".up.weight"):  # which may have the gate's rows too
                pieces = weight.shape[0] // spec.blocks[int(rest.partition(".")[0])].inner
            yield name, pack(weight, width, pieces)
        else:
            yield name, as_values(weight if module in TABLES else weight.astype(np.float32))
        del weight  # before the next is made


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
        self._ropes = {block.rope: RopeTable(block.rope) for block in spec.blocks if block.rope}
        self._floats = {n: w.parts["values"] for n, w in weights.items() if "values" in w.parts}
        self._views = {n: w.views() for n, w in weights.items() if n not in self._floats}
        self._derived: list[Array] = []
        relatives = self._describe_distances()
        words = self._views.get("words.weight")
        self._head = self._views.get("vocabulary.weight", words)

        blocks = map(self._describe_block, range(len(spec.blocks)), spec.blocks, relatives)
        tables = (self._floats.get(f"{name}.weight") for name in TABLES)
        self._model = abi.Model(
            *(spec.hidden, spec.is_rms, spec.epsilon, spec.embedding_scale),
            *(abi.Rows() if table is None else rows_of(table) for table in tables),
            words[0] if words else abi.Weight(),
            *(self._norm("embedding_norm"), self._norm("final_norm")),
            *((abi.Block * len(spec.blocks))(*blocks), len(spec.blocks), rank.number),
            abi.SumOverRanks(self._sum) if rank.sum else abi.SumOverRanks(),
        )
        self._failure: BaseException | None = None
        # A call takes one and puts it back, so calls from several threads never share.
        self._workspaces: list[NDArray[np.uint8]] = []

    def _address(self, name: str, first: int = 0) -> int | None:
        return self._floats[name][first:].ctypes.data if name in self._floats else None

    def _norm(self, name: str) -> abi.Norm:
        return abi.Norm(self._address(f"{name}.weight"), self._address(f"{name}.bias"))

    def _linears(self, name: str) -> list[abi.Linear]:
        """One for each piece that is multiplied alone."""
        keys = (f"{name}.weight{end}" for end in ("", ".1", ".2"))
        views = [view for key in keys for view in self._views.get(key, ())]
        firsts = accumulate((view.rows for view in views), initial=0)
        return [
            abi.Linear(view, self._address(f"{name}.bias", first))
            for view, first in zip(views, firsts, strict=False)
        ]

    def _describe_block(self, index: int, block: BlockSpec, relative: abi.Relative) -> abi.Block:
        name = f"blocks.{index}"
        norms = (self._norm(f"{name}.{norm}") for norm in HEAD_NORMS)
        rope = list(self._ropes).index(block.rope) if block.rope else -1
        *gate, up = self._linears(f"{name}.up")
        return abi.Block(
            describe_attention(block, rope, *norms, relative),
            (abi.Linear * 3)(*self._linears(f"{name}.qkv")),
            *self._linears(f"{name}.out"),
            gate[0] if block.is_gated else abi.Linear(),
            up,
            *self._linears(f"{name}.down"),
            ACTIVATIONS.index(block.activation),
            *(abi.Norms(*(self._norm(f"{name}.{s}_{p}") for p in NORM_PLACES)) for s in SUBLAYERS),
        )

    def _as_floats(self, name: str) -> Array:
        weight = self._weights[name].unpack()
        if isinstance(weight, Quantized):
            return dequantize(self._kernels, self._threads, weight)
        return weight

    def _describe_distances(self) -> list[abi.Relative]:
        spec, count = self._spec, len(self._spec.blocks)
        if not spec.relative:
            return [abi.Relative()] * count
        if (bias := distance_bias(spec, self._as_floats)) is not None:
            self._derived.append(bias)
            return [abi.Relative(spec.relative.reach, bias=bias.ctypes.data)] * count
        self._derived.append(buckets := np.array(spec.relative.buckets, np.int32))
        relatives = []
        for index in range(count):
            factors = distance_factors(spec, self._as_floats, index)
            assert factors is not None
            padding = [(0, 0)] * 3 + [(0, -spec.relative.rows % GROUP)]
            self._derived.append(factors := np.pad(factors, padding))
            queries, keys = (part.ctypes.data for part in factors)
            relatives.append(
                abi.Relative(
                    spec.relative.reach, factors.shape[-1], None, buckets.ctypes.data, keys, queries
                )
            )
        return relatives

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
        return self._forward(batch, shape, poolings, unpooled)

    def logits(self, batch: Batch, cache: Cache, of_all: bool = False) -> Floats:
        assert self._head
        pages = np.array([page.ctypes.data for own in cache.pages for page in own], np.uint64)
        firsts = np.array([*accumulate(map(len, cache.pages), initial=0)], np.int64)
        described = abi.Cache(pages.ctypes.data, firsts.ctypes.data, cache.is_rounded)
        (head,) = self._head
        shape = len(batch.words if of_all else cache.pages), head.rows
        poolings = () if of_all else ("lasttoken",)
        return self._forward(batch, shape, poolings, 0, *map(ctypes.pointer, (described, head)))

    def page_bytes(self, is_rounded: bool) -> int:
        """As csrc/ops/cache.h lays it out."""
        block, (key, value) = self._spec.blocks[0], (2, 1) if is_rounded else (4, 4)
        token = key * block.head_size + value * padded_width(block.head_size) + 4
        return len(self._spec.blocks) * block.kv_heads * PAGE_TOKENS * token

    def _forward(
        self,
        batch: Batch,
        shape: tuple[int, int],
        poolings: tuple[str, ...],
        unpooled: int,
        *more: Any,
    ) -> Floats:
        output = np.empty(shape, np.float32)
        ropes = [table.covering(batch.positions) for table in self._ropes.values()]
        described = abi.Batch(
            *(array.ctypes.data for array in batch),
            len(batch.starts) - 1,
            (ctypes.c_void_p * len(ropes))(*(rows.ctypes.data for rows in ropes)),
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
        return self._floats["words.weight"]


def describe_attention(block: BlockSpec, rope: int, *terms: ctypes.Structure) -> abi.Attention:
    """`terms` are the fields that follow the divisor."""
    before = _UNLIMITED if block.window is None else block.window
    sizes = block.heads, block.kv_heads, block.head_size, before, 0 if block.is_causal else before
    return abi.Attention(*sizes, rope, block.score_divisor, *terms)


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
