"""Between the engine's NumPy arrays and torch's tensors."""

import numpy as np
import torch
from torch import Tensor

from bitlean.backends.matrix import Matrix
from bitlean.formats.floats import Array, dtype_named
from bitlean.formats.quantized import Quantized, Weight
from bitlean.formats.schemes import layout_from_record, to_record
from bitlean.numerics.schemes import format_of


def to_tensor(array: Array) -> Tensor:
    """It shares the array's memory, unless that is read-only, which torch cannot respect."""
    array = array if array.flags.writeable and array.flags.aligned else np.array(array)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: Tensor) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dtype_named("bfloat16"))
    return tensor.numpy()


def to_matrix(matrix: Quantized) -> Matrix:
    parts = {name: to_tensor(part) for name, part in matrix.parts.items()}
    return Matrix.whole(format_of(matrix.layout), parts)


def to_quantized(matrix: Matrix) -> Quantized:
    """Of a whole matrix."""
    parts = {name: to_array(part) for name, part in matrix.parts.items()}
    return Quantized(layout_from_record(to_record(matrix.format)), parts)


def to_torch(weight: Weight) -> Tensor | Matrix:
    return to_matrix(weight) if isinstance(weight, Quantized) else to_tensor(weight)


def to_numpy(weight: Tensor | Matrix) -> Weight:
    return to_quantized(weight) if isinstance(weight, Matrix) else to_array(weight)
