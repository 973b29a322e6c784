"""Rounding groups of 32 floats without data. Each rounding gives their codes and their scales."""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor

from bitlean.formats.layouts import NONLINEAR
from bitlean.numerics.weight_format import Parts

_PEAK_VALUES = (-127, -119, -135, -110, 113, 105, 121, 96)  # what a group's peak is taken to
_LEVELS = 4095  # so that unweighted sums are exact, in any order
# The least integer, plus 128, that is nearest to each value but the first.
_EDGES = (13, 35, 54, 71, 86, 100, 112, 124, 135, 147, 160, 174, 189, 207, 229)
_CODES = [sum(cell >= edge for edge in _EDGES) for cell in range(256)]


def peaks_of(groups: Tensor) -> Tensor:
    """The first of the greatest magnitude, with its sign."""
    return groups.gather(-1, groups.abs().argmax(-1, keepdim=True))


def inverse_of(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0.0, 1 / scales.float())


def _look_up(by_cell: Tensor, scaled: Tensor) -> Tensor:
    cells = scaled.clamp_(-128, 127).round_().add_(128).int()
    return by_cell.index_select(0, cells.flatten()).view(cells.shape)


def _summed(terms: Tensor, is_exact: bool) -> Tensor:
    """Where the order matters, it is the kernel's."""
    return terms.sum(1, keepdim=True) if is_exact else reduce(torch.add, terms.split(1, 1))


def searched_int4(groups: Tensor, importance: Tensor | None = None) -> Parts:
    """Tries some scales, each corrected by least squares. The kernel gives the same bits."""
    codes, levels = groups.new_tensor(_CODES, dtype=torch.uint8), groups.new_tensor([_LEVELS])
    values, peaks = groups.new_tensor(NONLINEAR)[codes.int()], peaks_of(groups)
    whole = (groups * torch.where(peaks.abs() < 2**-100, 0.0, levels / peaks)).round()
    best = scales = torch.zeros_like(peaks)
    for factor in groups.new_tensor(_PEAK_VALUES) / levels:
        rounded = _look_up(values, whole * factor)
        weighted = rounded if importance is None else rounded * importance
        products = _summed(weighted * whole, importance is None)
        fitted = products / _summed(weighted * rounded, importance is None)
        gain = products * fitted
        best, scales = best.maximum(gain), torch.where(gain > best, fitted, scales)
    scales = (scales * peaks / levels).half()
    return {"codes": _look_up(codes, groups * inverse_of(scales)), "scales": scales}


def _linear_codes(least: int, groups: Tensor, scales: Tensor) -> Tensor:
    values = (groups * inverse_of(scales)).round_().clamp_(least, -least - 1)
    return values.sub_(least).to(torch.uint8)


def _linear(least: int, peak_value: int, groups: Tensor) -> Parts:
    scales = (peaks_of(groups) / peak_value).half()
    return {"codes": _linear_codes(least, groups, scales), "scales": scales}


def _q6_k(groups: Tensor) -> Parts:
    halves = groups.view(-1, 16, 16)
    wanted = peaks_of(halves) / -32
    scales = (wanted.abs().amax(1, keepdim=True) / 127).half()
    # Away from zero, or a half's peak would be cut off.
    shares = (wanted.abs() * inverse_of(scales)).ceil().clamp(max=127) * wanted.sign()
    codes = _linear_codes(-32, halves, shares * scales).view(groups.shape)
    return {"codes": codes, "scales": scales, "scale_codes": shares.to(torch.int8)}


ROUNDINGS: dict[str, Callable[[Tensor], Parts]] = {
    "int4": searched_int4,
    "q4_0": partial(_linear, -8, -8),
    "q8_0": partial(_linear, -128, -127),
    "q6_k": _q6_k,
}
