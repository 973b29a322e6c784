"""A rank's share of a frozen quantized weight, under FSDP2.

FSDP2 cuts parameters by rows, which not every format can be. So all parts are laid end to end, and
each row stands for an equal run of those bytes. Only the gathered whole has values.
"""

import sys
from typing import Any, Self

import torch
from torch import Tensor

from bitlean.backends.matrix import Matrix
from bitlean.nn.quantized_weight import FUNCTIONS, OPERATORS, QuantizedWeight
from bitlean.numerics.schemes import from_text, to_text
from bitlean.numerics.weight_format import PartSizes

aten = torch.ops.aten
_ALIGNMENT = 16
_Layout = tuple[str, bool]  # a format's text, and Matrix.int8_matmuls


def _places(layout: _Layout) -> tuple[dict[str, tuple[torch.dtype, slice]], int]:
    """Each part's bytes, and how many a row stands for."""
    format, places, end = from_text(layout[0]), {}, 0
    sizes: PartSizes = format.part_sizes() | {"error": (torch.float32, 1)}
    for name, (dtype, count) in sizes.items():
        start = end + -end % _ALIGNMENT
        places[name] = dtype, slice(start, end := start + count * dtype.itemsize)
    return places, -(-end // format.rows)


def _whole(data: Tensor, layout: _Layout, dtype: torch.dtype) -> QuantizedWeight:
    parts = {
        name: data.view(-1)[span].view(kind) for name, (kind, span) in _places(layout)[0].items()
    }
    error, format = parts.pop("error"), from_text(layout[0])
    return QuantizedWeight(Matrix(format, parts, 0, format.rows, layout[1]), dtype, False, error)


class WeightShard(Tensor):
    rows: Tensor  # of bytes
    layout_of_whole: _Layout
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, rows: Tensor, layout: _Layout, dtype: torch.dtype, is_flat: bool = False
    ) -> Self:
        columns = from_text(layout[0]).columns
        shape = (len(rows) * columns,) if is_flat else (len(rows), columns)
        shard: Self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=rows.device)
        shard.rows, shard.layout_of_whole = rows, layout
        return shard

    def __init__(self, *_: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightShard({tuple(self.shape)}, {self.rows.nbytes} bytes)"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["rows"], (self.layout_of_whole, self.dtype, self.ndim == 1)

    @staticmethod
    def __tensor_unflatten__(
        tensors: dict[str, Tensor], context: tuple[Any, ...], *_: Any
    ) -> "WeightShard":
        return WeightShard(tensors["rows"], *context)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise _has_no_values("be saved")

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor], None]:
        return (self.rows,), None

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], _: None, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[QuantizedWeight, tuple[()]] | None:
        """FSDP gathers into the same memory each time, of which the weight's parts are views."""
        return (_whole(gathered[0], self.layout_of_whole, dtype), ()) if out is None else None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        shard, *rest = args
        if not isinstance(shard, cls):
            raise _has_no_values(f"take part in {func.__name__}")
        layout, options = shard.layout_of_whole, kwargs or {}
        if func in (
            aten.detach.default,
            aten.alias.default,
            aten.clone.default,
            aten.slice.Tensor,
        ) and not any(rest[:1]):
            return cls(func(shard.rows, *rest), layout, shard.dtype, shard.ndim == 1)
        if func is aten.view.default and (len(rest[0]) == 1 or tuple(rest[0]) == shard.shape):
            return cls(shard.rows, layout, shard.dtype, len(rest[0]) == 1)
        if func is aten._to_copy.default:
            rows = shard.rows.to(options.get("device", shard.device))
            return cls(rows, layout, options.get("dtype") or shard.dtype, shard.ndim == 1)
        if func is aten.copy_.default and isinstance(source := rest[0], cls | QuantizedWeight):
            is_whole = isinstance(source, QuantizedWeight)
            shard.rows.copy_(_rows_of(rest[0], layout) if is_whole else rest[0].rows)
            return shard
        if func.name() == "_c10d_functional::all_gather_into_tensor":  # for a full state_dict
            gathered = torch.ops._c10d_functional.wait_tensor(func(shard.rows, *rest))
            return _whole(gathered, layout, shard.dtype).dequantize()
        raise _has_no_values(f"take part in {func.__name__}")


def _has_no_values(action: str) -> RuntimeError:
    return RuntimeError(
        f"a shard of a quantized weight cannot {action}. Save only what is trained, as "
        "StateDictOptions(ignore_frozen_params=True) does, or give fully_shard such weights as "
        "ignored_params"
    )


def _rows_of(view: QuantizedWeight, layout: _Layout) -> Tensor:
    (format, parts, first, count, _), (places, size) = view.matrix, _places(layout)
    data = torch.zeros(format.rows * size, dtype=torch.uint8, device=view.device)
    for name, part in (parts | {"error": view.error}).items():
        data[places[name][1]] = part.view(torch.uint8)
    return data.view(format.rows, size)[first : first + count]


def _new_zeros(weight: QuantizedWeight, size: Any = None, *rest: Any, **options: Any) -> Any:
    """FSDP2 has no hook for making a shard: it asks for zeros, and copies its rows into them."""
    if (
        not sys._getframe(2)
        .f_globals.get("__name__", "")
        .startswith("torch.distributed.fsdp._fully_shard")
    ):
        return NotImplemented
    if weight.transposed or size[1] != weight.shape[1] or len(weight) % size[0]:
        raise ValueError(
            f"FSDP2 cannot cut a quantized weight of {tuple(weight.shape)} into equal runs of its "
            "outputs: give it to fully_shard among ignored_params"
        )
    layout = to_text(weight.matrix.format), weight.matrix.int8_matmuls
    rows = torch.zeros((size[0], _places(layout)[1]), dtype=torch.uint8, device=weight.device)
    return WeightShard(rows, layout, weight.dtype)


def _as_strided(
    weight: QuantizedWeight, size: Any, stride: Any, storage_offset: int | None = None
) -> Any:
    is_itself = (tuple(size), tuple(stride), storage_offset or 0) == (
        weight.shape,
        weight.stride(),
        0,
    )
    return weight.like() if is_itself else NotImplemented


FUNCTIONS[Tensor.new_zeros] = _new_zeros
OPERATORS[aten.as_strided.default] = _as_strided
