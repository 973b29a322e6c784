"""A block with any sublayers, under autograd.

Plain attention and MLPs each run as one fused pass. The others follow the reference step by step,
with their linear layers, norms, convolution and delta rule on the native kernels.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from bitlean.backends.reference.sublayers import Sublayers, Tokens
from bitlean.fused import recurrent
from bitlean.fused.block import BlockPlan, run_block
from bitlean.fused.function import run_pass
from bitlean.fused.linear import LinearPass
from bitlean.fused.norm import NormPass
from bitlean.models.sublayers import DeltaNet, Experts, ShortConvolution, Sublayer


class ComposedBlock(Sublayers):
    def __init__(
        self,
        plan: BlockPlan,
        index: int,
        tokens: Tokens,
        tensors: dict[str, Tensor],
        callables: dict[str, Callable[..., Tensor]],
    ) -> None:
        """`tensors` are as a BlockPass has them, with NAME.gain for all that is no linear layer's.

        `callables` has each "exact" linear layer, and "experts" as `mix_experts`.
        """
        super().__init__(plan.model, index, tokens)
        self._plan, self._tensors, self._callables = plan, tensors, callables

    def run(self, hidden: Tensor) -> Tensor:
        mixer, *others = self._plan.sublayers
        with torch.autocast("cpu", enabled=False):
            hidden = self.apply(mixer, hidden)
            if (read := self._plan.read) is not None:
                hidden, inputs = hidden[read], self.tokens.layer_inputs
                self.tokens = self.tokens._replace(
                    layer_inputs=None if inputs is None else inputs[read]
                )
            for sublayer in others:
                hidden = self.apply(sublayer, hidden)
            return self.scaled(hidden)

    def _tensors_of(self, *modules: str) -> dict[str, Tensor]:
        return {name: t for name, t in self._tensors.items() if name.partition(".")[0] in modules}

    def apply(self, sublayer: Sublayer, hidden: Tensor) -> Tensor:
        if not sublayer.is_plain:
            return super().apply(sublayer, hidden)
        plan = self._plan._replace(sublayers=(sublayer,), read=None)
        return run_block(plan, hidden, self._tensors_of(*sublayer.modules(self.spec.hidden)))

    def floats(self, name: str, kind: str = "weight") -> Tensor | None:
        return self._tensors.get(f"{name}.{'gain' if kind == 'weight' else kind}")

    def linear(self, name: str, rows: Tensor) -> Tensor:
        if name in self._callables:
            return self._callables[name](rows)
        make = partial(LinearPass, self._plan.work, self._plan.linears[name])
        return run_pass(make, rows.contiguous(), self._tensors_of(name))

    def norm(self, name: str, rows: Tensor) -> Tensor:
        own = {key.partition(".")[2]: tensor for key, tensor in self._tensors_of(name).items()}
        make = partial(NormPass, self._plan.work, self.spec)
        return run_pass(make, rows.contiguous(), own) if own else rows

    def dropout(self, place: str) -> float:
        return (
            float(self._plan.dropouts[place].probability) if place in self._plan.dropouts else 0.0
        )

    def dropped(self, place: str, rows: Tensor) -> Tensor:
        return functional.dropout(rows, self.dropout(place))

    def convolve(self, sublayer: ShortConvolution | DeltaNet, wide: Tensor) -> Tensor:
        taps, bias = self._tensors["taps.gain"], self.floats("taps", "bias")
        return recurrent.convolution(
            self._plan.work, sublayer, self.tokens.starts, wide, taps, bias
        )

    def recur(self, net: DeltaNet, qkv: Tensor, gates: Tensor) -> Tensor:
        return recurrent.delta_rule(self._plan.work, net, self.tokens.starts, qkv, gates)

    def mix_experts(
        self, experts: Experts, rows: Tensor, chosen: Tensor, weights: Tensor
    ) -> Tensor:
        return self._callables["experts"](rows, chosen, weights)
