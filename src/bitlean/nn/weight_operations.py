"""What torch's functions and operators do with a QuantizedWeight, short of decoding all of it."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import return_and_correct_aliasing

from bitlean.backends.matrix import Matrix
from bitlean.formats.layouts import tiles_of
from bitlean.nn.quantized_weight import (
    FUNCTIONS,
    OPERATORS,
    Handler,
    QuantizedWeight,
    frozen_error,
    sampled_error,
)
from bitlean.ops.frozen_linear import linear, linear_backward
from bitlean.ops.linear import FLOAT_DTYPES, in_autocast_dtype

aten = torch.ops.aten
_Handler = TypeVar("_Handler", bound=Handler)


def _handles(table: dict[Any, Handler], *keys: Any) -> Callable[[_Handler], _Handler]:
    def register(handler: _Handler) -> _Handler:
        table.update(dict.fromkeys(keys, handler))
        return handler

    return register


# Products


def product(input: Tensor, matrix: Matrix, bias: Tensor | None, forward: bool = True) -> Tensor:
    """Return input * matrix^T + bias, or without the transposition unless `forward`."""
    input = in_autocast_dtype(input)
    if input.is_nested:
        rows = [product(item, matrix, bias, forward) for item in input.unbind()]
        return torch.nested.as_nested_tensor(rows, layout=input.layout)
    if not forward:
        output = linear_backward(input, matrix)
        return output if bias is None else output + bias.to(output.dtype)
    return linear(input, matrix, bias)


@_handles(FUNCTIONS, nn.functional.linear)
@_handles(OPERATORS, aten.linear.default)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not isinstance(weight, QuantizedWeight) or isinstance(input, QuantizedWeight):
        return NotImplemented
    return product(input, weight.matrix, bias, not weight.transposed)


@_handles(FUNCTIONS, torch.matmul, Tensor.matmul, Tensor.__matmul__)
@_handles(OPERATORS, aten.mm.default, aten.matmul.default)
def _matmul(input: Tensor, other: Any, **options: Any) -> Any:
    if options or not isinstance(other, QuantizedWeight) or isinstance(input, QuantizedWeight):
        return NotImplemented
    return product(input, other.matrix, None, other.transposed)


@_handles(FUNCTIONS, torch.addmm)
@_handles(OPERATORS, aten.addmm.default)
def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Any:
    if options or not isinstance(mat2, QuantizedWeight) or isinstance(mat1, QuantizedWeight):
        return NotImplemented
    if input.shape == mat2.shape[1:]:
        return product(mat1, mat2.matrix, input, mat2.transposed)
    return input + product(mat1, mat2.matrix, None, mat2.transposed)


@_handles(FUNCTIONS, nn.functional.multi_head_attention_forward)
def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For strided input, torch would expand the weight into a batch, which decodes it."""
    dense = {id(input): input.contiguous() for input in (query, key, value)}
    inputs = (dense[id(query)], dense[id(key)], dense[id(value)])
    return nn.functional.multi_head_attention_forward(*inputs, *args, **kwargs)


@_handles(OPERATORS, aten.embedding.default)
def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Any:
    if not isinstance(weight, QuantizedWeight) or weight.transposed:
        return NotImplemented
    format, parts, first_row, rows = weight.matrix[:4]
    numbers = torch.arange(first_row, first_row + rows, device=indices.device)
    wanted = numbers.index_select(0, indices.flatten())  # refuses what a float table would
    values = format.decode(parts, wanted).to(weight.dtype)
    return values.contiguous().view(*indices.shape, format.columns)


# Views and copies


def _view(operator: Any, make: Handler) -> None:
    def handler(*args: Any, **kwargs: Any) -> Any:
        view = make(*args, **kwargs)
        if view is NotImplemented:
            return view
        return return_and_correct_aliasing(operator, args, kwargs, view)

    OPERATORS[operator] = handler


def _permute(weight: QuantizedWeight, order: list[int]) -> QuantizedWeight:
    swapped = order[0] % 2 == 1
    return QuantizedWeight(weight.matrix, weight.dtype, weight.transposed != swapped, weight.error)


def _slice(
    weight: QuantizedWeight,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Any:
    matrix = weight.matrix
    rows = range(matrix.first_row, matrix.first_row + matrix.rows)[start:end]
    if dim % 2 != weight.transposed or step != 1 or not rows:
        return NotImplemented
    return weight.like(matrix._replace(first_row=rows.start, rows=len(rows)))


def _split(weight: QuantizedWeight, sizes: int | list[int], dim: int = 0) -> Any:
    lengths = [len(piece) for piece in torch.empty(weight.shape[dim], 0).split(sizes)]
    ends = [sum(lengths[: index + 1]) for index in range(len(lengths))]
    views = [_slice(weight, dim, end - size, end) for end, size in zip(ends, lengths, strict=True)]
    return NotImplemented if any(view is NotImplemented for view in views) else views


_view(aten.detach.default, QuantizedWeight.like)
_view(aten.alias.default, QuantizedWeight.like)
_view(aten.t.default, lambda weight: _permute(weight, [1, 0]))
_view(aten.transpose.int, lambda weight, first, second: _permute(weight, [first + second]))
_view(aten.permute.default, _permute)
OPERATORS[aten.slice.Tensor] = _slice
OPERATORS[aten.split.Tensor] = OPERATORS[aten.split_with_sizes.default] = _split


@_handles(OPERATORS, aten.clone.default)
def _clone(weight: QuantizedWeight, memory_format: Any = None) -> Any:
    if weight.transposed and memory_format is torch.contiguous_format:
        return NotImplemented
    return weight.with_tensors(Tensor.clone)


@_handles(OPERATORS, aten._to_copy.default)
def _to_copy(
    weight: QuantizedWeight,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    **_: Any,
) -> Any:
    """Another float dtype only changes the label, so a cast rounds nothing and copies nothing."""
    if dtype is not None and dtype not in FLOAT_DTYPES:
        return NotImplemented
    if dtype not in (None, weight.dtype) and device in (None, weight.device):
        return weight.like(dtype=dtype)
    moved = weight.with_tensors(lambda part: part.to(device, non_blocking=non_blocking, copy=True))
    return moved.like(dtype=dtype)


@_handles(OPERATORS, aten.empty_like.default)
def _empty_like(
    weight: QuantizedWeight,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: Any,
) -> Any:
    """For `Module.to_empty`."""
    if dtype is not None:
        return NotImplemented
    return weight.with_tensors(lambda part: torch.zeros_like(part, device=device))


@_handles(FUNCTIONS, Tensor.share_memory_)
def _share_memory(weight: QuantizedWeight) -> QuantizedWeight:
    for tensor in (*weight.matrix.parts.values(), weight.error):
        tensor.share_memory_()
    return weight


@_handles(FUNCTIONS, Tensor.is_shared)
def _is_shared(weight: QuantizedWeight) -> bool:
    return all(part.is_shared() for part in weight.matrix.parts.values())


# Writing


@_handles(OPERATORS, aten.copy_.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(target, QuantizedWeight):
        return NotImplemented
    format, parts, _, rows, _ = target.matrix
    if rows != format.rows:
        raise frozen_error("some of its rows cannot be replaced")
    if not (
        isinstance(source, QuantizedWeight)
        and (source.matrix.format, source.matrix.rows) == (format, rows)
        and source.transposed == target.transposed
    ):
        floats = source.dequantize() if isinstance(source, QuantizedWeight) else source
        floats = floats if floats.dtype in FLOAT_DTYPES else floats.float()
        floats = floats.expand(target.shape)
        if _has_values(target, floats):
            return target
        source = QuantizedWeight.from_floats(floats, format, target.transposed)
        _warn_if_change_is_lost(target, floats, source)
    for name, part in parts.items():
        part.copy_(source.matrix.parts[name])
    target.error.copy_(source.error)
    return target


def _has_values(weight: QuantizedWeight, floats: Tensor) -> bool:
    """DistributedDataParallel sends a weight round as floats, and an average of equal weights gives
    them back but for the last bits. They must not be rounded again."""
    if weight.is_meta or floats.device != weight.device:
        return False
    matrix, rows = weight.matrix, floats.T if weight.transposed else floats
    return all(
        torch.allclose(
            matrix.format.decode(matrix.parts, matrix.row_numbers(t)).to(rows.dtype),
            rows[t],
            rtol=2**-21,
            atol=0,
        )
        for t in tiles_of(*rows.shape)
    )


def _warn_if_change_is_lost(old: QuantizedWeight, floats: Tensor, new: QuantizedWeight) -> None:
    """Some of PEFT's adapters merge by copying, and cannot be told from any other copy."""
    if old.is_meta or floats.is_meta:
        return
    rows = floats.T if old.transposed else floats
    change = float(sampled_error(old.matrix, rows.to(old.device)))
    if float(new.error) > change / 3 > 0:
        warnings.warn(
            "rounding loses much of this small change to a quantized weight: to merge an adapter, "
            "call bitlean.lora.merge, or bitlean.dequantize(model) first",
            stacklevel=2,
        )


@_handles(OPERATORS, aten._foreach_copy_.default)
def _copy_each(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)


@_handles(OPERATORS, aten.lerp_.Scalar, aten.lerp_.Tensor)
def _lerp(target: Tensor, end: Tensor, weight: Any) -> Any:
    """A moving average of a frozen weight is that weight."""
    if not (isinstance(target, QuantizedWeight) and isinstance(end, QuantizedWeight)):
        return NotImplemented
    ours, theirs = target.matrix, end.matrix
    is_same = (
        (ours.format, ours.first_row, ours.rows) == (theirs.format, theirs.first_row, theirs.rows)
        and target.transposed == end.transposed
        and all(torch.equal(part, theirs.parts[name]) for name, part in ours.parts.items())
    )
    return target if is_same else NotImplemented


@_handles(OPERATORS, aten._foreach_lerp_.Scalar, aten._foreach_lerp_.ScalarList)
@_handles(OPERATORS, aten._foreach_lerp_.List)
def _lerp_each(targets: list[Tensor], ends: list[Tensor], weights: Any) -> None:
    weights = weights if isinstance(weights, list | tuple) else [weights] * len(targets)
    triples = list(zip(targets, ends, weights, strict=True))
    # The frozen ones first, so that a refusal leaves the rest as they were.
    for target, end, weight in sorted(triples, key=lambda t: type(t[0]) is not QuantizedWeight):
        target.lerp_(end, weight)


def _overwrite(operator: Any, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Initializers do not read the old values, so nothing is lost."""
    if not isinstance(weight, QuantizedWeight):
        return NotImplemented
    floats = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
    return _copy(weight, operator(floats, *args, **kwargs))


for _operator in (
    aten.normal_.default,
    aten.uniform_.default,
    aten.fill_.Scalar,
    aten.zero_.default,
):
    OPERATORS[_operator] = partial(_overwrite, _operator)


@_handles(FUNCTIONS, Tensor.__setitem__)
def _set_item(target: Tensor, index: Any, value: Any) -> Any:
    if isinstance(target, QuantizedWeight):
        raise frozen_error("its elements cannot be assigned")
    return NotImplemented


_set_plain_data = Tensor.data.__set__  # type: ignore[attr-defined]


@_handles(FUNCTIONS, _set_plain_data)
def _set_data(target: Tensor, source: Tensor) -> None:
    if not (isinstance(target, QuantizedWeight) and isinstance(source, QuantizedWeight)):
        if isinstance(target, QuantizedWeight) and source.shape != target.shape:
            raise RuntimeError(
                "a quantized weight cannot change its size. Call resize_token_embeddings before "
                "bitlean.quantize or after bitlean.dequantize, or leave out embeddings=True"
            )
        raise frozen_error("it cannot swap .data with a float tensor; weight.copy_(floats) works")
    _set_plain_data(target, source)
    target.hold(source.matrix, source.transposed, source.error)


@_handles(FUNCTIONS, Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _require_grad(weight: QuantizedWeight, requires_grad: bool = True) -> Any:
    if requires_grad:
        raise frozen_error("cannot require gradients")
    return NotImplemented
