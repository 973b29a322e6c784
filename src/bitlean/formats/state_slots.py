"""An optimizer's state for one parameter: which tensors hold it, and how.

State passes through three forms. *Natural* values are the update rule's. *Stored* values are what
the codes stand for: a second moment's root, say. *Tensors* are what is kept: one float32 tensor per
slot, or codes and grids.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bitlean.formats.blocks import Storage, blocks_of
from bitlean.formats.rounding import NEAREST, exact_sqrt
from bitlean.formats.state_codes import BlockCode, zero_unstorable

_LEAST_DIVISOR = 2.0**-63


@dataclass(frozen=True)
class Slot:
    """One value per weight. It is coded as it is, as its root, or over another slot's root."""

    name: str
    code: BlockCode
    root: bool = False
    divisor: int | None = None
    optional: bool = False  # an option can switch it on in mid-run


class TensorSpec(NamedTuple):
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]


def tensor_specs(slots: Sequence[Slot], shape: torch.Size, storage: Storage) -> list[TensorSpec]:
    if storage is Storage.FLOAT:
        return [TensorSpec(slot.name, torch.float32, shape) for slot in slots]
    grid_shape = blocks_of(shape, storage).grid_shape
    specs = []
    for slot in slots:
        specs.append(TensorSpec(f"{slot.name}_codes", slot.code.code_dtype, shape))
        specs.append(TensorSpec(f"{slot.name}_grids", slot.code.grid_dtype, grid_shape))
    return specs


def decode(slots: Sequence[Slot], tensors: Sequence[Tensor], storage: Storage) -> list[Tensor]:
    """Tensors to stored values."""
    if storage is Storage.FLOAT:
        return list(tensors)
    stored = []
    for slot, codes, grids in zip(slots, tensors[::2], tensors[1::2], strict=True):
        blocks = blocks_of(codes.shape, storage)
        values = slot.code.decode(blocks.split(codes).int(), grids.reshape(-1, 1).int())
        stored.append(blocks.join(values, codes.shape))
    return stored


def encode(
    slots: Sequence[Slot], stored: Sequence[Tensor], storage: Storage, noise: Tensor | None = None
) -> list[Tensor]:
    """Stored values to tensors. Without noise, they round to nearest."""
    if storage is Storage.FLOAT:
        return list(stored)
    tensors = []
    for slot, values in zip(slots, stored, strict=True):
        blocks = blocks_of(values.shape, storage)
        split = zero_unstorable(blocks.split(values))
        dither = torch.tensor(NEAREST, device=values.device)[None, None]
        grids = slot.code.choose_grids(split, whole_tensor=storage is Storage.TENSORWISE)
        codes = slot.code.encode(split, grids, dither if noise is None else blocks.split(noise))
        tensors.append(blocks.join(codes.to(slot.code.code_dtype), values.shape))
        tensors.append(grids.to(slot.code.grid_dtype).view(blocks.grid_shape))
    return tensors


def to_natural(slots: Sequence[Slot], stored: Sequence[Tensor], storage: Storage) -> list[Tensor]:
    natural = list(stored)
    if storage is not Storage.FLOAT:
        for index, slot in enumerate(slots):
            if slot.root:
                natural[index] = stored[index] * stored[index]
            elif slot.divisor is not None:
                natural[index] = stored[index] * stored[slot.divisor]
    return natural


def to_stored(slots: Sequence[Slot], natural: Sequence[Tensor], storage: Storage) -> list[Tensor]:
    if storage is Storage.FLOAT:
        return list(natural)
    stored = [exact_sqrt(v) if slot.root else v for slot, v in zip(slots, natural, strict=True)]
    for index, slot in enumerate(slots):
        if slot.divisor is not None:
            stored[index] = natural[index] / stored[slot.divisor].clamp(min=_LEAST_DIVISOR)
    return stored
