"""Checks on the dimensions and shapes that a TensorList is given."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

Shapes = Sequence[Sequence[int]] | Tensor


def item_dim_of(dim: int, ndim: int) -> int:
    if not -ndim <= dim < ndim:
        raise IndexError(f"dimension {dim} is out of range for a TensorList of ndim {ndim}")
    if dim % ndim == 0:
        raise ValueError(f"dimension {dim} is the list itself: the items' dimensions start at 1")
    return dim % ndim - 1


def as_shapes(shapes: Shapes) -> list[tuple[int, ...]]:
    rows = shapes.tolist() if isinstance(shapes, (Tensor, np.ndarray)) else shapes
    if not rows or not all(isinstance(shape, Sequence) for shape in rows):
        raise ValueError("shapes must hold one whole shape per item, such as [(3, 8), (5, 8)]")
    for index, shape in enumerate(rows):
        if len(shape) != len(rows[0]) or any(size < 0 for size in shape):
            raise ValueError(
                f"item {index} cannot have shape {tuple(shape)} beside {tuple(rows[0])}"
            )
    return [tuple(shape) for shape in rows]


def check_ragged_only_in(item_dim: int, shapes: Sequence[tuple[int, ...]]) -> None:
    others = [shape[:item_dim] + shape[item_dim + 1 :] for shape in shapes]
    for index, rest in enumerate(others):
        if rest != others[0]:
            raise ValueError(
                f"item {index} has shape {tuple(shapes[index])} and item 0 {tuple(shapes[0])}, but "
                f"they may differ only in dimension {item_dim + 1}: use to_padded() or to_packed()"
            )
