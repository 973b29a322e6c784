"""A transformer's forward pass in plain PyTorch."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bitlean.backends.arrays import to_array, to_numpy, to_torch
from bitlean.backends.matrix import Matrix
from bitlean.backends.reference.attention import Distances, attend, attend_cached
from bitlean.backends.reference.linear import linear
from bitlean.backends.threads import safe_from_fork
from bitlean.backends.uploads import upload
from bitlean.engine.distances import distance_bias, distance_factors
from bitlean.engine.interface import (
    PAGE_TOKENS,
    Batch,
    Cache,
    NamedWeights,
    Rank,
    RopeTable,
    Weights,
)
from bitlean.formats.floats import Array, Floats
from bitlean.formats.quantized import Weight
from bitlean.models.rope import Rope
from bitlean.models.spec import TABLES, BlockSpec, ModelSpec

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda values: values,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}


class ReferenceEngine:
    """The specification of the native engine, which also serves any device."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: NamedWeights,
        rank: Rank,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._spec, self._rank, self._device, self._dtype = spec, rank, device, dtype
        self._floats: dict[str, Tensor] = {}
        self._matrices: dict[str, Matrix] = {}
        for name, given in weights:
            if isinstance(weight := to_torch(given), Matrix):
                parts = {key: part.to(device, copy=True) for key, part in weight.parts.items()}
                self._matrices[name] = weight._replace(parts=parts)
            else:
                is_small_table = name.startswith(TABLES) and weight.itemsize <= dtype.itemsize
                kept = weight.dtype if is_small_table else dtype
                self._floats[name] = weight.to(device, kept, copy=True)
        self._ropes = {block.rope: RopeTable(block.rope) for block in spec.blocks if block.rope}
        self._distances: list[Distances | None] = [None] * len(spec.blocks)
        if spec.relative:
            buckets = torch.tensor(spec.relative.buckets, device=device)
            bias = self._placed(distance_bias(spec, self._as_floats))
            self._distances = [
                Distances(
                    buckets, bias, self._placed(distance_factors(spec, self._as_floats, index))
                )
                for index in range(len(spec.blocks))
            ]

    def _placed(self, floats: Floats | None) -> Tensor | None:
        return None if floats is None else torch.from_numpy(floats).to(self._device)

    def _as_floats(self, name: str) -> Array:
        return to_array(_as_float(self._matrices.get(name) or self._floats[name]))

    def weights(self) -> Weights:
        return {name: to_numpy(weight) for name, weight in (self._floats | self._matrices).items()}

    def sizes(self) -> dict[str, int]:
        coded = {
            name: sum(p.nbytes for p in m.parts.values()) for name, m in self._matrices.items()
        }
        return {name: floats.nbytes for name, floats in self._floats.items()} | coded

    def words(self) -> Array:
        return to_array(self._floats["words.weight"])

    def run(self, batch: Batch, poolings: tuple[str, ...] = (), unpooled: int = 0) -> Floats:
        return safe_from_fork(partial(self._run, batch, poolings, unpooled))

    @torch.no_grad()
    def _run(self, batch: Batch, poolings: tuple[str, ...], unpooled: int) -> Floats:
        with torch.autocast(self._device.type, enabled=False):
            states = self._states(batch).float()
        if poolings:
            states = torch.cat(
                [self._pooled(name, states, batch, unpooled) for name in poolings], 1
            )
        return states.cpu().numpy()

    def logits(self, batch: Batch, cache: Cache, of_all: bool = False) -> Floats:
        @torch.no_grad()
        def work() -> Floats:
            with torch.autocast(self._device.type, enabled=False):
                states = self._states(batch, cache)[slice(None) if of_all else batch.starts[1:] - 1]
                has_own = "vocabulary.weight" in self._floats.keys() | self._matrices.keys()
                return self._linear("vocabulary" if has_own else "words", states).numpy()

        return safe_from_fork(work)

    def page_bytes(self, is_rounded: bool) -> int:
        return 4 * PAGE_TOKENS * sum(sum(block.qkv_sizes[1:]) for block in self._spec.blocks)

    def _pooled(self, name: str, states: Tensor, batch: Batch, unpooled: int) -> Tensor:
        sequences = states.split(np.diff(batch.starts).tolist())
        return torch.stack([_pool(name, rows, unpooled) for rows in sequences])

    def _states(self, batch: Batch, cache: Cache | None = None) -> Tensor:
        words, positions, types, starts = (upload(n, np.int32, self._device) for n in batch)
        coded = self._matrices.get("words.weight")
        hidden = (
            coded.format.decode(coded.parts, words)
            if coded
            else self._floats["words.weight"][words]
        )
        hidden = hidden.to(self._dtype) * self._spec.embedding_scale
        for table, rows in (("types", types), ("positions", positions)):
            if table in self._spec.names:
                hidden += self._floats[f"{table}.weight"][rows]
        hidden = self._norm("embedding_norm", hidden)
        angles = {
            rope: upload(table.covering(batch.positions)[batch.positions], np.float32, self._device)
            for rope, table in self._ropes.items()
        }
        for index, block in enumerate(self._spec.blocks):
            name = f"blocks.{index}"
            qkv = self._queries_keys_values(name, block, hidden, angles)
            if cache:
                context = attend_cached(block, index, qkv, batch, cache)
            else:
                context = self._attention(block, self._distances[index], qkv, batch, starts)
            hidden = self._add_sublayer(f"{name}.attention", f"{name}.out", context, hidden)

            inner = self._linear(f"{name}.up", self._norm(f"{name}.mlp_input", hidden))
            activated = _ACTIVATIONS[block.activation](inner[:, : block.inner])
            inner = activated * inner[:, block.inner :] if block.is_gated else activated
            hidden = self._add_sublayer(f"{name}.mlp", f"{name}.down", inner, hidden)
        return self._norm("final_norm", hidden)

    def _queries_keys_values(
        self, name: str, block: BlockSpec, hidden: Tensor, angles: dict[Rope, Tensor]
    ) -> list[Tensor]:
        """Each is [tokens, heads, head_size]."""
        qkv = self._linear(f"{name}.qkv", self._norm(f"{name}.attention_input", hidden))
        queries, keys, values = (
            p.unflatten(1, (-1, block.head_size)) for p in qkv.split(block.qkv_sizes, 1)
        )
        turned = [self._norm(f"{name}.query_norm", queries), self._norm(f"{name}.key_norm", keys)]
        if block.rope:
            turned = [_turn(heads, angles[block.rope]) for heads in turned]
        return [*turned, values]

    def _attention(
        self,
        block: BlockSpec,
        distances: Distances | None,
        qkv: list[Tensor],
        batch: Batch,
        starts: Tensor,
    ) -> Tensor:
        """`starts` is the batch's, on the device."""
        sequences = zip(*(part.split(np.diff(batch.starts).tolist()) for part in qkv), strict=True)
        return torch.cat([attend(block, distances, *sequence) for sequence in sequences])

    def _linear(self, name: str, rows: Tensor, with_bias: bool = True) -> Tensor:
        bias = self._floats.get(f"{name}.bias") if with_bias else None
        keys = (f"{name}.weight{end}" for end in ("", ".1", ".2"))
        pieces = [key for key in keys if key in self._matrices or key in self._floats]
        if len(pieces) == 1:
            return self._product(rows, pieces[0], bias)
        output = torch.cat([self._product(rows, key, None) for key in pieces], 1)
        return output if bias is None else output + bias

    def _product(self, rows: Tensor, key: str, bias: Tensor | None) -> Tensor:
        if matrix := self._matrices.get(key):
            return self._gemm(rows, matrix, bias)
        return functional.linear(rows, self._floats[key], bias)

    def _gemm(self, rows: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        return linear(rows, matrix, bias)

    def _add_sublayer(self, sublayer: str, last: str, rows: Tensor, residual: Tensor) -> Tensor:
        """Each rank has a part of the sublayer's output, and the first adds the bias."""
        output = self._linear(last, rows, with_bias=self._rank.number == 0)
        if self._rank.sum:
            self._rank.sum(output)
        return self._norm(f"{sublayer}_sum", residual + self._norm(f"{sublayer}_output", output))

    def _norm(self, name: str, rows: Tensor) -> Tensor:
        if (gain := self._floats.get(f"{name}.weight")) is None:
            return rows
        if self._spec.is_rms:
            return functional.rms_norm(rows, gain.shape, gain, self._spec.epsilon)
        bias = self._floats.get(f"{name}.bias")
        return functional.layer_norm(rows, gain.shape, gain, bias, self._spec.epsilon)


def _as_float(weight: Tensor | Matrix) -> Tensor:
    return weight.decode(torch.float32) if isinstance(weight, Matrix) else weight.float()


class ReferenceDense:
    def __init__(self, weight: Weight, bias: Floats | None, activation: str) -> None:
        self._weight = safe_from_fork(lambda: _as_float(to_torch(weight)).numpy().copy())
        self._bias, self._activation = bias, activation

    def weight(self) -> Weight:
        return self._weight

    def __call__(self, rows: Floats) -> Floats:
        sums = rows @ self._weight.T + (0 if self._bias is None else self._bias)
        return safe_from_fork(
            lambda: _ACTIVATIONS[self._activation](torch.from_numpy(sums)).numpy()
        )


def _turn(heads: Tensor, angles: Tensor) -> Tensor:
    (x, y), (cosines, sines) = heads.chunk(2, -1), angles[:, None].chunk(2, -1)
    return torch.cat([x * cosines - y * sines, y * cosines + x * sines], -1).to(heads.dtype)


def _pool(name: str, rows: Tensor, unpooled: int) -> Tensor:
    first = min(unpooled, len(rows) - 1)
    weights = torch.arange(first + 1, len(rows) + 1, device=rows.device, dtype=rows.dtype)
    rows = rows[first:]
    poolings: dict[str, Callable[[], Tensor]] = {
        "cls": lambda: rows[0],
        "max": lambda: rows.amax(0),
        "mean": lambda: rows.mean(0),
        "mean_sqrt_len_tokens": lambda: rows.sum(0) / len(rows) ** 0.5,
        "weightedmean": lambda: (weights[:, None] * rows).sum(0) / weights.sum(),
        "lasttoken": lambda: rows[-1],
    }
    return poolings[name]()
