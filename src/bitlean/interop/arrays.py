"""Converting one array. Every route leads through torch, which can view the others' memory."""

import sys
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

# Neither `from_numpy` nor DLPack takes these, so they cross as integers of the same width.
_LOW_PRECISION = {
    getattr(torch, name): np.dtype(getattr(ml_dtypes, name))
    for name in (
        *("bfloat16", "float8_e4m3fn", "float8_e5m2"),
        *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
    )
}
_TORCH_DTYPE_OF = {numpy_dtype: dtype for dtype, numpy_dtype in _LOW_PRECISION.items()}
_INTEGER_OF_WIDTH = {1: torch.int8, 2: torch.int16}

_EVERYWHERE = {"bool", "uint8", "int8", "int16", "int32", "int64", "complex64", "complex128"}
_EVERYWHERE |= {"float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"}
# Paddle has almost no kernels for the wider unsigned integers, and takes uint16 for bfloat16.
_IN_NUMPY_AND_TORCH = _EVERYWHERE | {"uint16", "uint32", "uint64"}
_IN_NUMPY_AND_TORCH |= {dtype.name for dtype in _TORCH_DTYPE_OF}


def import_paddle() -> Any:
    try:
        import paddle
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}: install bitlean with its paddle extra "
            '(in its checkout, pip install ".[paddle]")'
        ) from error
    return paddle


def is_paddle(value: Any) -> bool:
    # Without the import there can be no such tensor, and it takes seconds.
    return isinstance(value, getattr(sys.modules.get("paddle"), "Tensor", ()))


def dtype_name(array: Any) -> str:
    """The name that NumPy and torch give the dtype."""
    if isinstance(array, Tensor):
        return str(array.dtype).removeprefix("torch.")
    return str(array.dtype.name).lower()


class _Copying:
    """The caller's `copy` argument, and whether a copy has been made on the way."""

    def __init__(self, wanted: bool | None) -> None:
        self._wanted = wanted
        self._made = False

    def because(self, reason: str) -> None:
        if self._wanted is not None and not self._wanted:
            raise ValueError(f"copy=False, but memory cannot be shared as {reason}: allow a copy")
        self._made = True

    def finish(self, tensor: Tensor) -> Tensor:
        return tensor.clone() if self._wanted and not self._made else tensor


def as_torch(array: Any, copy: bool | None) -> Tensor:
    if isinstance(array, Tensor):
        return array.clone() if copy else array
    _check_dtype(array, _IN_NUMPY_AND_TORCH, "torch")
    copying = _Copying(copy)
    return copying.finish(_plain_tensor(array, copying))


def as_numpy(array: Any, copy: bool | None) -> Any:
    if isinstance(array, np.ndarray):
        return array.copy(order="K") if copy else array
    copying = _Copying(copy)
    if isinstance(array, np.generic):
        return _array_of_scalar(array, copying)
    _check_dtype(array, _IN_NUMPY_AND_TORCH, "NumPy")
    tensor = _plain_tensor(array, copying)
    if not tensor.is_cpu:
        copying.because(f"the tensor is on {tensor.device}")
    tensor = copying.finish(tensor.cpu())
    if tensor.dtype not in _LOW_PRECISION:
        return tensor.numpy()
    return (
        tensor.view(_INTEGER_OF_WIDTH[tensor.itemsize]).numpy().view(_LOW_PRECISION[tensor.dtype])
    )


def as_paddle(array: Any, copy: bool | None) -> Any:
    if is_paddle(array):
        return array.clone() if copy else array
    _check_dtype(array, _EVERYWHERE, "Paddle")
    paddle, copying = import_paddle(), _Copying(copy)
    tensor = _plain_tensor(array, copying)
    if not (tensor.is_cpu or (tensor.is_cuda and paddle.is_compiled_with_cuda())):
        copying.because(f"this Paddle cannot reach {tensor.device}")
        tensor = tensor.cpu()
    # Paddle calls a tensor contiguous only if even the strides that lead nowhere are its own.
    if not tensor.numel():
        place = f"gpu:{tensor.device.index}" if tensor.is_cuda else "cpu"
        return paddle.empty(tensor.shape, dtype_name(tensor), device=place)
    if tensor.is_contiguous():
        tensor = tensor.view(-1).view(tensor.shape)
    tensor = copying.finish(tensor)
    if tensor.is_cpu:
        # Memory that NumPy has seen cannot be resized, which would leave Paddle with a freed block.
        tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
    return paddle.from_dlpack(tensor)


def _check_dtype(array: Any, held: set[str], library: str) -> None:
    if (name := dtype_name(array)) not in held:
        raise TypeError(f"{library} cannot hold dtype {name}: cast the array to one that it can")


def _plain_tensor(array: Any, copying: _Copying) -> Tensor:
    """Return a dense, writable torch tensor outside autograd: a view if possible."""
    if is_paddle(array):
        return _from_paddle(array, copying)
    if not isinstance(array, Tensor):
        return _from_numpy(array, copying)
    if array.is_meta:
        raise ValueError("a tensor on the meta device has no values: load it first")
    is_wrapper = type(array).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if array.layout is not torch.strided or array.is_nested or is_wrapper:
        raise TypeError(
            f"only dense tensors convert, not a {type(array).__name__} with layout {array.layout}: "
            "use to_dense(), unbind() or full_tensor() first"
        )
    if array.is_conj() or array.is_neg():
        copying.because("the tensor is a lazily conjugated or negated view")
    return array.detach().resolve_conj().resolve_neg()


def _array_of_scalar(scalar: Any, copying: _Copying) -> Any:
    copying.because("a NumPy scalar has none to share")
    return np.array(scalar)


def _from_numpy(array: Any, copying: _Copying) -> Tensor:
    if isinstance(array, np.generic):
        array = _array_of_scalar(array, copying)
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask: use filled() first")
    dtype = _TORCH_DTYPE_OF.get(np.dtype(array.dtype.type))
    if dtype is not None:
        array = array.view(np.dtype(f"i{array.itemsize}").newbyteorder(array.dtype.byteorder))
    if obstacle := _obstacle_to_sharing(array):
        copying.because(f"the array {obstacle}")
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    # By its string, since NumPy has twin types, such as ulonglong, of which torch knows only one.
    tensor = torch.from_numpy(array.view(array.dtype.str))
    return tensor if dtype is None else tensor.view(dtype)


def _obstacle_to_sharing(array: Any) -> str | None:
    if not array.flags.writeable:
        return "is read-only, and tensors never are"
    if not array.dtype.isnative:
        return "has the other byte order"
    if any(stride < 0 for stride in array.strides):
        return "has a negative stride"
    if not array.flags.aligned or any(stride % array.itemsize for stride in array.strides):
        return "is not aligned to its element size"
    return None


def _from_paddle(array: Any, copying: _Copying) -> Tensor:
    if not array.is_dense():
        raise TypeError(
            "only dense, local Paddle tensors convert: use to_dense() or unshard it first"
        )
    if 0 in array.shape:
        return torch.empty(list(array.shape), dtype=getattr(torch, dtype_name(array)))
    if not array._is_initialized():
        raise ValueError("the Paddle tensor has no values: initialize it first")
    array = array.detach()
    if any(stride < 0 for stride in array.strides):
        copying.because("the tensor has a negative stride")
        array = array.contiguous()
    if not (
        array.place.is_cpu_place() or (array.place.is_gpu_place() and torch.cuda.is_available())
    ):
        copying.because(f"this torch cannot reach {array.place}")
        array = array.cpu()
    return from_dlpack(array)
