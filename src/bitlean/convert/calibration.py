"""Quantizing a language model on some text, a layer at a time.

The text runs twice, side by side: through the float model, and through the layers that have been
quantized so far. Each weight is fitted to give the first's outputs from the second's inputs, so it
also makes up for the errors before it.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bitlean.backends.arrays import to_quantized, to_tensor
from bitlean.backends.matrix import Matrix
from bitlean.backends.reference.transformer import ReferenceEngine
from bitlean.checkpoints.source import Source
from bitlean.convert import gptq
from bitlean.convert.calibration_text import progress_bar
from bitlean.engine.floats import floats_of
from bitlean.engine.interface import Batch, Rank
from bitlean.formats.quantized import Quantized
from bitlean.fused.linear import Gemms
from bitlean.fused.panels import Panels
from bitlean.fused.workspace import Buffers, Workspace
from bitlean.models.layout import entries_of
from bitlean.native.library import kernels_in_use
from bitlean.numerics.grouped_weights import GroupedFormat

_DAMPING = 0.05  # as a share of the Gram matrix's diagonal
_CORRECTION = 0.8  # the share of the earlier errors that a weight makes up for
# That has as many unknowns as a weight has inputs, and would otherwise fit the text's own noise.
_CORRECTION_DAMPING = 0.5
_ROWS_AT_ONCE = 1024


def calibrated(
    source: Source, scheme: str, sequences: list[list[int]]
) -> dict[str, list[Quantized]]:
    """Return each linear weight of the blocks by its name, in the pieces that transformers has."""
    lengths = [len(ids) for ids in sequences] * 2
    words = np.concatenate(sequences * 2).astype(np.int32)
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    with progress_bar("Calibrating", 4 * len(source.spec.blocks), " layers") as bar:
        engine = _Calibrating(source, scheme, bar.update)
        engine.run(Batch(words, positions, np.zeros_like(words), np.cumsum([0, *lengths])))
    return engine.results


class _Products:
    """In int8 where there are kernels: that is far quicker, and adds little noise."""

    def __init__(self, weight: Tensor, work: Workspace | None) -> None:
        self._weight, self._gemms = weight, work and Gemms(work, [weight], Panels(None))

    def forward(self, input: Tensor, output: Tensor) -> Tensor:
        if not self._gemms:
            return torch.mm(input, self._weight.T, out=output)
        self._gemms.forward(input, None, output)
        return output

    def add_outer(self, sums: Tensor, first: Tensor, second: Tensor) -> None:
        if self._gemms:
            self._gemms.to_weights(first, second, sums)
        else:
            sums.addmm_(first.T, second)


def _damped(hessian: Tensor, share: float) -> Tensor:
    """Mostly by each input's own size, since a few inputs are far larger than the rest."""
    sizes, damped = hessian.diagonal(), hessian.clone()
    damped.diagonal().add_(share * (sizes + sizes.median()) + 1e-6 * sizes.mean() + 1e-20)
    return damped


class _Calibrating(ReferenceEngine):
    """The first half of a batch is the float model's, and the second the quantized one's."""

    def __init__(self, source: Source, scheme: str, tell: Callable[[], object]) -> None:
        self._source, self._scheme, self._tell = source, scheme, tell
        self._entries = {entry.name: entry for entry in entries_of(source.spec)}
        self.results: dict[str, list[Quantized]] = {}
        self._residual: Tensor | None = None
        kernels = kernels_in_use()
        self._work = Workspace(kernels, Buffers(), is_int8=True) if kernels.library else None
        others = (
            (name, floats_of(source, entry))
            for name, entry in self._entries.items()
            if len(entry.shape) == 1 or entry.module.role == "table"
        )
        super().__init__(source.spec, others, Rank(), torch.device("cpu"), torch.float32)

    def _add_sublayer(self, sublayer: str, last: str, rows: Tensor, residual: Tensor) -> Tensor:
        # After a norm of the sublayer's output, that cannot make up for the residual's error.
        self._residual = None if f"{sublayer}_output.weight" in self._floats else residual
        output = super()._add_sublayer(sublayer, last, rows, residual)
        self._residual = None
        return output

    def _linear(self, name: str, rows: Tensor, with_bias: bool = True) -> Tensor:
        entry = self._entries[f"{name}.weight"]
        weight, rows = to_tensor(floats_of(self._source, entry)).float(), rows.contiguous()
        output = rows.new_empty(len(rows), len(weight))
        half = len(rows) // 2
        chunks = [slice(i, min(i + _ROWS_AT_ONCE, half)) for i in range(0, half, _ROWS_AT_ONCE)]
        (exact, inputs), (wanted, made) = rows.chunk(2), output.chunk(2)
        hessian, pull = weight.new_zeros(weight.shape[1], weight.shape[1]), torch.zeros_like(weight)
        products = _Products(weight, self._work)
        for some in chunks:
            # As a difference from the float model's, the result shares that one's rounding.
            products.forward(exact[some], wanted[some])
            errors = products.forward(exact[some] - inputs[some], torch.empty_like(made[some]))
            torch.sub(wanted[some], errors, out=made[some])
            sums, scaled = wanted[some], inputs[some]
            if self._residual is not None:
                theirs, ours = (stream[some] for stream in self._residual.chunk(2))
                sums, errors = sums + theirs, errors.add_(theirs).sub_(ours)
            if name.endswith(("out", "down")):
                # A norm follows, so each token counts relative to its size. A few are a thousand
                # times the others', and would swamp them.
                sizes = torch.linalg.vector_norm(sums, dim=1, keepdim=True).clamp(min=1e-12)
                scaled, errors = scaled / sizes, errors.div_(sizes)
            products.add_outer(hessian, scaled, scaled)
            products.add_outer(pull, errors, scaled)
        hessian = (hessian + hessian.T) / 2
        factor = torch.linalg.cholesky(_damped(hessian, _CORRECTION_DAMPING))
        target = weight + _CORRECTION * torch.cholesky_solve(pull.T, factor).T

        matrix = gptq.rounded(self._scheme, target, _damped(hessian, _DAMPING))
        products = _Products(matrix.decode(torch.float32).sub_(weight), self._work)
        for some in chunks:
            made[some] += products.forward(inputs[some], torch.empty_like(made[some]))
        heights = [shape[0] for shape in entry.piece_shapes(len(entry.module.sources[0]))]
        self.results[entry.name] = [
            to_quantized(_rows(matrix, r)) for r in torch.arange(len(weight)).split(heights)
        ]
        self._tell()
        bias = self._floats.get(f"{name}.bias")
        return output if bias is None else output.add_(bias)


def _rows(matrix: Matrix, rows: Tensor) -> Matrix:
    whole = matrix.format
    assert isinstance(whole, GroupedFormat)
    parts = (format := replace(whole, rows=len(rows))).empty_parts(rows.device)
    format.put_rows(parts, 0, whole.rows_of(matrix.parts, rows))
    return Matrix.whole(format, parts)
