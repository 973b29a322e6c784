"""The encoder on padded tensors, as transformers' models take and give them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bitlean.engine.batching import Numbers, positions_of
from bitlean.engine.model import Model
from bitlean.formats.floats import as_numpy
from bitlean.text.tokenizer import Sequence
from bitlean.torch_edge import torch_side

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Output:
    """Has what the model's head gives, in float32, with zeros at padding."""

    last_hidden_state: "Tensor | None" = None
    logits: "Tensor | None" = None
    start_logits: "Tensor | None" = None
    end_logits: "Tensor | None" = None


def _as_numbers(name: str, given: Any, like: Numbers | None = None) -> Numbers:
    try:
        array = as_numpy(given)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length: pad them") from None
    if (
        array.size
        and array.dtype.kind not in "iub"
        and not (name == "attention_mask" and array.dtype.kind == "f")
    ):
        raise TypeError(
            f"{name} must be whole numbers, not {array.dtype}: for texts, use embed or another task"
        )
    if array.ndim != 2 or (like is not None and array.shape != like.shape):
        wanted = "[batch, length]" if like is None else like.shape
        raise ValueError(f"{name} must have the shape {wanted}, not {array.shape}")
    if name == "attention_mask" and not np.isin(array, (0, 1)).all():
        raise ValueError("attention_mask must be 1 for tokens and 0 for padding")
    return array.astype(np.int64)


def run_padded(
    model: Model, head: str | None, width: int, input_ids: Any, mask: Any, types: Any
) -> Output:
    """`width` is that of a row of the output."""
    torch = torch_side("a call that returns a Tensor")
    ids = _as_numbers("input_ids", input_ids)
    mask = np.ones_like(ids) if mask is None else _as_numbers("attention_mask", mask, ids)
    types = np.zeros_like(ids) if types is None else _as_numbers("token_type_ids", types, ids)
    count, length = ids.shape
    positions = positions_of(model.spec, ids.flatten(), np.arange(count + 1) * length).reshape(
        ids.shape
    )
    is_token = mask == 1
    has_gaps = (np.diff(mask, prepend=0) == 1).sum(axis=1).max(initial=0) > 1
    if has_gaps and model.spec.depends_on_distance:
        raise ValueError(
            "this model's attention depends on distances, which padding between tokens would "
            "change: pad only at the ends"
        )
    rows = np.flatnonzero(is_token.any(axis=1))
    sequences = (
        Sequence(*(a[row][is_token[row]].tolist() for a in (ids, types, positions))) for row in rows
    )

    if head == "sequence":
        values = np.zeros((count, width), np.float32)
        for row, logits in zip(rows, model.sequence_logits(sequences), strict=True):
            values[row] = logits
    else:
        values = np.zeros((count, length, width), np.float32)
        for row, outputs in zip(rows, model.token_outputs(sequences), strict=True):
            values[row, is_token[row]] = outputs
    result = torch.as_tensor(values, like=input_ids)
    if head == "answer":
        return Output(logits=result, start_logits=result[..., 0], end_logits=result[..., 1])
    return Output(logits=result) if head else Output(last_hidden_state=result)
