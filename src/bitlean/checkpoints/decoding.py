"""The floats that a stored weight stands for."""

import numpy as np

from bitlean.formats.floats import Array
from bitlean.formats.quantized import Quantized, Weight
from bitlean.native import matrices
from bitlean.native.library import kernels_in_use
from bitlean.torch_edge import torch_side


def as_array(weight: Weight, threads: int | None = None) -> Array:
    """An array stays as it is, in its own dtype."""
    if not isinstance(weight, Quantized):
        return weight
    if (kernels := kernels_in_use()).library:
        return matrices.dequantize(kernels, threads, weight)
    return np.asarray(torch_side(f"since {kernels.reason}, the engine").dequantize(weight))
