"""A tensor that looks like a float weight and holds a quantized matrix.

Because the weight does the work, any module can hold one: PEFT's layers, attention modules and
transformers' Conv1D multiply by it as they always do.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from bitlean.backends.arrays import to_matrix
from bitlean.backends.matrix import Matrix
from bitlean.formats.quantized import Quantized
from bitlean.numerics.schemes import from_text, to_text
from bitlean.numerics.weight_format import WeightFormat
from bitlean.ops.linear import is_finite, quantize
from bitlean.ops.linear_shortcut import Shortcut, make_shortcut

Handler = Callable[..., Any]

# nn/weight_operations.py fills these in. A handler may return NotImplemented.
FUNCTIONS: dict[Any, Handler] = {}
OPERATORS: dict[Any, Handler] = {}

_ROWS_SAMPLED_FOR_ERROR = 128


class QuantizedWeight(Tensor):
    """Has the shape of `matrix`, or of its transpose, and any float dtype. It is frozen."""

    matrix: Matrix
    transposed: bool
    error: Tensor  # relative to the floats that it was made from; NaN if they were never seen

    def __new__(cls, matrix: Matrix, dtype: torch.dtype, transposed: bool, error: Tensor) -> Self:
        shape, strides = (matrix.rows, matrix.format.columns), (matrix.format.columns, 1)
        if transposed:
            shape, strides = shape[::-1], strides[::-1]
        # torch cannot make a view of a normal tensor out of an inference tensor.
        with torch.inference_mode(False):
            weight: Self = Tensor._make_wrapper_subclass(
                cls, shape, strides, dtype=dtype, device=matrix.parts["codes"].device
            )
        return weight

    def __init__(self, matrix: Matrix, dtype: torch.dtype, transposed: bool, error: Tensor) -> None:
        self.hold(matrix, transposed, error)

    def hold(self, matrix: Matrix, transposed: bool, error: Tensor) -> None:
        """Take other contents, of the same shape and device."""
        old = self.__dict__.get("matrix")
        for name in old.parts if old else ():
            del self.__dict__[name]
        self.__dict__.update(matrix.parts, matrix=matrix, transposed=transposed, error=error)
        self.__dict__.pop("shortcut", None)

    @cached_property
    def shortcut(self) -> Shortcut:
        return make_shortcut(self.matrix)

    @classmethod
    def from_floats(cls, weight: Tensor, format: WeightFormat, transposed: bool = False) -> Self:
        """With `transposed`, `weight` has a column for each output."""
        floats = weight.detach().T if transposed else weight.detach()
        if not is_finite(floats):
            raise ValueError("a weight with NaN or infinity cannot be quantized: mend it first")
        with torch.inference_mode(False):
            matrix = quantize(format, floats)
            return cls(matrix, weight.dtype, transposed, sampled_error(matrix, floats))

    def like(self, matrix: Matrix | None = None, dtype: torch.dtype | None = None) -> Self:
        """Another tensor on the same memory."""
        return type(self)(matrix or self.matrix, dtype or self.dtype, self.transposed, self.error)

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        parts = {name: change(part) for name, part in self.matrix.parts.items()}
        matrix = self.matrix._replace(parts=parts)
        return type(self)(matrix, self.dtype, self.transposed, change(self.error))

    def as_parameter(self) -> nn.Parameter:
        return nn.Parameter(self, requires_grad=False)

    @property
    def scheme(self) -> str:
        return self.matrix.format.scheme

    @property
    def threshold(self) -> float:
        return float(getattr(self.matrix.format, "threshold", 0.0))

    @property
    def stored_bytes(self) -> int:
        return sum(part.nbytes for part in self.matrix.parts.values())

    def dequantize(self) -> Tensor:
        """Return its values as a new, plain tensor."""
        values = self.matrix.decode(self.dtype)
        return values.T.contiguous() if self.transposed else values

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.scheme}, {tuple(self.shape)}, {self.dtype}, {self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        format, parts, first_row, rows, int8_matmuls = self.matrix
        return [*sorted(parts), "error"], (
            to_text(format),
            first_row,
            rows,
            self.dtype,
            self.transposed,
            int8_matmuls,
        )

    @staticmethod
    def __tensor_unflatten__(
        tensors: dict[str, Tensor], context: tuple[Any, ...], *_: Any
    ) -> "QuantizedWeight":
        text, first_row, rows, dtype, transposed, *options = context  # pickles may have none
        parts = {name: tensor for name, tensor in tensors.items() if name != "error"}
        matrix = Matrix(from_text(text), parts, first_row, rows, *options)
        return QuantizedWeight(matrix, dtype, transposed, tensors["error"])

    def _stable_hash_for_caching(self) -> str:
        return repr(self.__tensor_flatten__()[1]) + str(self.device)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        names, context = self.__tensor_flatten__()
        tensors = {name: getattr(self, name) for name in names}
        return _unpickle, (tensors, context, isinstance(self, nn.Parameter))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.with_tensors(Tensor.clone)
        return copy.as_parameter() if isinstance(self, nn.Parameter) else copy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            result = FUNCTIONS[func](*args, **kwargs) if func in FUNCTIONS else NotImplemented
            if result is NotImplemented:
                result = func(*args, **kwargs)
                # What passes for a view of it is a copy, and a write to that would be lost.
                if type(result) is Tensor and result._is_view() and type(result._base) is cls:
                    return result.as_subclass(_ReadOnly)
            return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        result = OPERATORS[func](*args, **kwargs) if func in OPERATORS else NotImplemented
        if result is NotImplemented:
            # In inference mode, composite operators such as `to` and `chunk` arrive whole.
            result = func.decompose(*args, **kwargs)
        return _on_floats(func, args, kwargs) if result is NotImplemented else result


class _ReadOnly(Tensor):
    """Decoded values, and views of them."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("tensor")
        writes = name in ("__setitem__", "__ipow__") or (name[-1:] == "_" and name[:1] != "_")
        if (writes and type(first) is cls) or type(kwargs.get("out")) is cls:
            raise frozen_error("a part of it cannot be written to")
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            is_alias = (
                type(result) is Tensor
                and type(first) is cls
                and _memory_of(result) == _memory_of(first)
            )
            return result.as_subclass(cls) if is_alias else result


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else 0


def frozen_error(action: str) -> RuntimeError:
    return RuntimeError(
        f"a quantized weight is frozen, and {action}. To merge an adapter, call "
        "bitlean.lora.merge. To train or edit it, call bitlean.dequantize(model) first, or keep "
        "its layer in float with skip=[...]"
    )


def _on_floats(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Any other operator reads the decoded values."""
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
    for argument in func._schema.arguments:
        if argument.alias_info and argument.alias_info.is_write:
            written = torch.utils._pytree.tree_leaves((given | kwargs).get(argument.name))
            if any(isinstance(tensor, QuantizedWeight) for tensor in written):
                raise frozen_error(f"rounding would lose what {func.__name__} does to it")
    args, kwargs = torch.utils._pytree.tree_map_only(
        QuantizedWeight, QuantizedWeight.dequantize, (args, kwargs)
    )
    return func(*args, **kwargs)


def _unpickle(tensors: dict[str, Tensor], context: tuple[Any, ...], is_parameter: bool) -> Tensor:
    weight = QuantizedWeight.__tensor_unflatten__(tensors, context)
    weight.matrix.format.check_sizes(weight.matrix.parts)
    return weight.as_parameter() if is_parameter else weight


def unknown_error(device: torch.device) -> Tensor:
    return torch.full((1,), math.nan, dtype=torch.float32, device=device)


def sampled_error(matrix: Matrix, floats: Tensor) -> Tensor:
    if floats.is_meta:
        return unknown_error(floats.device)
    step = -(-matrix.rows // _ROWS_SAMPLED_FOR_ERROR)
    rows = torch.arange(0, matrix.rows, step, device=floats.device)
    exact = floats[rows].float()
    error = (matrix.format.decode(matrix.parts, rows) - exact).norm() / exact.norm()
    return cast(Tensor, error).nan_to_num(0.0).view(1)


def frozen_weight(matrix: Quantized) -> QuantizedWeight:
    """One of the engine's matrices as a float32 weight on the CPU, over the same memory."""
    error = unknown_error(torch.device("cpu"))
    return QuantizedWeight(to_matrix(matrix), torch.float32, False, error)
