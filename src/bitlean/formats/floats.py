"""NumPy arrays of the floats that checkpoints hold."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float32]

# Those that the kernels read, numbered as in api.h.
KERNEL_DTYPES = ("float32", "bfloat16", "float16")
FLOAT_DTYPES = (*KERNEL_DTYPES, "float64")
_INFINITY_BITS = {"float32": 0x7F800000, "bfloat16": 0x7F80, "float16": 0x7C00}
_LINE = 64


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16" or name.startswith("float8"):
        import ml_dtypes  # slow to import, and many models need none of its types

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return dtype
    return np.dtype(name)


def as_numpy(values: Any) -> Array:
    """Of lists, of an array, or of a tensor on any device."""
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def is_finite(array: Array) -> bool:
    """As float32. It looks at the bits, since NumPy is slow on 16-bit floats."""
    if array.dtype.name not in _INFINITY_BITS:
        return is_finite(converted(array, "float32"))
    size, infinity = array.itemsize, _INFINITY_BITS[array.dtype.name]
    positive, negative = (int(array.view(f"{kind}{size}").max(initial=0)) for kind in "iu")
    return positive < infinity and negative < infinity + 2 ** (8 * size - 1)


def converted(array: Array, dtype: str) -> Array:
    """What is too large becomes infinite. It is `array` itself, if that has the dtype."""
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype_named(dtype), copy=False)


def log_in_float32(values: Array) -> Floats:
    """Rounded where torch rounds, and to the same bits on every CPU."""
    return np.asarray(np.log(values.astype(np.float32), dtype=np.float64), np.float32)


def aligned_zeros(size: int) -> NDArray[np.uint8]:
    """Bytes that start a cache line. They take no memory until they are written."""
    room = np.zeros(size + _LINE, np.uint8)
    first = -room.ctypes.data % _LINE
    return room[first : first + size]
