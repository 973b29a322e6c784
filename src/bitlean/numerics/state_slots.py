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

from bitlean.numerics.blocks import Storage, blocks_of
from bitlean.numerics.rounding import NEAREST, exact_sqrt
from bitlean.numerics.state_codes import BlockCode, LinearCode, LogCode, zero_unstorable

_LEAST_DIVISOR = 2.0**-63
# Both slots list this one tensor as their codes: the first has the high half of each byte.
NIBBLE_PAIRS_KEY = "nibble_pairs"
_NIBBLE_CODES = (LinearCode(4), LogCode(4))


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
        if storage is Storage.NIBBLE_PAIRS:
            specs.append(TensorSpec(NIBBLE_PAIRS_KEY, torch.int8, shape))
        else:
            specs.append(TensorSpec(f"{slot.name}_codes", slot.code.code_dtype, shape))
        specs.append(TensorSpec(f"{slot.name}_grids", slot.code.grid_dtype, grid_shape))
    return specs


def fits_nibbles(slots: Sequence[Slot]) -> bool:
    return [slot.code for slot in slots] == [LinearCode(8), LogCode(8)]


def codes_of(slots: Sequence[Slot], storage: Storage) -> Sequence[BlockCode]:
    return _NIBBLE_CODES if storage is Storage.NIBBLE_PAIRS else [slot.code for slot in slots]


def decode(slots: Sequence[Slot], tensors: Sequence[Tensor], storage: Storage) -> list[Tensor]:
    """Tensors to stored values."""
    if storage is Storage.FLOAT:
        return list(tensors)
    stored, all_codes = [], tensors[::2]
    if storage is Storage.NIBBLE_PAIRS:
        all_codes = [tensors[0] >> 4, tensors[0] & 15]
    for code, codes, grids in zip(codes_of(slots, storage), all_codes, tensors[1::2], strict=True):
        blocks = blocks_of(codes.shape, storage)
        values = code.decode(blocks.split(codes).int(), grids.reshape(-1, 1).int())
        stored.append(blocks.join(values, codes.shape))
    return stored


def encode(
    slots: Sequence[Slot], stored: Sequence[Tensor], storage: Storage, noise: Tensor | None = None
) -> list[Tensor]:
    """Stored values to tensors. Without noise, they round to nearest."""
    if storage is Storage.FLOAT:
        return list(stored)
    tensors = []
    for code, values in zip(codes_of(slots, storage), stored, strict=True):
        blocks = blocks_of(values.shape, storage)
        split = zero_unstorable(blocks.split(values))
        dither = torch.tensor(NEAREST, device=values.device)[None, None]
        grids = code.choose_grids(split, whole_tensor=storage is Storage.TENSORWISE)
        codes = code.encode(split, grids, dither if noise is None else blocks.split(noise))
        tensors.append(blocks.join(codes.to(code.code_dtype), values.shape))
        tensors.append(grids.to(code.grid_dtype).view(blocks.grid_shape))
    if storage is Storage.NIBBLE_PAIRS:
        tensors[0] = tensors[2] = tensors[0] * 16 + tensors[2].to(torch.int8)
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
