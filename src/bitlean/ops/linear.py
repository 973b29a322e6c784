"""Quantizing a matrix, and multiplying by it, unseen by autograd and tracers."""

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor, is_gradtrackingtensor, is_legacy_batchedtensor
from torch.autograd import forward_ad

from bitlean.backends import gpu
from bitlean.backends.choice import linear_backend
from bitlean.backends.cpu.tensors import DTYPES
from bitlean.backends.matrix import MIN_ROWS_TO_ROUND, Matrix
from bitlean.numerics.grouped_weights import GroupedFormat
from bitlean.numerics.int8_weights import Int8Format
from bitlean.numerics.weight_format import WeightFormat

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
FLOAT_DTYPES = frozenset([*DTYPES, torch.float64])


def is_finite(weight: Tensor) -> bool:
    """As float32, and without a temporary of the weight's size."""
    return weight.is_meta or all(bound.float().isfinite() for bound in weight.detach().aminmax())


def quantize(format: WeightFormat, weight: Tensor) -> Matrix:
    if weight.shape != (format.rows, format.columns) or weight.dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"a float matrix of {format.rows} by {format.columns} is needed, not "
            f"{tuple(weight.shape)} of {weight.dtype}"
        )
    # Tensors made in inference mode could never be loaded into, or saved for a backward pass.
    with torch.inference_mode(False), torch.no_grad():
        if weight.is_meta:
            return Matrix.whole(format, format.empty_parts(weight.device))
        parts = linear_backend(weight, format).quantize(format, weight)
    if isinstance(format, GroupedFormat) and not is_finite(parts["scales"]):
        raise ValueError(
            f"{format.scheme} has float16 scales, which cannot hold a weight of "
            f"{float(weight.detach().abs().max()):.3g}: choose another scheme, such as nf4"
        )
    return Matrix.whole(format, parts)


def check_input(input: Tensor, width: int, device: torch.device) -> None:
    if input.dtype not in FLOAT_DTYPES or input.layout is not torch.strided:
        raise TypeError(
            f"a quantized layer takes dense floats of 16 to 64 bits, not {input.dtype} with layout "
            f"{input.layout}: convert its input"
        )
    if not input.ndim or input.shape[-1] != width:
        raise RuntimeError(
            f"an input of shape {tuple(input.shape)} cannot be multiplied by this quantized "
            f"weight: its last dimension must be {width}"
        )
    if input.device != device:
        raise RuntimeError(
            f"the input is on {input.device} and the quantized weight on "
            f"{device}: move them to one device"
        )


def checked_operands(input: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor | None:
    """Return the bias, in the input's dtype."""
    check_input(input, matrix.format.columns, matrix.parts["codes"].device)
    return checked_bias(input, matrix.rows, bias)


def checked_bias(input: Tensor, rows: int, bias: Tensor | None) -> Tensor | None:
    if bias is None:
        return None
    if bias.shape != (rows,) or bias.device != input.device:
        raise RuntimeError(
            f"the bias must have shape ({rows},) and be on {input.device}, not "
            f"{tuple(bias.shape)} on {bias.device}"
        )
    return bias if bias.dtype is input.dtype else bias.to(input.dtype)


def linear_now(input: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
    bias = checked_operands(input, matrix, bias)
    if not input.numel():
        return input.new_empty((*input.shape[:-1], matrix.rows))
    format = matrix.format
    if type(format) is Int8Format and format.threshold:
        return _linear_with_outliers(input, matrix, format, bias)
    if _rounds(input, matrix) and format.scheme != "int8" and type(format) is not GroupedFormat:
        return linear_backend(input, format).rounded_linear(input, matrix, bias)
    return linear_backend(input, format).linear(input, matrix, bias)


def _rounds(input: Tensor, matrix: Matrix) -> bool:
    return matrix.int8_matmuls and input.numel() >= MIN_ROWS_TO_ROUND * input.shape[-1]


def _linear_with_outliers(
    input: Tensor, matrix: Matrix, format: Int8Format, bias: Tensor | None
) -> Tensor:
    backend, unrounded = (
        linear_backend(input, format),
        matrix._replace(format=format.with_float_inputs()),
    )
    # Finding the columns would wait for the device, which a CUDA graph cannot. So all stay float.
    if not input.is_cpu or gpu.wants_triton(input.device):
        return backend.linear(input, unrounded, bias)
    rows = input.reshape(-1, format.columns)
    (columns,) = (rows.abs() >= format.threshold).any(0).nonzero(as_tuple=True)
    if not len(columns):
        return backend.linear(input, matrix, bias)
    # Picking out a column of a rotated weight costs as much as a row of float input.
    if 2 * len(columns) >= min(len(rows), format.columns):
        return backend.linear(input, unrounded, bias)
    picks = torch.nn.functional.one_hot(columns, format.columns).to(input.dtype)
    output = backend.linear(input.index_fill(-1, columns, 0), matrix, bias)
    output.view(len(rows), -1).addmm_(rows[:, columns], backend.linear(picks, unrounded, None))
    return output


def backward_now(input: Tensor, matrix: Matrix) -> Tensor:
    check_input(input, matrix.rows, matrix.parts["codes"].device)
    if not input.numel():
        return input.new_empty((*input.shape[:-1], matrix.format.columns))
    backend = linear_backend(input, matrix.format)
    product = backend.rounded_backward if _rounds(input, matrix) else backend.linear_backward
    return product(input, matrix)


def in_autocast_dtype(input: Tensor) -> Tensor:
    """What autocast would make of the input of a product."""
    device = "cpu" if input.is_cpu else input.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and input.dtype in DTYPES:
        return input.to(torch.get_autocast_dtype(device))
    return input


def is_traced(*tensors: Tensor) -> bool:
    """Whether anything but autograd must see operations on these, so that kernels cannot be called
    directly."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or tensor.is_meta or is_legacy_batchedtensor(tensor):
            return True
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_transformed(*tensors: Tensor) -> bool:
    """Whether one is batched, has a tangent or is in the hands of torch.func. Our operators have no
    rules for those, and torch would take their tangents for zero."""
    if torch.compiler.is_compiling():
        return False
    for tensor in tensors:
        if is_batchedtensor(tensor) or is_legacy_batchedtensor(tensor):
            return True
        if is_gradtrackingtensor(tensor) or forward_ad.unpack_dual(tensor).tangent is not None:
            return True
    return False
