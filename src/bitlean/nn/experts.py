"""A block's experts, quantized and frozen, in the place of transformers' module."""

from collections.abc import Callable
from functools import partial
from typing import Self

from torch import Tensor, nn

from bitlean.backends.reference.sublayers import mixed_experts
from bitlean.models.sublayers import Experts
from bitlean.nn.quantized_weight import QuantizedWeight


class FrozenExperts(nn.Module):
    """They pass the gradient on, to their input and to the router's weights. They are not saved."""

    def __init__(self, spec: Experts, tensors: dict[str, Tensor]) -> None:
        """`tensors` has NAME.weight and any NAME.bias for each of the three stacked layers."""
        super().__init__()
        self._spec, self._tensors = spec, tensors

    def forward(
        self, rows: Tensor, chosen: Tensor, weights: Tensor, in_int8: bool = False
    ) -> Tensor:
        """With `in_int8`, an expert that has many tokens multiplies in int8."""
        return mixed_experts(self._spec, partial(self._linear, in_int8), rows, chosen, weights)

    def _linear(self, in_int8: bool, name: str, number: int, rows: Tensor) -> Tensor:
        weight, bias = self._tensors[f"{name}.weight"], self._tensors.get(f"{name}.bias")
        height = len(weight) // self._spec.count
        own = slice(number * height, (number + 1) * height)
        if isinstance(weight, QuantizedWeight):
            weight = weight.like(
                weight.matrix._replace(first_row=own.start, rows=height, int8_matmuls=in_int8)
            )
        else:
            weight = weight[own]
        return nn.functional.linear(rows, weight, None if bias is None else bias[own])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """So that `to` moves them."""
        self._tensors = {name: fn(tensor) for name, tensor in self._tensors.items()}
        return self
