"""A pass over named tensors, with a backward pass of its own, as an autograd Function."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bitlean.nn.quantized_weight import QuantizedWeight


class Pass(Protocol):
    """Is made from the tensors, and from whether to keep anything. Forward, it adds what it keeps
    to the tensors. Backward, another one finds that there."""

    grads: dict[str, Tensor]  # of the tensors, after `backward`

    def forward(self, input: Tensor, /) -> Tensor: ...

    def backward(self, grad: Tensor, wanted: set[str], /) -> Tensor:
        """Return the input's gradient. `wanted` names the tensors that need one."""


Maker = Callable[[dict[str, Tensor], bool], Pass]


def run_pass(make: Maker, input: Tensor, tensors: dict[str, Tensor]) -> Tensor:
    if torch.is_grad_enabled() and any(t.requires_grad for t in (input, *tensors.values())):
        output: Tensor = _Function.apply(make, list(tensors), input, *tensors.values())
        return output
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return make(dict(tensors), False).forward(input)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, make: Maker, names: list[str], input: Tensor, *values: Tensor) -> Tensor:
        tensors = dict(zip(names, values, strict=True))
        with torch.autocast("cpu", enabled=False):
            output = make(tensors, True).forward(input)
        ctx.frozen = {n: tensors.pop(n) for n in names if isinstance(tensors[n], QuantizedWeight)}
        ctx.make, ctx.names, ctx.saved_names = make, names, list(tensors)
        ctx.save_for_backward(*tensors.values())
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True)) | ctx.frozen
        wanted = {n for n, needs in zip(ctx.names, ctx.needs_input_grad[3:], strict=True) if needs}
        backward = ctx.make(tensors, False)
        with torch.autocast("cpu", enabled=False):
            of_input = backward.backward(grad.contiguous(), wanted)
        return (
            None,
            None,
            of_input,
            *(backward.grads[n] if n in wanted else None for n in ctx.names),
        )
