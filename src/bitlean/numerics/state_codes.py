"""The three block codes of optimizer state.

Each block has a grid, chosen afresh at every step from the block's values. Every grid's spacing is
a power of two, so grids nest: a value that no longer changes may be rounded when its grid coarsens,
but stays within one step of the coarsest grid that it has met.

Values arrive as float32 [blocks, size], grids as int32 [blocks, 1], noise as 32 bits per value.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from bitlean.numerics.rounding import bits_of, from_bits

_OCTAVE = 1 << 23  # what doubling adds to a float's bit pattern
_TOO_LARGE = 2.0**120


class BlockCode(Protocol):
    @property
    def bits(self) -> int: ...
    @property
    def code_dtype(self) -> torch.dtype: ...
    @property
    def grid_dtype(self) -> torch.dtype: ...
    def choose_grids(self, values: Tensor, whole_tensor: bool) -> Tensor: ...
    def encode(self, values: Tensor, grids: Tensor, noise: Tensor) -> Tensor: ...
    def decode(self, codes: Tensor, grids: Tensor) -> Tensor: ...


def zero_unstorable(values: Tensor) -> Tensor:
    """Keep an element that is lost to NaN or overflow from setting its neighbours' grid."""
    return torch.where(values.abs() < _TOO_LARGE, values, 0.0)


def _greatest_bits(values: Tensor) -> Tensor:
    return bits_of(values.abs()).amax(dim=1, keepdim=True)


@dataclass(frozen=True)
class LinearCode:
    """For bounded values: value = code * 2 ** (grid - 127), with |code| at most 127 or 7."""

    bits: int = 8
    code_dtype = torch.int8
    grid_dtype = torch.uint8

    def choose_grids(self, values: Tensor, whole_tensor: bool) -> Tensor:
        # The least power of two at which the top code reaches 2 ** -34 and the greatest magnitude.
        carry = (1 << 25 - self.bits) - 1
        return ((_greatest_bits(values) + carry) >> 23).clamp(min=93) - (self.bits - 2)

    def encode(self, values: Tensor, grids: Tensor, noise: Tensor) -> Tensor:
        fixed_point = (values * from_bits((254 + 16 - grids) * _OCTAVE)).to(torch.int32)
        return (fixed_point + (noise & 0xFFFF)) >> 16

    def decode(self, codes: Tensor, grids: Tensor) -> Tensor:
        return codes.float() * from_bits(grids * _OCTAVE)


@dataclass(frozen=True)
class LogCode:
    """For magnitudes: codes are evenly spaced bit patterns, so the error is relative.

    grid = top << 3 | refinement. The greatest code (255, or 32767 at 16 bits) has the bit pattern
    top << 20, and the codes span 32 >> refinement octaves. Code 0 is zero; other values below the
    span are raised to code 1. At 4 bits the greatest code is 15, a power of two, and the codes are
    1 >> refinement octaves apart.
    """

    bits: int
    grid_dtype = torch.int16

    @property
    def code_dtype(self) -> torch.dtype:
        return torch.int16 if self.bits == 16 else torch.uint8

    @property
    def _top_code(self) -> int:
        return 15 if self.bits == 4 else torch.iinfo(self.code_dtype).max

    @property
    def _coarsest_shift(self) -> int:
        return {4: 23, 8: 20, 16: 13}[self.bits]

    def choose_grids(self, values: Tensor, whole_tensor: bool) -> Tensor:
        high = _greatest_bits(values)
        low = torch.where(values == 0, high, bits_of(values)).amin(dim=1, keepdim=True)
        unit = 1 << max(self._coarsest_shift, 20)  # or the grids would not nest
        top = ((high + unit - 1 & -unit) >> 20).clamp(min=256)
        grids = top << 3
        for refinement in range(1, 8):
            grids += (top << 20) - low <= (self._top_code - 1) << self._coarsest_shift - refinement
        return grids

    def _shift_and_origin(self, grids: Tensor) -> tuple[Tensor, Tensor]:
        shift = self._coarsest_shift - (grids & 7)
        return shift, (grids >> 3 << 20) - (self._top_code << shift)

    def encode(self, values: Tensor, grids: Tensor, noise: Tensor) -> Tensor:
        shift, origin = self._shift_and_origin(grids)
        codes = (bits_of(values) + (noise >> (32 - shift)) - origin) >> shift
        return torch.where(values == 0, 0, codes.clamp(min=1))

    def decode(self, codes: Tensor, grids: Tensor) -> Tensor:
        shift, origin = self._shift_and_origin(grids)
        return from_bits(torch.where(codes == 0, 0, (codes << shift) + origin))


@dataclass(frozen=True)
class MinifloatCode:
    """For signed values of any size: small floats with subnormals and an exponent bias per block.

    grid = exponent << 1 | wide, where 2 ** (exponent - 127) is the least normal value. A code is
    the small float's bit pattern, negated for a negative value. It has 4 exponent bits, or 5 if
    wide: that is for blocks in which an outlier would make most other values subnormal.
    """

    bits: int
    grid_dtype = torch.int16

    @property
    def code_dtype(self) -> torch.dtype:
        return torch.int8 if self.bits == 8 else torch.int16

    @property
    def _narrow_shift(self) -> int:
        return 28 - self.bits

    def _grids(self, high: Tensor, wide: int) -> Tensor:
        reach = (torch.iinfo(self.code_dtype).max << self._narrow_shift + wide) - _OCTAVE
        return ((high - reach + _OCTAVE - 1) >> 23).clamp(min=27) << 1 | wide

    def choose_grids(self, values: Tensor, whole_tensor: bool) -> Tensor:
        high = _greatest_bits(values)
        narrow, wide = self._grids(high, 0), self._grids(high, 1)
        if whole_tensor:
            return wide
        normal = (values.abs() >= self._shift_and_least_normal(narrow)[1]).sum(dim=1, keepdim=True)
        return torch.where(2 * normal < (values != 0).sum(dim=1, keepdim=True), wide, narrow)

    def _shift_and_least_normal(self, grids: Tensor) -> tuple[Tensor, Tensor]:
        return self._narrow_shift + (grids & 1), from_bits((grids >> 1) * _OCTAVE)

    def encode(self, values: Tensor, grids: Tensor, noise: Tensor) -> Tensor:
        shift, least_normal = self._shift_and_least_normal(grids)
        # Subnormal values are lifted into the first octave, and the others doubled to make room.
        lifted = values.abs() + torch.maximum(values.abs(), least_normal)
        codes = (bits_of(lifted) - bits_of(least_normal) + (noise >> (32 - shift))) >> shift
        return torch.where(values < 0, -codes, codes)

    def decode(self, codes: Tensor, grids: Tensor) -> Tensor:
        shift, least_normal = self._shift_and_least_normal(grids)
        lifted = from_bits((codes.abs() << shift) + bits_of(least_normal))
        magnitudes = torch.minimum(lifted - least_normal, lifted * 0.5)
        return torch.where(codes < 0, -magnitudes, magnitudes)
