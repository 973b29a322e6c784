"""A model's packed weights, described to the native library."""

import ctypes
from collections.abc import Callable, Iterator

import numpy as np

from bitlean.checkpoints.adapter import Adapter
from bitlean.engine.distances import distance_bias, distance_factors
from bitlean.engine.interface import ACTIVATIONS, NamedWeights
from bitlean.engine.packing import Packed, as_values, pack
from bitlean.formats.floats import Array, converted
from bitlean.formats.layouts import GROUP
from bitlean.formats.quantized import Quantized
from bitlean.models.layout import Module, modules_of
from bitlean.models.rope import Rope
from bitlean.models.spec import TABLES, ModelSpec
from bitlean.models.sublayers import (
    HEAD_NORMS,
    NORM_PLACES,
    Attention,
    DeltaNet,
    Experts,
    LayerInput,
    Mlp,
    ShortConvolution,
    Sublayer,
)
from bitlean.native import abi
from bitlean.native.matrices import rows_of

_UNLIMITED = 2**40  # keys on one side of a query
_KINDS = (Attention, ShortConvolution, DeltaNet, Mlp, Experts, LayerInput)  # numbered as in api.h
_MULTIPLIED = ("linear", "exact", "experts")


def packed_for_engine(
    spec: ModelSpec, weights: NamedWeights, width: int
) -> Iterator[tuple[str, Packed]]:
    """`width` is the rows of a panel."""
    modules = {module.name: module for module in modules_of(spec)}
    for name, weight in weights:
        module = modules.get(name.rpartition(".weight")[0])
        role = module.role if module else None
        if role == "exact" and not isinstance(weight, Quantized):
            weight = _narrowed_if_exact(weight)
        if isinstance(weight, Quantized) or role in _MULTIPLIED or name == "vocabulary.weight":
            yield name, pack(weight, width, _pieces(spec, module, weight.shape[0]) if module else 1)
        else:
            is_table = name.partition(".")[0] in (*TABLES, "layer_words")
            yield name, as_values(weight if is_table else weight.astype(np.float32))
        del weight  # before the next is made


def _pieces(spec: ModelSpec, module: Module, rows: int) -> int:
    """The equal runs of a weight's rows that are each multiplied alone."""
    if module.name.endswith(".up"):  # which may have the gate's rows too
        return rows // module.pieces[0][0]
    if module.role == "experts":
        experts = spec.blocks[int(module.name.split(".")[1])].sublayers[1]
        assert isinstance(experts, Experts)
        return experts.count
    return 1


def _narrowed_if_exact(floats: Array) -> Array:
    """GGUF has routers in float32 that were trained in bfloat16, and each token reads them."""
    halves = converted(floats, "bfloat16")
    return halves if floats.itemsize > 2 and np.array_equal(halves, floats) else floats


def _padded(floats: Array) -> Array:
    """With zeros after each row, up to whole groups."""
    return np.pad(floats, [(0, 0)] * (floats.ndim - 1) + [(0, -floats.shape[-1] % GROUP)])


def describe_attention(attention: Attention, rope: int, *terms: ctypes.Structure) -> abi.Attention:
    """`terms` are the two norms and the relative terms."""
    before = _UNLIMITED if attention.window is None else attention.window
    sizes = attention.heads, attention.kv_heads, attention.head_size
    reach = before, 0 if attention.is_causal else before
    unturned = attention.head_size - attention.turned
    return abi.Attention(*sizes, *reach, rope, attention.score_divisor, *terms, unturned)


def describe_convolution(
    sublayer: ShortConvolution | DeltaNet, taps: int | None, bias: int | None
) -> abi.Convolution:
    """`taps` and `bias` are addresses."""
    is_gated = isinstance(sublayer, ShortConvolution)
    activation = ACTIVATIONS.index("identity" if is_gated else "silu")
    return abi.Convolution(sublayer.channels, sublayer.taps, is_gated, activation, taps, bias)


def describe_rule(net: DeltaNet) -> abi.DeltaRule:
    return abi.DeltaRule(net.key_heads, net.value_heads, net.key_size, net.value_size)


class Description:
    """`model` points into the weights, and into arrays that this keeps alive."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: dict[str, Packed],
        ropes: list[Rope],
        read_floats: Callable[[str], Array],
    ) -> None:
        self._spec, self._ropes, self._read_floats = spec, ropes, read_floats
        self.floats = {n: w.parts["values"] for n, w in weights.items() if "values" in w.parts}
        self._views = {n: w.views() for n, w in weights.items() if n not in self.floats}
        self._derived: list[Array] = []
        self._slots: list[tuple[str, range]] = [("", range(0))]  # each one's module, and its rows
        self._relatives = self._distances()
        words = self._views.get("words.weight")
        self.head = self._views.get("vocabulary.weight", words)
        count, tables = len(spec.blocks), (self.floats.get(f"{name}.weight") for name in TABLES)
        self.model = abi.Model(
            *(spec.hidden, spec.is_rms, spec.epsilon, spec.embedding_scale),
            *(abi.Rows() if table is None else rows_of(table) for table in tables),
            words[0] if words else abi.Weight(),
            *(self._norm("embedding_norm"), self._norm("final_norm")),
            *((abi.Block * count)(*map(self._block, range(count))), count),
            layer_inputs=self._layer_inputs(),
        )

    def _address(self, name: str, first: int = 0) -> int | None:
        return self.floats[name][first:].ctypes.data if name in self.floats else None

    def _kept(self, floats: Array) -> int:
        self._derived.append(kept := np.ascontiguousarray(floats, np.float32))
        return int(kept.ctypes.data)

    def _norm(self, name: str) -> abi.Norm:
        return abi.Norm(self._address(f"{name}.weight"), self._address(f"{name}.bias"))

    def _linears(self, name: str) -> list[abi.Linear]:
        """One for each piece that is multiplied alone."""
        keys = (f"{name}.weight{end}" for end in ("", ".1", ".2"))
        views = [view for key in keys for view in self._views.get(key, ())]
        linears, first = [], 0
        for view in views:
            slot = 0 if ".experts_" in name else len(self._slots)
            linears.append(abi.Linear(view, self._address(f"{name}.bias", first), slot))
            self._slots += [(name, range(first, first + view.rows))] if slot else []
            first += view.rows
        return linears

    def adapter(self, adapter: Adapter) -> ctypes.Array[abi.Adapted]:
        """By slot."""
        described = (abi.Adapted * len(self._slots))()
        for slot, (name, rows) in zip(described, self._slots, strict=True):
            free = iter(slot.parts)
            for first_row, down, up in adapter.get(name, ()):
                first, end = max(first_row, rows.start), min(first_row + len(up), rows.stop)
                if first < end:
                    part, own = next(free), up[first - first_row : end - first_row]
                    part.rank, part.first_output = len(down), first - rows.start
                    part.outputs = len(own)
                    part.down, part.up = (self._kept(_padded(f.T)) for f in (down, own))
        return described

    def _layer_inputs(self) -> abi.LayerInputs:
        if not (size := self._spec.layer_input_size):
            return abi.LayerInputs()
        if (table := self.floats.get("layer_words.weight")) is None:
            (words,) = self._views["layer_words.weight"]
        else:
            kind, (rows, columns) = abi.FLOAT_ROWS + abi.DTYPES[table.dtype.name], table.shape
            words = abi.Weight(kind, 0, rows, rows, columns, 1, codes=table.ctypes.data)
        return abi.LayerInputs(
            size, words, *self._linears("layer_projection"), self._norm("layer_norm")
        )

    def _block(self, index: int) -> abi.Block:
        sublayers = [
            self._sublayer(index, sublayer) for sublayer in self._spec.blocks[index].sublayers
        ]
        (scale,) = self.floats.get(f"blocks.{index}.block_scale.weight", (1,))
        return abi.Block((abi.Sublayer * len(sublayers))(*sublayers), len(sublayers), float(scale))

    def _sublayer(self, index: int, sublayer: Sublayer) -> abi.Sublayer:
        prefix = f"blocks.{index}."
        first = self._linears(prefix + sublayer.first)
        if isinstance(sublayer, DeltaNet):
            first += self._linears(f"{prefix}delta_gates")
        described = abi.Sublayer(
            _KINDS.index(type(sublayer)),
            abi.Norms(*(self._norm(f"{prefix}{sublayer.place}_{place}") for place in NORM_PLACES)),
            sublayer.output_scale,
            (abi.Linear * abi.MAX_FIRST_LINEARS)(*first),
            *self._linears(prefix + sublayer.last),
        )
        if isinstance(sublayer, Mlp | Experts | LayerInput):
            described.activation = ACTIVATIONS.index(sublayer.activation)
        if isinstance(sublayer, Attention):
            described.attention = self._attention(prefix, sublayer, self._relatives[index])
        if isinstance(sublayer, ShortConvolution | DeltaNet):
            taps = self._kept(self.floats[f"{prefix}taps.weight"][:, 0].T)
            bias = self._address(f"{prefix}taps.bias")
            described.convolution = describe_convolution(sublayer, taps, bias)
        if isinstance(sublayer, DeltaNet):
            described.delta_net = abi.DeltaNet(
                describe_rule(sublayer),
                self._kept(-np.exp(self.floats[f"{prefix}decay_logs.weight"])),
                self._address(f"{prefix}step_bias.weight"),
                self._norm(f"{prefix}delta_norm"),
            )
        if isinstance(sublayer, Experts):
            described.experts = self._experts(prefix, sublayer)
        return described

    def _attention(
        self, prefix: str, attention: Attention, relative: abi.Relative
    ) -> abi.Attention:
        rope = self._ropes.index(attention.rope) if attention.rope else -1
        norms = (self._norm(prefix + name) for name in HEAD_NORMS)
        described = describe_attention(attention, rope, *norms, relative)
        described.extras = abi.AttentionExtras(
            *(attention.has_gate, attention.values_are_keys, attention.source is not None),
            abi.Norm(self._kept(np.ones(attention.head_size)) if attention.norms_values else None),
            self._address(f"{prefix}sinks.weight"),
            *(attention.growth or ()),
        )
        return described

    def _experts(self, prefix: str, experts: Experts) -> abi.Experts:
        gain = self.floats.get(f"{prefix}router_gain.weight")
        stacks = (self._linears(f"{prefix}experts_{name}") for name in ("gate", "up", "down"))
        return abi.Experts(
            *(experts.count, experts.chosen, experts.is_sigmoid, experts.normalizes, experts.scale),
            *(experts.clamp or (0, 0)),
            (abi.Linear * 2)(
                *self._linears(f"{prefix}router"), *self._linears(f"{prefix}shared_gate")
            ),
            *(self._address(f"{prefix}{name}.weight") for name in ("choice_bias", "expert_scales")),
            *((abi.Linear * experts.count)(*linears) for linears in stacks),
            abi.Norm(None if gain is None else self._kept(gain / len(gain) ** 0.5)),
            *(
                self._norm(prefix + name)
                for name in ("experts_input", "experts_output", "shared_output")
            ),
        )

    def _distances(self) -> list[abi.Relative]:
        spec, count = self._spec, len(self._spec.blocks)
        if not spec.relative:
            return [abi.Relative()] * count
        if (bias := distance_bias(spec, self._read_floats)) is not None:
            return [abi.Relative(spec.relative.reach, bias=self._kept(bias))] * count
        self._derived.append(buckets := np.array(spec.relative.buckets, np.int32))
        relatives = []
        for index in range(count):
            factors = distance_factors(spec, self._read_floats, index)
            assert factors is not None
            factors = _padded(factors)
            queries, keys = map(self._kept, factors)
            relatives.append(
                abi.Relative(
                    spec.relative.reach, factors.shape[-1], None, buckets.ctypes.data, keys, queries
                )
            )
        return relatives
