"""Linear layers that share an input, as one GEMM, with their LoRA adapters."""

from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from bitlean.backends.cpu.tensors import rows_of
from bitlean.fused.panels import Packed, Panels, rows_in
from bitlean.fused.workspace import Workspace, address
from bitlean.native import abi
from bitlean.native import training_abi as jobs
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.ops.linear import backward_now, linear_now


class Gemms:
    """The three GEMMs of some weights whose rows follow each other, in int8 or in float32.

    It serves one pass: another's may take the buffers of its panels.
    """

    def __init__(self, work: Workspace, weights: list[Tensor], panels: Panels) -> None:
        self._work, self._weights, self._panels = work, weights, panels
        self.spans = [slice(*ends) for ends in pairwise([0, *accumulate(map(rows_in, weights))])]

    @cached_property
    def _plain(self) -> Packed:
        return self._panels.plain(self._work, self._weights)

    @cached_property
    def _transposed(self) -> Packed:
        return self._panels.transposed(self._work, self._weights)

    def forward(self, input: Tensor, bias: Tensor | None, output: Tensor) -> None:
        if self._work.is_int8 and not self._work.is_faithful:
            linear = abi.Linear(self._plain.weight, address(bias))
            self._work.run(
                "packed_gemm", jobs.Gemm(linear, rows_of(input), False, output.data_ptr())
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
        """Write the input's gradient into `output`, or add it."""
        if self._work.is_int8:
            linear = abi.Linear(self._transposed.weight)
            self._work.run("packed_gemm", jobs.Gemm(linear, rows_of(grad), adds, output.data_ptr()))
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
    """One LoRA adapter of a LinearPlan."""

    name: str  # its tensors are that, and ".A" or ".B"
    part: int  # which of the weights it adds to
    scale: float
    dropout: jobs.Dropout


class LinearPlan(NamedTuple):
    """Its tensors are NAME.0, NAME.1 and so on, and NAME.bias for all of them."""

    name: str
    parts: int
    inputs: int
    adapters: list[Adapter]
    panels: Panels


class Linear:
    """One in a pass, forward or backward. `tensors` gains what forward keeps."""

    def __init__(self, work: Workspace, plan: LinearPlan, tensors: dict[str, Tensor]) -> None:
        self._work, self._plan, self._tensors = work, plan, tensors
        self._names = [f"{plan.name}.{part}" for part in range(plan.parts)]
        self._gemms = Gemms(work, [tensors[name] for name in self._names], plan.panels)
        self.outputs, self.inputs = self._gemms.spans[-1].stop, plan.inputs
        self._adapters = (jobs.Adapter * len(plan.adapters))(*map(self._described, plan.adapters))

    def forward(self, input: Tensor, output: Tensor) -> Tensor:
        self._gemms.forward(input, self._tensors.get(f"{self._plan.name}.bias"), output)
        if self._adapters:
            self._tensors[f"{self._plan.name}.low"] = self._new_lows("low", len(input))
            self._run_adapters("through_adapters", input, output, False)
        return output

    def to_input(self, grad: Tensor, output: Tensor, adds: bool = False) -> Tensor:
        """Comes before `to_parameters`."""
        self._gemms.to_input(grad, output, adds)
        if self._adapters:
            self._of_lows = self._new_lows("of_low", len(grad))
            self._run_adapters("through_adapters", output, grad, True)
        return output

    def needs_input(self, wanted: set[str]) -> bool:
        return bool(self._adapters) or not wanted.isdisjoint(self._names)

    def to_parameters(self, grad: Tensor, input: Tensor, wanted: set[str]) -> dict[str, Tensor]:
        grads, bias = {}, f"{self._plan.name}.bias"
        if not wanted.isdisjoint(self._names):
            of_weights, grads[bias] = self._gemms.to_weights(grad, input)
            grads |= {
                n: of_weights[span] for n, span in zip(self._names, self._gemms.spans, strict=True)
            }
        elif bias in wanted:
            grads[bias] = grad.sum(0)
        for (name, *_), adapter in zip(self._plan.adapters, self._adapters, strict=True):
            down, up = (torch.empty_like(self._tensors[f"{name}.{side}"]) for side in "AB")
            grads[f"{name}.A"], grads[f"{name}.B"] = down, up
            adapter.of_down, adapter.of_up = down.data_ptr(), up.data_ptr()
        if self._adapters:
            self._share_out("low", self._tensors[f"{self._plan.name}.low"], len(grad))
            self._run_adapters("gradient_of_adapters", input, grad, True)
        return grads

    def _described(self, adapter: Adapter) -> jobs.Adapter:
        down, up = self._tensors[f"{adapter.name}.A"], self._tensors[f"{adapter.name}.B"]
        (outputs, rank), first = up.shape, self._gemms.spans[adapter.part].start
        sizes = rank, first, outputs, rank + -rank % 16
        return jobs.Adapter(*sizes, adapter.scale, adapter.dropout, down.data_ptr(), up.data_ptr())

    def _new_lows(self, field: str, rows: int) -> Tensor:
        """Room for every adapter's low-rank rows, or for their gradients."""
        count = rows * sum(adapter.low_stride for adapter in self._adapters)
        lows = torch.empty(count, dtype=torch.float32, device="cpu")
        self._share_out(field, lows, rows)
        return lows

    def _share_out(self, field: str, lows: Tensor, rows: int) -> None:
        """Point that field of each adapter at its part of `lows`."""
        start = lows.data_ptr()
        for adapter in self._adapters:
            setattr(adapter, field, start)
            start += 4 * rows * adapter.low_stride

    def _run_adapters(self, kernel: str, input: Tensor, output: Tensor, is_backward: bool) -> None:
        sizes = len(self._adapters), input.shape[0], self.inputs, self.outputs, is_backward
        job = jobs.AdapterPass(self._adapters, *sizes, input.data_ptr(), output.data_ptr())
        self._work.run(kernel, job)


class LinearPass:
    """One Linear by itself, for `run_pass`."""

    def __init__(
        self, work: Workspace, plan: LinearPlan, tensors: dict[str, Tensor], keeps: bool
    ) -> None:
        self._linear, self._tensors, self._keeps = Linear(work, plan, tensors), tensors, keeps
        self._kept_dtype = torch.bfloat16 if work.is_int8 else torch.float32
        self.grads: dict[str, Tensor] = {}

    def forward(self, input: Tensor) -> Tensor:
        if self._keeps:
            self._tensors["kept"] = input.to(self._kept_dtype)
        return self._linear.forward(input, input.new_empty(len(input), self._linear.outputs))

    def backward(self, grad: Tensor, wanted: set[str]) -> Tensor:
        of_input = self._linear.to_input(grad, grad.new_empty(len(grad), self._linear.inputs))
        self.grads = self._linear.to_parameters(grad, self._tensors["kept"].float(), wanted)
        return of_input
