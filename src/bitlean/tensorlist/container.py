"""The TensorList class."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from bitlean.tensorlist import arithmetic
from bitlean.tensorlist.arithmetic import (
    ADD,
    DIVIDE,
    FLOOR_DIVIDE,
    MULTIPLY,
    POWER,
    SUBTRACT,
    Operation,
)
from bitlean.tensorlist.shapes import Shapes, as_shapes, check_ragged_only_in, item_dim_of

_OPERATION_OF_METHOD = {
    "add": ADD,
    "sub": SUBTRACT,
    "mul": MULTIPLY,
    "div": DIVIDE,
    "__floordiv__": FLOOR_DIVIDE,
    "pow": POWER,
}


class TensorList:
    """Tensors of any shapes, with one ndim, dtype and device. Dimension 0 is the list itself.

    In arithmetic, a number or a one-element tensor of at most one dimension applies to every item.
    A list, tuple, TensorList or any other tensor pairs off along its first dimension.
    """

    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operation to us

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = items = tuple(tensors)
        if not items:
            raise ValueError("a TensorList needs at least one tensor, for its dtype and device")
        for index, item in enumerate(items):
            if not isinstance(item, Tensor):
                raise TypeError(f"item {index} is a {type(item).__name__}: make it a torch tensor")
        first = _kind_of(items[0])
        for index, item in enumerate(items):
            if _kind_of(item) != first:
                raise ValueError(
                    f"item {index} has {_described(item)}, but item 0 has {_described(items[0])}: "
                    "all items must agree in these"
                )

    @property
    def dtype(self) -> torch.dtype:
        return self._tensors[0].dtype

    @property
    def device(self) -> torch.device:
        return self._tensors[0].device

    @property
    def ndim(self) -> int:
        return 1 + self._tensors[0].ndim

    @property
    def shapes(self) -> list[torch.Size]:
        return [item.shape for item in self._tensors]

    def size(self, dim: int) -> int:
        if dim not in (0, -self.ndim):
            raise ValueError(
                f"only dimension 0 has one size, not {dim}: use .shapes for the others"
            )
        return len(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._tensors)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> "TensorList": ...
    def __getitem__(self, index: int | slice) -> "Tensor | TensorList":
        try:
            picked: Any = self._tensors[index]
        except (TypeError, IndexError) as error:
            raise type(error)(
                f"a TensorList of {len(self)} items takes a position or a slice, not {index!r}"
            ) from None
        return TensorList(picked) if isinstance(index, slice) else picked

    def __repr__(self) -> str:
        # A pytree function may have put anything in the tensors' places.
        if not all(isinstance(item, Tensor) for item in self._tensors):
            return f"TensorList({list(self._tensors)})"
        shapes = [tuple(shape) for shape in self.shapes]
        return f"TensorList(shapes={shapes}, dtype={self.dtype}, device='{self.device}')"

    def to(self, *args: Any, **kwargs: Any) -> "TensorList":
        """As `Tensor.to`. A TensorList as the argument stands for its dtype and device."""
        if args and isinstance(args[0], TensorList):
            args = (args[0][0], *args[1:])
        return _unchecked([item.to(*args, **kwargs) for item in self._tensors])

    @overload
    def type(self, dtype: None = None) -> str: ...
    @overload
    def type(self, dtype: torch.dtype | str, non_blocking: bool = False) -> "TensorList": ...
    def type(self, dtype: Any = None, non_blocking: bool = False) -> "TensorList | str":
        if dtype is None:
            return self._tensors[0].type()
        return _unchecked([item.type(dtype, non_blocking) for item in self._tensors])

    def type_as(self, other: "Tensor | TensorList") -> "TensorList":
        if not isinstance(other, (Tensor, TensorList)):
            raise TypeError(f"type_as takes a tensor or a TensorList, not {type(other).__name__}")
        return self.to(other)

    def squeeze(self, dim: int) -> "TensorList":
        """Squeeze each item's dimension `dim - 1`, or `dim` if that is negative."""
        item_dim = item_dim_of(dim, self.ndim)
        sizes = [item.shape[item_dim] for item in self._tensors]
        for index, size in enumerate(sizes):
            if (size == 1) != (sizes[0] == 1):
                raise ValueError(
                    f"dimension {dim} has size {size} in item {index} and {sizes[0]} in "
                    "item 0: it can be squeezed only if it is 1 in all"
                )
        return _unchecked([item.squeeze(item_dim) for item in self._tensors])

    def pow(self, exponent: Any) -> "TensorList":
        result: TensorList = self**exponent
        return result

    def __neg__(self) -> "TensorList":
        if arithmetic.foreach_serves(self._tensors):
            return _unchecked(torch._foreach_neg(self._tensors))
        return _unchecked(map(operator.neg, self._tensors))

    def __add__(self, other: Any) -> "TensorList":
        return self._combine(ADD, other)

    def __radd__(self, other: Any) -> "TensorList":
        return self._combine(ADD, other, reflected=True)

    def __sub__(self, other: Any) -> "TensorList":
        return self._combine(SUBTRACT, other)

    def __rsub__(self, other: Any) -> "TensorList":
        return self._combine(SUBTRACT, other, reflected=True)

    def __mul__(self, other: Any) -> "TensorList":
        return self._combine(MULTIPLY, other)

    def __rmul__(self, other: Any) -> "TensorList":
        return self._combine(MULTIPLY, other, reflected=True)

    def __truediv__(self, other: Any) -> "TensorList":
        return self._combine(DIVIDE, other)

    def __rtruediv__(self, other: Any) -> "TensorList":
        return self._combine(DIVIDE, other, reflected=True)

    def __floordiv__(self, other: Any) -> "TensorList":
        return self._combine(FLOOR_DIVIDE, other)

    def __rfloordiv__(self, other: Any) -> "TensorList":
        return self._combine(FLOOR_DIVIDE, other, reflected=True)

    def __pow__(self, other: Any) -> "TensorList":
        return self._combine(POWER, other)

    def __rpow__(self, other: Any) -> "TensorList":
        return self._combine(POWER, other, reflected=True)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # With a tensor on the left, torch.compile never tries the reflected operator.
        operation = _OPERATION_OF_METHOD.get(func.__name__)
        if operation is None or kwargs or len(args) != 2:
            return NotImplemented
        if isinstance(args[0], TensorList):
            return args[0]._combine(operation, args[1])
        return args[1]._combine(operation, args[0], reflected=True)

    def _combine(self, operation: Operation, other: Any, reflected: bool = False) -> "TensorList":
        items, kind = self._tensors, type(other)
        if kind is float or kind is int:
            return _unchecked(arithmetic.with_number(operation, items, other, reflected))
        operands: Sequence[Any] | None
        if kind is TensorList and len(other._tensors) == len(items):
            operands, alike = other._tensors, True
        else:
            other = other._tensors if isinstance(other, TensorList) else other
            operands = arithmetic.operands_for(len(items), other)
            if operands is None:
                return NotImplemented  # type: ignore[no-any-return]
            alike = isinstance(other, Tensor)
        left, right = (operands, items) if reflected else (items, operands)
        results = arithmetic.pairwise(operation, left, right, alike)
        return _unchecked(results) if alike else TensorList(results)

    def to_padded(self, padding_value: float = 0) -> Tensor:
        """Stack the items, each padded at the end of every dimension to the largest size there."""
        largest = [max(sizes) for sizes in zip(*self.shapes, strict=True)]
        padded = []
        for item in self._tensors:
            # Joined rather than written into one tensor, whose backward would copy it per item.
            for dim, size in enumerate(largest):
                if item.shape[dim] < size:
                    gap = (*item.shape[:dim], size - item.shape[dim], *item.shape[dim + 1 :])
                    item = torch.cat([item, item.new_full(gap, padding_value)], dim)
            padded.append(item)
        return torch.stack(padded)

    @staticmethod
    def from_padded(padded: Tensor, shapes: Shapes) -> "TensorList":
        """Return views of `padded`, the inverse of `to_padded`."""
        sizes = as_shapes(shapes)
        if padded.shape[:1] != (len(sizes),):
            raise ValueError(
                f"{len(sizes)} shapes do not fit a batch of shape {tuple(padded.shape)}"
            )
        room = tuple(padded.shape[1:])
        for index, shape in enumerate(sizes):
            if len(shape) != len(room) or any(map(operator.gt, shape, room)):
                raise ValueError(f"item {index} of shape {shape} does not fit into rows of {room}")
        pairs = zip(padded.unbind(), sizes, strict=True)
        return TensorList([row[tuple(slice(size) for size in shape)] for row, shape in pairs])

    def to_packed(self, dim: int | None = None) -> Tensor:
        """Join the items along `dim`, the only one in which they differ; or else flattened."""
        if dim is None:
            return torch.cat([item.reshape(-1) for item in self._tensors])
        item_dim = item_dim_of(dim, self.ndim)
        check_ragged_only_in(item_dim, self.shapes)
        return torch.cat(self._tensors, item_dim)

    @staticmethod
    def from_packed(packed: Tensor, shapes: Shapes, dim: int | None = None) -> "TensorList":
        """Return views of `packed`, the inverse of `to_packed` with the same `dim`."""
        sizes = as_shapes(shapes)
        if dim is None:
            item_dim, lengths = 0, [math.prod(shape) for shape in sizes]
            expected = [sum(lengths)]
        else:
            item_dim = item_dim_of(dim, 1 + len(sizes[0]))
            check_ragged_only_in(item_dim, sizes)
            lengths, expected = [shape[item_dim] for shape in sizes], list(sizes[0])
            expected[item_dim] = sum(lengths)
        if list(packed.shape) != expected:
            raise ValueError(f"these shapes pack into {tuple(expected)}, not {tuple(packed.shape)}")
        pairs = zip(packed.split(lengths, item_dim), sizes, strict=True)
        return TensorList([piece.view(shape) for piece, shape in pairs])

    def to_nested(self) -> Tensor:
        """Return a jagged nested tensor. The items may differ in one dimension only."""
        if self.ndim < 2:
            raise ValueError("a jagged tensor cannot hold scalars: use to_padded()")
        ragged = [len(set(sizes)) > 1 for sizes in zip(*self.shapes, strict=True)]
        dim = 1 + (ragged.index(True) if any(ragged) else 0)
        lengths = [shape[dim - 1] for shape in self.shapes]
        return torch.nested.nested_tensor_from_jagged(
            self.to_packed(dim),
            torch.tensor([0, *lengths], device=self.device).cumsum(0),
            jagged_dim=dim,
            min_seqlen=min(lengths),
            max_seqlen=max(lengths),
        )

    @staticmethod
    def from_nested(nested: Tensor) -> "TensorList":
        """Return views of a nested tensor's items."""
        return TensorList(nested.unbind())


def _kind_of(item: Tensor) -> tuple[int, torch.dtype, torch.device]:
    return item.ndim, item.dtype, item.device


def _described(item: Tensor) -> str:
    return f"ndim {item.ndim}, dtype {item.dtype} and device {item.device}"


def _unchecked(items: Iterable[Any], context: None = None) -> TensorList:
    """For items known to be alike, and for pytree functions, which also pass placeholders."""
    result = object.__new__(TensorList)
    result._tensors = tuple(items)
    return result


pytree.register_pytree_node(
    TensorList,
    lambda tensors: (list(tensors), None),
    _unchecked,
    serialized_type_name="bitlean.TensorList",
    flatten_with_keys_fn=lambda tensors: (
        [(pytree.SequenceKey(index), item) for index, item in enumerate(tensors)],
        None,
    ),
)
