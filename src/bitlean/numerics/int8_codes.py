"""Rounding floats to int8 so that no sum of products overflows 16 bits.

Without VNNI, x86 multiplies bytes quickly only into 16-bit lanes. Of every 32 columns, one lane
sums the 16 products of columns 0, 1, 4, 5, 8, 9..., and another the rest. The sum of a run is
at most the product of its two factors' norms, so bounding those keeps it exact. The instruction
also saturates on a pair of neighbours, one factor being a weight plus 128; inputs whose pairs sum
to at most 128 prevent that. Stored weights keep the bound on every CPU.
"""

import math

import torch
from torch import Tensor

from bitlean.formats.layouts import GROUP

INPUT_BLOCK = 128  # the columns of an input row that share a scale

_ROUNDING_MARGIN = 2  # the most that rounding adds to a run's norm


def greatest_run_norms(values: Tensor) -> Tensor:
    """Per row, as a column."""
    squares: Tensor = values.square().unflatten(-1, (-1, GROUP))
    for half in (16, 8, 4):
        squares = squares[..., :half] + squares[..., half:]
    runs = squares[..., 0::2] + squares[..., 1::2]
    return runs.flatten(-2).amax(-1, keepdim=True).sqrt()


def quantize(
    values: Tensor, norm_limit: float = math.inf, limit_pairs: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the codes, as floats, and each row's scale, as a column: NaN unless it is finite."""
    absmax = values.abs().amax(-1, keepdim=True)
    is_finite, is_zero = absmax <= 2.0**126, absmax < 2.0**-118
    is_plain = is_finite & ~is_zero
    scaled = torch.where(is_plain, values * absmax.reciprocal(), 1.0)

    # Tensors on the left: torch divides a number by multiplying with a reciprocal.
    levels = torch.full_like(absmax, 127.0)
    if limit_pairs:
        pairs = scaled[..., 0::2] + scaled[..., 1::2]
        levels = levels / pairs.abs().amax(-1, keepdim=True).clamp(min=1)
    by_norm = torch.full_like(absmax, norm_limit - _ROUNDING_MARGIN) / greatest_run_norms(scaled)
    # A whole number of levels keeps the absmax exact.
    levels = torch.minimum(levels, by_norm).floor()
    scales = torch.where(is_finite, (absmax / levels) * ~is_zero, math.nan)
    return (scaled * levels).round() * is_plain, scales


def round_inputs(rows: Tensor, weight_run_norm: int) -> Tensor:
    """Return what padded, rotated rows are worth as int8, beside weights with this run norm."""
    return round_blocks(rows, 32767 // weight_run_norm, limit_pairs=True)


def round_rows(rows: Tensor) -> Tensor:
    """The same in codes of full range with a scale for each row, which rows with signs can afford
    where sums have 32 bits."""
    codes, scales = quantize(rows)
    return codes * scales


def round_groups(rows: Tensor, weight_bits: int) -> Tensor:
    """The same with a scale for each group. Beside weights of under 8 bits, those of a row differ
    by powers of two, which a kernel applies without a multiplication."""
    if weight_bits == 8:
        return round_rows(rows.unflatten(-1, (-1, GROUP))).flatten(-2)
    absmax = rows.abs().amax(-1, keepdim=True)
    is_plain = (absmax >= 2.0**-118) & (absmax <= 2.0**126)
    factors = torch.where(is_plain, torch.full_like(absmax, 127) / absmax, 1)
    groups = (rows * factors).unflatten(-1, (-1, GROUP))
    scales = quantize(groups)[1]
    # Rounded up, unless only its last bits are above a power.
    powers = (scales.view(torch.int32) + 0x7FFF00 & 0x7F800000).view(torch.float32)
    rounded = torch.where(scales > 0, (groups / powers).round() * powers, scales)
    return rounded.flatten(-2) / factors


def round_blocks(rows: Tensor, norm_limit: int, limit_pairs: bool) -> Tensor:
    width = rows.shape[-1]
    blocks = torch.nn.functional.pad(rows, (0, -width % INPUT_BLOCK)).unflatten(
        -1, (-1, INPUT_BLOCK)
    )
    codes, scales = quantize(blocks, norm_limit, limit_pairs)
    return (codes * scales).flatten(-2)[..., :width]
