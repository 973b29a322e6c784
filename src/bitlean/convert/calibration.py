"""Quantizing a language model on some text, a layer at a time.

The text runs twice, side by side: through the float model, and through the layers that have been
quantized so far. Each weight is fitted to give the first's outputs from the second's inputs, so it
also makes up for the errors before it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bitlean.backends.arrays import to_quantized, to_tensor
from bitlean.backends.matrix import Matrix
from bitlean.backends.reference.sublayers import Tokens
from bitlean.backends.reference.transformer import EngineBlock, ReferenceEngine
from bitlean.checkpoints.source import Source
from bitlean.convert import gptq
from bitlean.convert.calibration_text import progress_bar
from bitlean.engine.cache_layout import Cache
from bitlean.engine.floats import floats_of
from bitlean.engine.interface import Batch, Rank
from bitlean.formats.quantized import Quantized
from bitlean.fused import recurrent
from bitlean.fused.linear import Gemms
from bitlean.fused.panels import Panels
from bitlean.fused.workspace import Buffers, Workspace
from bitlean.models.layout import entries_of, modules_of
from bitlean.models.sublayers import DeltaNet, Experts, Mlp, Sublayer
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
    layers = sum(module.role == "linear" for module in modules_of(source.spec))
    with progress_bar("Calibrating", layers, " layers") as bar:
        engine = _Calibrating(source, scheme, bar.update)
        engine.run(Batch(words, positions, np.zeros_like(words), np.cumsum([0, *lengths])))
    return engine.results


def _empty(rows: int, columns: int) -> Tensor:
    """NumPy asks for huge pages. In torch's small ones, first touching a gigabyte takes long."""
    return torch.from_numpy(np.empty((rows, columns), np.float32))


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
        self.residual: Tensor | None = None
        kernels = kernels_in_use()
        self.work = Workspace(kernels, Buffers(), is_int8=True) if kernels.library else None
        others = (
            (name, floats_of(source, entry))
            for name, entry in self._entries.items()
            if len(entry.shape) == 1 or entry.module.role in ("table", "taps", "exact")
        )
        super().__init__(source.spec, others, Rank(), torch.device("cpu"), torch.float32)

    def _block(self, index: int, tokens: Tokens, cache: Cache | None) -> EngineBlock:
        return _CalibratingBlock(self, index, tokens, cache)

    @contextmanager
    def holding(self, names: Iterable[str]) -> Iterator[None]:
        """Within it, the engine has these weights in float."""
        held = {name: to_tensor(floats_of(self._source, self._entries[name])) for name in names}
        self._floats |= held
        yield
        for name in held:
            del self._floats[name]

    def _linear(self, name: str, rows: Tensor, with_bias: bool = True) -> Tensor:
        if (entry := self._entries[f"{name}.weight"]).module.role == "exact":
            return super()._linear(name, rows)
        weight, rows = to_tensor(floats_of(self._source, entry)).float(), rows.contiguous()
        output = _empty(len(rows), len(weight))
        half = len(rows) // 2
        chunks = [slice(i, min(i + _ROWS_AT_ONCE, half)) for i in range(0, half, _ROWS_AT_ONCE)]
        (exact, inputs), (wanted, made) = rows.chunk(2), output.chunk(2)
        hessian, pull = weight.new_zeros(weight.shape[1], weight.shape[1]), torch.zeros_like(weight)
        products = _Products(weight, self.work)
        for some in chunks:
            # As a difference from the float model's, the result shares that one's rounding.
            products.forward(exact[some], wanted[some])
            errors = products.forward(exact[some] - inputs[some], torch.empty_like(made[some]))
            torch.sub(wanted[some], errors, out=made[some])
            sums, scaled = wanted[some], inputs[some]
            if self.residual is not None:
                theirs, ours = (stream[some] for stream in self.residual.chunk(2))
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
        products = _Products(matrix.decode(torch.float32).sub_(weight), self.work)
        for some in chunks:
            made[some] += products.forward(inputs[some], torch.empty_like(made[some]))
        heights = [shape[0] for shape in entry.piece_shapes(len(entry.module.sources[0]))]
        self.results[entry.name] = [
            to_quantized(_rows(matrix, r)) for r in torch.arange(len(weight)).split(heights)
        ]
        self._tell()
        bias = self._floats.get(f"{name}.bias")
        return output if bias is None else output.add_(bias)


class _CalibratingBlock(EngineBlock):
    _engine: _Calibrating

    def activate(self, mlp: Mlp, wide: Tensor) -> Tensor:
        """Some rows at a time, so that its steps stay in the processor's cache."""
        inner = _empty(len(wide), mlp.inner)
        for some, result in zip(wide.split(_ROWS_AT_ONCE), inner.split(_ROWS_AT_ONCE), strict=True):
            result.copy_(super().activate(mlp, some))
        return inner

    def last_linear(self, sublayer: Sublayer, inner: Tensor, residual: Tensor) -> Tensor:
        # After a norm of the sublayer's output, that cannot make up for the residual's error.
        if self.floats(f"{sublayer.place}_output") is None:
            scale = sublayer.output_scale
            self._engine.residual = residual if scale == 1 else residual / scale
        output = super().last_linear(sublayer, inner, residual)
        self._engine.residual = None
        return output

    def mix_experts(
        self, experts: Experts, rows: Tensor, chosen: Tensor, weights: Tensor
    ) -> Tensor:
        """In float, for both halves. An expert sees too few tokens to be fitted to them."""
        with self._engine.holding(
            f"{self.prefix}experts_{name}.weight" for name in ("gate", "up", "down")
        ):
            return super().mix_experts(experts, rows, chosen, weights)

    def recur(self, net: DeltaNet, qkv: Tensor, gates: Tensor) -> Tensor:
        if work := self._engine.work:
            return recurrent.delta_rule(work, net, self.tokens.starts, qkv, gates)
        return super().recur(net, qkv, gates)


def _rows(matrix: Matrix, rows: Tensor) -> Matrix:
    whole = matrix.format
    assert isinstance(whole, GroupedFormat)
    parts = (format := replace(whole, rows=len(rows))).empty_parts(rows.device)
    format.put_rows(parts, 0, whole.rows_of(matrix.parts, rows))
    return Matrix.whole(format, parts)
