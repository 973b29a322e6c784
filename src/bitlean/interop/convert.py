"""The three conversions, over any nesting of containers."""

import copy as copying
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from bitlean.interop import arrays
from bitlean.tensorlist import TensorList


def to_numpy(x: Any, *, copy: bool | None = None) -> Any:
    """Return `x` with every array or tensor in it as a NumPy array, with the same bits.

    bfloat16 and fp8 become the types of ml_dtypes. `copy=None` shares memory where it can, True
    always copies, and False raises ValueError rather than copy.
    """
    return _convert_all(x, arrays.as_numpy, copy)


def to_torch(x: Any, *, copy: bool | None = None) -> Any:
    """Return `x` with every array in it as a torch tensor. `copy` is as in `to_numpy`."""
    return _convert_all(x, arrays.as_torch, copy)


def to_paddle(x: Any, *, copy: bool | None = None) -> Any:
    """Return `x` with every array in it as a Paddle tensor. `copy` is as in `to_numpy`."""
    arrays.import_paddle()
    return _convert_all(x, arrays.as_paddle, copy)


def _is_array(value: Any) -> bool:
    is_scalar = isinstance(value, np.generic) and not isinstance(value, str | bytes)
    return is_scalar or isinstance(value, np.ndarray | torch.Tensor) or arrays.is_paddle(value)


def _mapping_like(original: Any, items: dict[Any, Any]) -> Any:
    # A copy keeps the class, and attributes such as a state_dict's _metadata.
    try:
        mapping = copying.copy(original) if isinstance(original, dict | UserDict) else {}
        for key, item in items.items():
            mapping[key] = item
    except TypeError:  # immutable
        return items
    return mapping


def _convert_all(root: Any, convert: Callable[[Any, bool | None], Any], copy: bool | None) -> Any:
    if copy not in (None, True, False):
        raise TypeError(f"copy must be None, True or False, not {copy!r}")
    is_known = _is_array(root) or isinstance(root, Mapping | list | tuple)
    if not is_known and pytree.tree_is_leaf(root):
        raise TypeError(
            f"cannot convert a {type(root).__name__}: give a NumPy array, a torch or Paddle "
            "tensor, or lists and dicts of them"
        )

    def visit(value: Any, path: str) -> Any:
        if _is_array(value):
            try:
                return convert(value, copy)
            except (TypeError, ValueError) as error:
                if path:
                    raise type(error)(f"at {path}: {error}") from None
                raise
        if isinstance(value, Mapping):
            converted = {key: visit(item, f"{path}[{key!r}]") for key, item in value.items()}
            return _mapping_like(value, converted)
        if isinstance(value, list | tuple | TensorList):
            items = [visit(item, f"{path}[{index}]") for index, item in enumerate(value)]
            if isinstance(value, TensorList):
                return TensorList(items) if convert is arrays.as_torch else items
            return getattr(value, "_make", type(value))(items)
        if pytree.tree_is_leaf(value):
            return value
        return pytree.tree_map(
            lambda child: visit(child, path), value, is_leaf=lambda v: v is not value
        )

    return visit(root, "")
