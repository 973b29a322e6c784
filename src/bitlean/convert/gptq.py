"""Rounding a weight to 4 bits so that its outputs change least, by GPTQ (Frantar et al., 2022).

Columns are rounded in turn, the most used first, and each one's error moves to those still to come.
"""

import torch
from torch import Tensor

from bitlean.backends.matrix import Matrix
from bitlean.formats.layouts import GROUP, STRIP, tiles_of
from bitlean.numerics.group_rounding import inverse_of, peaks_of
from bitlean.numerics.grouped_weights import GroupedFormat, planes_of

_COLUMNS_AT_ONCE = 64
_PEAK_SHARES = (0.8, 0.86, 0.92, 0.97, 1.02, 1.08, 1.16)  # of either extreme value
_CELLS = 8  # for each step between values that are whole numbers


class _Grid:
    """Finds the nearest of a layout's values by a look-up."""

    def __init__(self, values: tuple[int, ...]) -> None:
        self.values, self._least = torch.tensor(values, dtype=torch.float32), values[0]
        centres = (torch.arange((values[-1] - values[0]) * _CELLS) + 0.5) / _CELLS + values[0]
        self._codes = (centres[:, None] - self.values).abs().argmin(1).to(torch.uint8)
        self._nearest = self.values[self._codes.int()]

    def _look_up(self, table: Tensor, scaled: Tensor) -> Tensor:
        cells = scaled.sub_(self._least).mul_(_CELLS).clamp_(0, len(table) - 1).int()
        return table.index_select(0, cells.flatten()).view(cells.shape)

    def nearest(self, scaled: Tensor) -> Tensor:
        """Uses up `scaled`."""
        return self._look_up(self._nearest, scaled)

    def codes(self, scaled: Tensor) -> Tensor:
        return self._look_up(self._codes, scaled)


def rounded(scheme: str, weight: Tensor, hessian: Tensor) -> Matrix:
    """`hessian` is the inputs' damped Gram matrix."""
    format = GroupedFormat(scheme, len(weight), weight.shape[1])
    grid, weight = _Grid(format.group_type.values), format.as_stored({}, weight)
    hessian = torch.block_diag(hessian, hessian.diagonal().min() * torch.eye(format.padding))
    order = hessian.diagonal().argsort()  # the last is rounded first
    # With hessian = U U^T and U upper, column j's error costs U[j, j]^2 once the rest have moved.
    factor = torch.linalg.cholesky(hessian[order][:, order]).flip(0, 1)
    order, costs = order.flip(0), torch.empty(len(order))
    costs[order] = factor.diagonal().square()
    tiles = list(tiles_of(len(weight), weight.shape[1], STRIP))
    scales = torch.cat([_scales(grid, weight[tile], costs) for tile in tiles]).half()

    values = torch.empty_like(weight)
    by_column = weight.T[order], scales.T.float().contiguous(), (order // GROUP).tolist()
    values[:, order] = _in_turn(grid, *by_column, factor / factor.diagonal()).T
    parts = format.empty_parts(weight.device)
    for tile in tiles:
        codes = planes_of(grid.codes(values[tile]).view(-1, GROUP), format.group_type.bits)
        format.put_rows(parts, tile.start, {"codes": codes, "scales": scales[tile]})
    return Matrix.whole(format, parts)


def _scales(grid: _Grid, weight: Tensor, costs: Tensor) -> Tensor:
    groups, costs = weight.unflatten(1, (-1, GROUP)), costs.view(-1, GROUP)
    shares, weighted = groups * inverse_of(peaks_of(groups)), groups * costs
    best = scales = torch.zeros(groups.shape[:2])
    for value in (end * share for end in grid.values[[0, -1]].tolist() for share in _PEAK_SHARES):
        values = grid.nearest(shares * value)
        products = (values * weighted).sum(2)
        fitted = products / values.square_().mul_(costs).sum(2).clamp(min=1e-30)
        gain = products * fitted
        best, scales = best.maximum(gain), torch.where(gain > best, fitted, scales)
    return scales


def _in_turn(
    grid: _Grid, columns: Tensor, scales: Tensor, groups: list[int], feedback: Tensor
) -> Tensor:
    """`feedback[i, j]` is how far column j moves for the error of an earlier column i."""
    values, errors, inverses = torch.empty_like(columns), columns.clone(), inverse_of(scales)
    moves = feedback.T.contiguous()
    for first in range(0, len(columns), _COLUMNS_AT_ONCE):
        some = slice(first, first + _COLUMNS_AT_ONCE)
        wanted = columns[some].addmm(moves[some, :first], errors[:first])
        for j, column in enumerate(wanted, first):
            column.addmv_(errors[first:j].T, moves[j, first:j])
            values[j] = value = grid.nearest(column.mul_(inverses[groups[j]]))
            errors[j].addcmul_(value, scales[groups[j]], value=-1)
    return values
