"""Arithmetic over sequences of tensors: a plain loop's results, by the fastest route."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active

_Binary = Callable[[Any, Any], Any]
_SINGLE_OPERANDS = (Tensor, float, int, complex, torch.SymInt, torch.SymFloat)
# For these, a number and a 0-d tensor of the same dtype give the same bits.
_WIDE_FLOATS = (torch.float32, torch.float64)


@dataclass(frozen=True, slots=True)
class Operation:
    apply: _Binary
    foreach: _Binary | None = None
    # Whether a number on that side may be made a tensor once for all items.
    wraps_right: bool = False
    wraps_left: bool = False


ADD = Operation(operator.add, torch._foreach_add, wraps_right=True, wraps_left=True)
SUBTRACT = Operation(operator.sub, torch._foreach_sub, wraps_right=True, wraps_left=True)
MULTIPLY = Operation(operator.mul, torch._foreach_mul, wraps_right=True, wraps_left=True)
DIVIDE = Operation(operator.truediv, torch._foreach_div, wraps_right=True)
FLOOR_DIVIDE = Operation(operator.floordiv)
POWER = Operation(torch.pow, torch._foreach_pow)


def with_number(
    operation: Operation, items: Sequence[Tensor], number: float, reflected: bool
) -> Sequence[Tensor]:
    first, apply = items[0], operation.apply
    operand: Any = number
    if (
        (operation.wraps_left if reflected else operation.wraps_right)
        and first.dtype in _WIDE_FLOATS
        and first.is_cpu
        and not torch.compiler.is_compiling()  # it would compile again for each number
        and -1e38 < number < 1e38
    ):
        # torch would do this for each item, at twice the cost of a small item's arithmetic.
        operand = torch.scalar_tensor(number, dtype=first.dtype, device="cpu")
    elif operation.foreach and not reflected and foreach_serves(items):
        results: Sequence[Tensor] = operation.foreach(items, number)
        return results
    if reflected:
        return [apply(operand, item) for item in items]
    return [apply(item, operand) for item in items]


def pairwise(
    operation: Operation, left: Sequence[Any], right: Sequence[Any], alike: bool
) -> Sequence[Tensor]:
    """`alike` says that each side's values are all of one kind."""
    try:
        if alike and operation.foreach and foreach_serves(left) and foreach_serves(right):
            results: Sequence[Tensor] = operation.foreach(left, right)
            return results
        return tuple(map(operation.apply, left, right))
    except RuntimeError:
        _check_broadcasting(left, right)
        raise


def foreach_serves(values: Sequence[Any]) -> bool:
    return (
        # On a CPU it only spares Python's share, and its checks eat that up for a few items.
        (len(values) > 8 or not getattr(values[0], "is_cpu", True))
        # Tensor subclasses and vmap may not know it.
        and type(values[0]) is Tensor
        and not _are_functorch_transforms_active()
        # With gradients it would tie all items to one node, which the first backward pass frees.
        and not (
            torch.is_grad_enabled()
            and (values[0].requires_grad or any([v.requires_grad for v in values]))
        )
    )


def operands_for(count: int, other: Any) -> Sequence[Any] | None:
    """Return one operand per item, or None if `other` is of no type that we take."""
    if isinstance(other, (list, tuple)):
        operands: Sequence[Any] = [_single_operand(value) for value in other]
    elif isinstance(other, Tensor) and (other.ndim > 1 or other.numel() != 1):
        operands = other.unbind()
    else:
        operand = _single_operand(other)
        return None if operand is None else [operand] * count

    if len(operands) != count:
        raise ValueError(
            f"item {min(len(operands), count)} has no partner: the TensorList has length {count} "
            f"and the other operand {len(operands)}"
        )
    for index, operand in enumerate(operands):
        if operand is None:
            kind = type(other[index]).__name__
            raise TypeError(f"item {index} of the operand is a {kind}, not a tensor or a number")
    return operands


def _single_operand(value: Any) -> Any:
    """Return a tensor or a Python number, or None if the value is neither."""
    if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
        # The compiler holds a NumPy scalar as a tensor already.
        value = torch.as_tensor(value) if torch.compiler.is_compiling() else value.item()
    return value if isinstance(value, _SINGLE_OPERANDS) else None


def _check_broadcasting(left: Sequence[Any], right: Sequence[Any]) -> None:
    for index, pair in enumerate(zip(left, right, strict=True)):
        first, second = (tuple(getattr(value, "shape", ())) for value in pair)
        sizes = zip(first[::-1], second[::-1], strict=False)
        if any(a != b and 1 not in (a, b) for a, b in sizes):
            raise ValueError(
                f"item {index} has shapes {first} and {second}, which do not broadcast"
            ) from None
