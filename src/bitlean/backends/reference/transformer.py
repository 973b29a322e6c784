"""A transformer's forward pass in plain PyTorch."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bitlean.backends.arrays import to_array, to_numpy, to_torch
from bitlean.backends.matrix import Matrix
from bitlean.backends.reference.attention import Distances, attend, with_cached
from bitlean.backends.reference.linear import linear
from bitlean.backends.reference.sublayers import ACTIVATIONS, Sublayers, Tokens, normalized
from bitlean.backends.threads import safe_from_fork
from bitlean.backends.uploads import upload
from bitlean.checkpoints.adapter import Adapter
from bitlean.engine.cache_layout import Cache, CacheLayout, cache_layout
from bitlean.engine.distances import distance_bias, distance_factors
from bitlean.engine.interface import Batch, NamedWeights, Rank, Ropes, Weights
from bitlean.formats.floats import Array, Floats
from bitlean.formats.quantized import Weight
from bitlean.models.rope import Rope
from bitlean.models.spec import TABLES, ModelSpec
from bitlean.models.sublayers import Attention, Experts, Sublayer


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
                is_small_table = (
                    name.startswith((*TABLES, "layer_words")) and weight.itemsize <= dtype.itemsize
                )
                kept = weight.dtype if is_small_table else dtype
                self._floats[name] = weight.to(device, kept, copy=True)
        self._ropes = Ropes(spec)
        self._adapters: list[Adapter] = [{}]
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

    def logits(self, batch: Batch, cache: Cache, counts: list[int]) -> Floats:
        ends = zip(batch.starts[1:], counts, strict=True)
        rows = np.concatenate([np.arange(end - count, end) for end, count in ends])

        @torch.no_grad()
        def work() -> Floats:
            with torch.autocast(self._device.type, enabled=False):
                states = self._states(batch, cache)[rows]
                has_own = "vocabulary.weight" in self._floats.keys() | self._matrices.keys()
                return self._linear("vocabulary" if has_own else "words", states).numpy()

        return safe_from_fork(work)

    def add_adapter(self, adapter: Adapter) -> int:
        self._adapters.append(adapter)
        return len(self._adapters) - 1

    def _adapted(
        self, name: str, rows: Tensor, output: Tensor, starts: Array, cache: Cache | None
    ) -> Tensor:
        """A layer's output, with what each sequence's adapter adds."""
        for index, memory in enumerate(cache.memories if cache else ()):
            own = slice(starts[index], starts[index + 1])
            for first, down, up in self._adapters[memory.adapter].get(name, ()):
                low = rows[own] @ torch.from_numpy(down).to(rows).T
                output[own, first : first + len(up)] += low @ torch.from_numpy(up).to(rows).T
        return output

    def is_batch_invariant(self) -> bool:
        return False

    def cache_layout(self, is_rounded: bool) -> CacheLayout:
        """It holds what it has rounded as floats."""
        return cache_layout(self._spec, False)

    def _pooled(self, name: str, states: Tensor, batch: Batch, unpooled: int) -> Tensor:
        sequences = states.split(np.diff(batch.starts).tolist())
        return torch.stack([_pool(name, rows, unpooled) for rows in sequences])

    def _look_up(self, table: str, words: Tensor) -> Tensor:
        if coded := self._matrices.get(f"{table}.weight"):
            return coded.format.decode(coded.parts, words).to(self._dtype)
        return self._floats[f"{table}.weight"][words].to(self._dtype)

    def _states(self, batch: Batch, cache: Cache | None = None) -> Tensor:
        words, positions, types = (upload(n, np.int32, self._device) for n in batch[:3])
        hidden = self._look_up("words", words) * self._spec.embedding_scale
        for table, rows in (("types", types), ("positions", positions)):
            if table in self._spec.names:
                hidden += self._floats[f"{table}.weight"][rows]
        hidden, rope_rows = self._norm("embedding_norm", hidden), self._ropes.rows_of(batch, cache)
        angles: dict[Rope | None, Tensor] = {
            rope: upload(table.covering(rope_rows)[rope_rows], np.float32, self._device)
            for rope, table in self._ropes.tables.items()
        }
        tokens = Tokens(batch.starts, positions, angles, None, {})
        for index, own in enumerate(self._layer_inputs(words, hidden, batch, cache)):
            hidden = self._block(index, tokens._replace(layer_inputs=own), cache).run(hidden)
        return self._norm("final_norm", hidden)

    def _layer_inputs(
        self, words: Tensor, hidden: Tensor, batch: Batch, cache: Cache | None
    ) -> list[Tensor | None]:
        if not (size := self._spec.layer_input_size):
            return [None] * len(self._spec.blocks)
        projected = self._linear(name := "layer_projection", hidden)
        projected = self._adapted(name, hidden, projected, batch.starts, cache)
        projected = projected / self._spec.hidden**0.5
        normed = self._norm("layer_norm", projected.unflatten(1, (-1, size)))
        looked_up = self._look_up("layer_words", words).view_as(normed)
        return list(((normed + looked_up * size**0.5) / 2**0.5).unbind(1))

    def _block(self, index: int, tokens: Tokens, cache: Cache | None) -> "EngineBlock":
        return EngineBlock(self, index, tokens, cache)

    def _attention(
        self, attention: Attention, distances: Distances | None, qkv: list[Tensor], tokens: Tokens
    ) -> Tensor:
        sequences = zip(*(part.split(tokens.lengths) for part in qkv), strict=True)
        return torch.cat([attend(attention, q, k, v, distances) for q, k, v in sequences])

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

    def _norm(self, name: str, rows: Tensor) -> Tensor:
        gain, bias = (self._floats.get(f"{name}.{kind}") for kind in ("weight", "bias"))
        return normalized(self._spec, rows, gain, bias)


class EngineBlock(Sublayers):
    """One block in one pass, with the engine's weights and any cache."""

    def __init__(
        self, engine: ReferenceEngine, index: int, tokens: Tokens, cache: Cache | None
    ) -> None:
        super().__init__(engine._spec, index, tokens)
        self._engine, self._cache, self.prefix = engine, cache, f"blocks.{index}."

    def floats(self, name: str, kind: str = "weight") -> Tensor | None:
        return self._engine._floats.get(f"{self.prefix}{name}.{kind}")

    def linear(self, name: str, rows: Tensor) -> Tensor:
        return self._adapted(name, rows, self._engine._linear(self.prefix + name, rows))

    def _adapted(self, name: str, rows: Tensor, output: Tensor) -> Tensor:
        starts = self.tokens.starts
        return self._engine._adapted(self.prefix + name, rows, output, starts, self._cache)

    def last_linear(self, sublayer: Sublayer, inner: Tensor, residual: Tensor) -> Tensor:
        """Each rank has a part of the sublayer's output, and the first adds the bias."""
        rank = self._engine._rank
        output = self._engine._linear(self.prefix + sublayer.last, inner, rank.number == 0)
        if rank.sum:
            rank.sum(output)
        return self._adapted(sublayer.last, inner, output)

    def expert(self, name: str, number: int, rows: Tensor) -> Tensor:
        experts = self.spec.blocks[self.index].sublayers[1]
        assert isinstance(experts, Experts)
        height = self.spec.hidden if name == "experts_down" else experts.inner
        own, bias = slice(number * height, (number + 1) * height), self.floats(name, "bias")
        bias = None if bias is None else bias[own]
        if matrix := self._engine._matrices.get(key := f"{self.prefix}{name}.weight"):
            return linear(rows, matrix._replace(first_row=own.start, rows=height), bias)
        return functional.linear(rows, self._engine._floats[key][own].to(rows.dtype), bias)

    def attend(self, attention: Attention, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        sinks, lengths = self.floats("sinks"), self.tokens.lengths
        if self._cache:
            seen = with_cached(attention, self.index, self._cache, keys, values, lengths)
            pairs = zip(queries.split(lengths), seen, strict=True)
            return torch.cat([attend(attention, own, *pair, sinks=sinks) for own, pair in pairs])
        if sinks is not None:
            return super().attend(attention, queries, keys, values)
        distances = self._engine._distances[self.index]
        return self._engine._attention(attention, distances, [queries, keys, values], self.tokens)

    def states(self, *shape: int, after: int = 0) -> list[Tensor]:
        if not self._cache:
            return super().states(*shape)
        first = int(self._cache.layout.places[self.index, 1]) // 4 + after
        whole = (torch.from_numpy(m.state.view(np.float32)) for m in self._cache.memories)
        return [state[first : first + math.prod(shape)].view(shape) for state in whole]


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
        return safe_from_fork(lambda: ACTIVATIONS[self._activation](torch.from_numpy(sums)).numpy())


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
