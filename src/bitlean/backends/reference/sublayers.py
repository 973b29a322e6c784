"""What each kind of sublayer computes, in plain PyTorch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bitlean.backends.reference.attention import attend
from bitlean.models.rope import Rope
from bitlean.models.spec import ModelSpec
from bitlean.models.sublayers import (
    Attention,
    DeltaNet,
    Experts,
    LayerInput,
    Mlp,
    ShortConvolution,
    Sublayer,
)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda values: values,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}


class Tokens(NamedTuple):
    """What a batch's packed rows have beside their states."""

    starts: NDArray[np.int64]
    positions: Tensor
    angles: Mapping[Rope | None, Tensor]  # a row for each token: its cosines, then its sines
    layer_inputs: Tensor | None  # the block's own
    shared: dict[int, tuple[Tensor, Tensor]]  # gains the keys and values that later blocks read

    @property
    def lengths(self) -> list[int]:
        return [int(length) for length in np.diff(self.starts)]


class Sublayers:
    """Those of one block. A subclass has the weights, by their names within the block.

    It may also keep a state between calls, or do the mixing faster.
    """

    def __init__(self, spec: ModelSpec, index: int, tokens: Tokens) -> None:
        self.spec, self.index, self.tokens = spec, index, tokens

    def floats(self, name: str, kind: str = "weight") -> Tensor | None:
        """A tensor that is not a linear layer's, if the block has it."""
        raise NotImplementedError

    def linear(self, name: str, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def expert(self, name: str, number: int, rows: Tensor) -> Tensor:
        """One of an expert's three linear layers."""
        raise NotImplementedError

    def run(self, hidden: Tensor) -> Tensor:
        for sublayer in self.spec.blocks[self.index].sublayers:
            hidden = self.apply(sublayer, hidden)
        return self.scaled(hidden)

    def scaled(self, hidden: Tensor) -> Tensor:
        return hidden if (scale := self.floats("block_scale")) is None else hidden * scale

    def apply(self, sublayer: Sublayer, hidden: Tensor) -> Tensor:
        normed = self.norm(f"{sublayer.place}_input", hidden)
        if isinstance(sublayer, Experts):
            output = self._experts(sublayer, hidden, normed)
        else:
            output = self.last_linear(sublayer, self._inner(sublayer, normed), hidden)
        output = self.dropped(sublayer.place, self.norm(f"{sublayer.place}_output", output))
        return self.norm(f"{sublayer.place}_sum", hidden.add(output, alpha=sublayer.output_scale))

    def last_linear(self, sublayer: Sublayer, inner: Tensor, residual: Tensor) -> Tensor:
        return self.linear(sublayer.last, inner)

    def dropout(self, place: str) -> float:
        return 0.0

    def dropped(self, place: str, rows: Tensor) -> Tensor:
        return rows

    def norm(self, name: str, rows: Tensor) -> Tensor:
        return normalized(self.spec, rows, self.floats(name), self.floats(name, "bias"))

    def _vector(self, name: str) -> Tensor:
        found = self.floats(name)
        assert found is not None
        return found

    def _inner(self, sublayer: Sublayer, normed: Tensor) -> Tensor:
        wide = self.linear(sublayer.first, normed)
        if isinstance(sublayer, Attention):
            return self._attention(sublayer, wide)
        if isinstance(sublayer, ShortConvolution):
            return self.convolve(sublayer, wide)
        if isinstance(sublayer, DeltaNet):
            return self._delta_net(sublayer, wide, self.linear("delta_gates", normed))
        if isinstance(sublayer, LayerInput):
            assert self.tokens.layer_inputs is not None
            return ACTIVATIONS[sublayer.activation](wide) * self.tokens.layer_inputs
        assert isinstance(sublayer, Mlp)
        return self.activate(sublayer, wide)

    def activate(self, mlp: Mlp, wide: Tensor) -> Tensor:
        activated = ACTIVATIONS[mlp.activation](wide[:, : mlp.inner])
        return activated * wide[:, mlp.inner :] if mlp.is_gated else activated

    def _attention(self, attention: Attention, wide: Tensor) -> Tensor:
        size, tokens = attention.head_size, self.tokens
        queries, *own = wide.split(attention.qkv_sizes, 1)
        queries = queries.unflatten(1, (attention.heads, -1))
        if attention.has_gate:
            queries, gates = queries.chunk(2, 2)
        queries = self._turned(attention, self.norm("query_norm", queries))
        if attention.growth:
            rate, length = attention.growth
            queries = queries * (1 + rate * torch.log1p(tokens.positions // length))[:, None, None]
        if attention.source is None:
            keys, values = (part.unflatten(1, (-1, size)) for part in (own[0], own[-1]))
            keys = self._turned(attention, self.norm("key_norm", keys))
            if attention.norms_values:
                values = functional.rms_norm(values, (size,), eps=self.spec.epsilon)
            if any(other.source == self.index for other in self.spec.attentions):
                tokens.shared[self.index] = keys, values
        else:
            keys, values = tokens.shared[attention.source]
        context = self.attend(attention, queries, keys, values)
        return context * gates.flatten(1).sigmoid() if attention.has_gate else context

    def _turned(self, attention: Attention, heads: Tensor) -> Tensor:
        if not attention.rope:
            return heads
        half, (cosines, sines) = (
            attention.turned // 2,
            self.tokens.angles[attention.rope][:, None].chunk(2, -1),
        )
        x, y, rest = heads.split([half, half, attention.head_size - 2 * half], -1)
        return torch.cat([x * cosines - y * sines, y * cosines + x * sines, rest], -1).to(
            heads.dtype
        )

    def attend(self, attention: Attention, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """From [tokens, heads, head_size] to [tokens, width]."""
        parts = (part.split(self.tokens.lengths) for part in (queries, keys, values))
        sinks, dropout = self.floats("sinks"), self.dropout("scores")
        return torch.cat(
            [
                attend(attention, q, k, v, None, sinks, dropout)
                for q, k, v in zip(*parts, strict=True)
            ]
        )

    def states(self, *shape: int, after: int = 0) -> list[Tensor]:
        """Each sequence's, which is changed in place. It lies `after` floats into the block's."""
        return [
            torch.zeros(shape, device=self.tokens.positions.device) for _ in self.tokens.lengths
        ]

    def convolve(self, sublayer: ShortConvolution | DeltaNet, wide: Tensor) -> Tensor:
        """With LFM2's two gates, or with DeltaNet's activation."""
        taps, bias, outputs = self._vector("taps"), self.floats("taps", "bias"), []
        if is_gated := isinstance(sublayer, ShortConvolution):
            first, gates, second = wide.chunk(3, 1)
            wide = first * second
        histories = self.states(sublayer.taps - 1, sublayer.channels)
        for rows, history in zip(wide.split(self.tokens.lengths), histories, strict=True):
            seen = torch.cat([history, rows])
            history.copy_(seen[len(rows) :].detach())
            outputs.append(functional.conv1d(seen.T, taps, bias, groups=len(taps)).T)
        return gates * torch.cat(outputs) if is_gated else functional.silu(torch.cat(outputs))

    def _delta_net(self, net: DeltaNet, wide: Tensor, gates: Tensor) -> Tensor:
        qkv, output_gates = wide.split([net.channels, net.qkv_sizes[2]], 1)
        rates, steps = gates.chunk(2, 1)
        logs = -self._vector("decay_logs").exp() * functional.softplus(
            steps + self._vector("step_bias")
        )
        outputs = self.recur(net, self.convolve(net, qkv), torch.cat([rates.sigmoid(), logs], 1))
        outputs = self.norm("delta_norm", outputs.unflatten(1, (net.value_heads, -1)))
        return outputs.flatten(1) * functional.silu(output_gates)

    def recur(self, net: DeltaNet, qkv: Tensor, gates: Tensor) -> Tensor:
        """The gated delta rule. `gates` has each value head's rate, then the log of its decay."""
        *pair, values = qkv.split(net.qkv_sizes, 1)
        pair = [part.unflatten(1, (net.key_heads, -1)) for part in pair]
        queries, keys = (
            (part * (part.square().sum(2, True) + 1e-6).rsqrt()).repeat_interleave(
                net.value_heads // net.key_heads, 1
            )
            for part in pair
        )
        values, (rates, logs) = (
            values.unflatten(1, (net.value_heads, -1)),
            gates[:, :, None].chunk(2, 1),
        )
        kept = self.states(net.value_heads, net.key_size, net.value_size, after=net.history)
        outputs = []
        for start, length, first in zip(
            self.tokens.starts.tolist(), self.tokens.lengths, kept, strict=False
        ):
            state = first.clone()
            for token in range(start, start + length):
                state, key = state * logs[token, :, None].exp(), keys[token, :, :, None]
                change = rates[token] * (values[token] - (key * state).sum(1))
                state = state + key * change[:, None]
                outputs.append((queries[token, :, :, None] * state).sum(1))
            first.copy_(state.detach())
        return torch.stack(outputs).flatten(1).div(net.key_size**0.5)

    def _experts(self, experts: Experts, hidden: Tensor, normed: Tensor) -> Tensor:
        routed = inputs = normed
        if (gain := self.floats("router_gain")) is not None:
            routed = normalized(self.spec, hidden, gain / len(gain) ** 0.5)
            inputs = self.norm("experts_input", hidden)
        output = self.mix_experts(
            experts, inputs, *self._chosen(experts, self.linear("router", routed))
        )
        output = self.norm("experts_output", output)
        if not experts.shared:
            return output
        shared = self.norm(
            "shared_output", self.linear("down", self._inner(experts.shared, normed))
        )
        if "shared_gate" in self.spec.blocks[self.index].names:
            shared = shared * self.linear("shared_gate", normed).sigmoid()
        return output + shared

    def _chosen(self, experts: Experts, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights."""
        scores = logits.sigmoid() if experts.is_sigmoid else logits.softmax(1)
        bias, scales = self.floats("choice_bias"), self.floats("expert_scales")
        chosen = (scores if bias is None else scores + bias).topk(experts.chosen).indices
        weights = scores.gather(1, chosen)
        if experts.normalizes:
            weights = weights / (weights.sum(1, True) + (1e-6 if experts.is_sigmoid else 0))
        return chosen, weights * experts.scale * (1 if scales is None else scales[chosen])

    def mix_experts(
        self, experts: Experts, rows: Tensor, chosen: Tensor, weights: Tensor
    ) -> Tensor:
        return mixed_experts(experts, self.expert, rows, chosen, weights)


def mixed_experts(
    experts: Experts,
    linear: Callable[[str, int, Tensor], Tensor],
    rows: Tensor,
    chosen: Tensor,
    weights: Tensor,
) -> Tensor:
    """`linear` is as `Sublayers.expert`."""
    numbers, order = chosen.flatten().sort(stable=True)
    tokens, results = order // experts.chosen, []
    used, counts = numbers.unique_consecutive(return_counts=True)
    for number, some in zip(used.tolist(), rows[tokens].split(counts.tolist()), strict=True):
        gates, ups = linear("experts_gate", number, some), linear("experts_up", number, some)
        if experts.clamp:
            limit, sharpness = experts.clamp
            gates = gates.clamp(max=limit)
            inner = gates * (sharpness * gates).sigmoid() * (ups.clamp(-limit, limit) + 1)
        else:
            inner = ACTIVATIONS[experts.activation](gates) * ups
        results.append(linear("experts_down", number, inner))
    weighted = torch.cat(results) * weights.flatten()[order, None]
    return torch.zeros_like(rows).index_add(0, tokens, weighted.to(rows.dtype))


def normalized(
    spec: ModelSpec, rows: Tensor, gain: Tensor | None, bias: Tensor | None = None
) -> Tensor:
    """Without a gain there is no norm."""
    if gain is None:
        return rows
    if spec.is_rms:
        return functional.rms_norm(rows, gain.shape, gain, spec.epsilon)
    return functional.layer_norm(rows, gain.shape, gain, bias, spec.epsilon)
