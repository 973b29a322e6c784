"""Linear layers that share an input, as one GEMM, with their LoRA adapters."""

from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from bitlean.backends.cpu import abi
from bitlean.backends.cpu import training_abi as jobs
from bitlean.fused.panels import Packed, Panels
from bitlean.fused.workspace import Workspace, address
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.ops.linear import backward_now, linear_now


class Gemms:
    """The three GEMMs of some weights whose rows follow each other, in int8 or in float32.

    It serves one pass: another's may take the buffers of its panels.
    """

    def __init__(
        self, work: Workspace, weights: list[Tensor], panels: Panels, may_keep: bool
    ) -> None:
        self._work, self._weights, self._panels, self._may_keep = work, weights, panels, may_keep
        self.spans = [slice(*ends) for ends in pairwise([0, *accumulate(map(len, weights))])]

    @cached_property
    def _plain(self) -> Packed:
        return self._panels.plain(self._work, self._weights, self._may_keep)

    @cached_property
    def _transposed(self) -> Packed:
        return self._panels.transposed(self._work, self._weights, self._may_keep)

    def forward(self, input: Tensor, bias: Tensor | None, output: Tensor) -> None:
        if self._work.is_int8:
            linear = abi.Linear(self._plain.weight, address(bias))
            self._work.run(
                "packed_gemm", jobs.Gemm(linear, abi.rows_of(input), False, output.data_ptr())
            )
            return
        for span, weight in zip(self.spans, self._weights, strict=True):
            if isinstance(weight, QuantizedWeight):
                output[:, span] = linear_now(input, weight.matrix._replace(int8_matmuls=False))
            else:
                output[:, span].addmm_(input, weight.float().T, beta=0)
        if bias is not None:
            output += bias

    def to_input(self, grad: Tensor, output: Tensor, adds: bool = False) -> None:
        if self._work.is_int8:
            linear = abi.Linear(self._transposed.weight)
            self._work.run(
                "packed_gemm", jobs.Gemm(linear, abi.rows_of(grad), adds, output.data_ptr())
            )
            return
        if not adds:
            output.zero_()
        for span, weight in zip(self.spans, self._weights, strict=True):
            if isinstance(weight, QuantizedWeight):
                output += backward_now(grad[:, span], weight.matrix._replace(int8_matmuls=False))
            else:
                output.addmm_(grad[:, span], weight.float())

    def to_weights(
        self, grad: Tensor, input: Tensor, earlier: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of all the weights, added to any earlier ones, and of the bias."""
        (rows, outputs), inputs, adds = grad.shape, input.shape[1], earlier is not None
        of_weights = self._work.buffers.gradient(outputs, inputs) if earlier is None else earlier
        if not self._work.is_int8:
            return of_weights.addmm_(grad.T, input, beta=adds), grad.sum(0)
        of_bias = grad.new_empty(outputs)
        sizes, results = (rows, outputs, inputs, adds), (of_weights.data_ptr(), of_bias.data_ptr())
        self._work.run(
            "gradient_of_weight",
            jobs.WeightGradient(grad.data_ptr(), input.data_ptr(), *sizes, *results),
        )
        return of_weights, of_bias


class Adapter(NamedTuple):
    name: str  # its tensors are that, and ".A" or ".B"
    part: int  # which of the weights it adds to
    scale: float


class AdapterGroup(NamedTuple):
    """Adapters that see the same input, and so share their GEMMs with it."""

    adapters: list[Adapter]
    dropout: jobs.Dropout


class LinearPlan(NamedTuple):
    """Its tensors are NAME.0, NAME.1 and so on, and NAME.bias for all of them."""

    name: str
    parts: int
    groups: list[AdapterGroup]
    panels: Panels
    may_keep: bool


class Linear:
    """One in a pass, forward or backward. `tensors` gains what forward keeps."""

    def __init__(self, work: Workspace, plan: LinearPlan, tensors: dict[str, Tensor]) -> None:
        self._work, self._plan, self._tensors = work, plan, tensors
        self._names = [f"{plan.name}.{part}" for part in range(plan.parts)]
        self._gemms = Gemms(
            work, [tensors[name] for name in self._names], plan.panels, plan.may_keep
        )
        self.outputs, self.inputs = self._gemms.spans[-1].stop, tensors[self._names[0]].shape[1]
        self._low_grads: list[Tensor] = []

    def forward(self, input: Tensor, output: Tensor) -> Tensor:
        self._gemms.forward(input, self._tensors.get(f"{self._plan.name}.bias"), output)
        for index, group in enumerate(self._plan.groups):
            low = self._dropped(input, group) @ self._downs(group).T
            self._tensors[f"{self._plan.name}.low.{index}"] = low
            for adapter, some in zip(group.adapters, low.split(self._ranks(group), 1), strict=True):
                output[:, self._gemms.spans[adapter.part]].addmm_(
                    some, self._up(adapter).T, alpha=adapter.scale
                )
        return output

    def to_input(self, grad: Tensor, output: Tensor, adds: bool = False) -> Tensor:
        """Comes before `to_parameters`."""
        self._gemms.to_input(grad, output, adds)
        for group in self._plan.groups:
            lows = [
                (grad[:, self._gemms.spans[a.part]] @ self._up(a)).mul_(a.scale)
                for a in group.adapters
            ]
            self._low_grads.append(low := torch.cat(lows, 1))
            if group.dropout.probability:
                term = torch.mm(low, self._downs(group), out=self._room_to_drop(output))
                self._work.copy(term, output, group.dropout, adds=True)
            else:
                output.addmm_(low, self._downs(group))
        return output

    def needs_input(self, wanted: set[str]) -> bool:
        return bool(self._plan.groups) or not wanted.isdisjoint(self._names)

    def to_parameters(self, grad: Tensor, input: Tensor, wanted: set[str]) -> dict[str, Tensor]:
        grads, bias = {}, f"{self._plan.name}.bias"
        if not wanted.isdisjoint(self._names):
            of_weights, grads[bias] = self._gemms.to_weights(grad, input)
            grads |= {
                n: of_weights[span] for n, span in zip(self._names, self._gemms.spans, strict=True)
            }
        elif bias in wanted:
            grads[bias] = grad.sum(0)
        for index, group in enumerate(self._plan.groups):
            of_downs = (self._low_grads[index].T @ self._dropped(input, group)).split(
                self._ranks(group)
            )
            lows = self._tensors[f"{self._plan.name}.low.{index}"].split(self._ranks(group), 1)
            for adapter, low, of_down in zip(group.adapters, lows, of_downs, strict=True):
                of_up = (low.T @ grad[:, self._gemms.spans[adapter.part]]).mul_(adapter.scale).T
                grads |= {f"{adapter.name}.A": of_down, f"{adapter.name}.B": of_up}
        return grads

    def _up(self, adapter: Adapter) -> Tensor:
        return self._tensors[f"{adapter.name}.B"]

    def _ranks(self, group: AdapterGroup) -> list[int]:
        return [self._up(adapter).shape[1] for adapter in group.adapters]

    def _downs(self, group: AdapterGroup) -> Tensor:
        return torch.cat([self._tensors[f"{adapter.name}.A"] for adapter in group.adapters])

    def _room_to_drop(self, like: Tensor) -> Tensor:
        return self._work.buffers.floats("dropped", *like.shape)

    def _dropped(self, input: Tensor, group: AdapterGroup) -> Tensor:
        if not group.dropout.probability:
            return input
        return self._work.copy(input, self._room_to_drop(input), group.dropout)
