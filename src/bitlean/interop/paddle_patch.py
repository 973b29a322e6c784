"""Teaches Paddle's own calls the NumPy types of bfloat16 and fp8."""

import functools
import os
from collections.abc import Callable
from typing import Any, Self

import ml_dtypes
import numpy as np

from bitlean.interop.arrays import as_paddle, dtype_name, import_paddle

_FLAG = "FLAGS_enable_paddlenlp_monkey_patch"
_FP8 = ("float8_e4m3fn", "float8_e5m2")
_TYPES = {name: getattr(ml_dtypes, name) for name in ("bfloat16", *_FP8)}
_ABSENT = object()

# What the patch in force has replaced, as owner, name and earlier value.
_replaced: list[tuple[Any, str, Any]] = []


class PaddlePatch:
    """Leaving its `with` block undoes the patch, unless that was in force before."""

    def __init__(self, applied_now: bool) -> None:
        self._applied_now = applied_now

    def undo(self) -> None:
        """Put Paddle and NumPy back as they were."""
        while _replaced:
            owner, name, earlier = _replaced.pop()
            if earlier is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, earlier)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._applied_now:
            self.undo()


def patch_paddle() -> PaddlePatch:
    """Make Paddle take and give ml_dtypes' bfloat16 and fp8 arrays, and name those types in NumPy.

    It does nothing if it is in force already, or if FLAGS_enable_paddlenlp_monkey_patch is 0.
    """
    if _replaced or os.environ.get(_FLAG, "").lower() in ("0", "false", "no", "off"):
        return PaddlePatch(applied_now=False)
    paddle = import_paddle()
    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        # Behind paddle.to_tensor and paddle.tensor, under whichever name they were imported.
        (paddle.tensor.creation, "_to_tensor_non_static", _to_tensor),
        (paddle.Tensor, "__init__", _init),
        (paddle.Tensor, "set_value", _set_value),
        (paddle.Tensor, "numpy", _numpy),
        (paddle.Tensor, "numel", _numel),
        (paddle.nn.Embedding, "extra_repr", _embedding_repr),
    ]
    # All are looked up before any is set, so a Paddle that lacks one is left as it is.
    changes = [(owner, name, _around(getattr(owner, name), wrap)) for owner, name, wrap in wrappers]
    for owner, name, value in [*changes, *((np, name, kind) for name, kind in _TYPES.items())]:
        _replaced.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)
    return PaddlePatch(applied_now=True)


def _around(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return patched


def _is_low_precision(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.name in _TYPES


def _on_place(array: Any, place: Any) -> Any:
    return as_paddle(np.array(array, order="C"), copy=None)._copy_to(place, True)


def _name_of(dtype: Any) -> str:
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype)
    return "bfloat16" if name == "uint16" else name.lower()


def _to_tensor(
    original: Callable[..., Any],
    data: Any,
    dtype: Any = None,
    place: Any = None,
    stop_gradient: bool = True,
) -> Any:
    target = None if dtype is None else _name_of(dtype)
    if _is_low_precision(data):
        if target is not None and target not in _TYPES:
            return original(np.asarray(data), dtype, place, stop_gradient)
        tensor = _on_place(data, place)
    elif target in _FP8:
        # Paddle would have NumPy cast, which overflows to NaN where its own astype saturates.
        tensor = original(data, None, place, True)
    else:
        return original(data, dtype, place, stop_gradient)
    if target not in (None, dtype_name(tensor)):
        tensor = tensor.astype("float32").astype(target)
    tensor.stop_gradient = stop_gradient
    return tensor


def _init(original: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> None:
    array = args[0] if args else kwargs.get("value")
    if not _is_low_precision(array):
        original(self, *args, **kwargs)
        return
    # Paddle reads the other arguments over a stand-in, and the tensor then takes the real values.
    stand_in = np.zeros(1, np.float32)
    if args:
        original(self, stand_in, *args[1:], **kwargs)
    else:
        original(self, **kwargs | {"value": stand_in})
    shares = kwargs.get("zero_copy", args[3] if len(args) > 3 else False)
    try:
        values = as_paddle(array, copy=False) if shares else _on_place(array, self.place)
    except ValueError as error:
        raise ValueError(str(error).replace("copy=False", "zero_copy=True")) from None
    self.get_tensor()._share_data_with(values.get_tensor())


def _set_value(original: Callable[..., Any], self: Any, value: Any) -> Any:
    return original(self, _on_place(value, self.place) if _is_low_precision(value) else value)


def _numpy(
    original: Callable[..., Any], self: Any, /, *args: Any, bfloat16: bool = False, **kwargs: Any
) -> Any:
    array, name = original(self, *args, **kwargs), dtype_name(self)
    # Paddle's own code expects bfloat16 as uint16, so that changes only on request.
    return array.view(_TYPES[name]) if name in _FP8 or (bfloat16 and name == "bfloat16") else array


def _numel(original: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if dtype_name(self) not in _FP8:
        return original(self, *args, **kwargs)
    return import_paddle().to_tensor(int(self.size), dtype="int64")


def _embedding_repr(original: Callable[..., Any], self: Any) -> str:
    return f"{original(self)}, dtype={dtype_name(self.weight)}"
