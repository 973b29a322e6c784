"""Quantizing a language model on some text, a layer at a time.

The text runs twice, side by side: through the float model, and through the layers that have been
quantized so far. Each weight is fitted to give the first's outputs from the second's inputs, so it
also makes up for the errors before it.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from bitlean.backends.arrays import to_quantized, to_tensor
from bitlean.backends.matrix import Matrix
from bitlean.backends.reference.transformer import ReferenceEngine
from bitlean.checkpoints.source import Source
from bitlean.convert import gptq
from bitlean.decoder.decoder import plan_for
from bitlean.decoder.generation import Generator
from bitlean.decoder.sampling import Sampling
from bitlean.decoder.scheduler import Scheduler
from bitlean.engine.interface import Batch, Rank
from bitlean.engine.language_model import LanguageModel
from bitlean.engine.weights import floats_of
from bitlean.errors import UserError
from bitlean.formats.quantized import Quantized
from bitlean.models.layout import entries_of
from bitlean.numerics.grouped_weights import GroupedFormat

SEQUENCES, LENGTH = 32, 256
_LEAST_TOKENS = 1024
_DAMPING = 0.02  # of the mean of the Gram matrix's diagonal
_CORRECTION = 0.7  # the share of the earlier errors that a weight makes up for


def _bar(name: str, total: int, unit: str) -> Any:
    gap = 0.1 if sys.stderr and sys.stderr.isatty() else 15  # a log file keeps every redraw
    return tqdm(desc=name, total=total, unit=unit, mininterval=gap)


def _length(source: Source) -> int:
    return min(LENGTH, source.spec.max_length)


def sampled_tokens(source: Source) -> list[list[int]]:
    """What the model writes by itself, from random first words."""
    # Without the model's own penalties and stop texts, which are meant for replies.
    tokenization, length = source.tokenization._replace(generation={}), _length(source)
    writer = Generator(LanguageModel(source, plan_for(source, "int8")), tokenization)
    generator = np.random.default_rng(0)
    start = tokenization.tokenizer.encode("").ids[: tokenization.adds_bos]
    words = min(tokenization.tokenizer.get_vocab_size(False), source.spec.vocabulary, 5000)
    count = length - len(start) - 1
    scheduler = Scheduler(writer.model, SEQUENCES)
    for seed in range(SEQUENCES):
        sampling = Sampling(count, count, temperature=1.0, seed=seed, reuse_prefix=False)
        scheduler.waiting.append(writer.start([*start, int(generator.integers(words))], sampling))
    sequences = list(scheduler.waiting)
    with _bar("Sampling", SEQUENCES * count, " tokens") as bar:
        for _ in scheduler.run():
            bar.update()
    return [sequence.ids for sequence in sequences]


def tokens_of(source: Source, text: str, name: str) -> list[list[int]]:
    """Windows from all over the text, of which only as much is tokenized as they need."""
    tokenization, length = source.tokenization, _length(source)
    start = tokenization.tokenizer.encode("").ids[: tokenization.adds_bos]
    size, step = length - len(start), len(text) // SEQUENCES
    is_long = step > 16 * size
    texts = [text[i * step :][: 16 * size] for i in range(SEQUENCES)] if is_long else [text]
    found = tokenization.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    windows = [piece.ids[:size] for piece in found]
    if not is_long:
        ids = found[0].ids
        firsts = range(0, len(ids), max(size, len(ids) // SEQUENCES))
        windows = [ids[first : first + size] for first in firsts[:SEQUENCES]]
    if (count := sum(map(len, windows))) < _LEAST_TOKENS:
        raise UserError(
            f"{name} has {count:,} tokens, and calibrating needs {_LEAST_TOKENS:,} or more: add "
            "text, or leave out --calibration"
        )
    if max(map(max, filter(None, windows))) >= source.spec.vocabulary:
        raise UserError(f"{name} has tokens that the model lacks: use the model's own tokenizer")
    return [start + window for window in windows if window]


def calibrated(
    source: Source, scheme: str, sequences: list[list[int]]
) -> dict[str, list[Quantized]]:
    """Return each linear weight of the blocks by its name, in the pieces that transformers has."""
    lengths = [len(ids) for ids in sequences] * 2
    words = np.concatenate(sequences * 2).astype(np.int32)
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    with _bar("Calibrating", 4 * len(source.spec.blocks), " layers") as bar:
        engine = _Calibrating(source, scheme, bar.update)
        engine.run(Batch(words, positions, np.zeros_like(words), np.cumsum([0, *lengths])))
    return engine.results


class _Calibrating(ReferenceEngine):
    """The first half of a batch is the float model's, and the second the quantized one's."""

    def __init__(self, source: Source, scheme: str, tell: Callable[[], object]) -> None:
        self._source, self._scheme, self._tell = source, scheme, tell
        self._entries = {entry.name: entry for entry in entries_of(source.spec)}
        self.results: dict[str, list[Quantized]] = {}
        self._residual: Tensor | None = None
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
        weight, (exact, inputs) = to_tensor(floats_of(self._source, entry)).float(), rows.chunk(2)
        output = rows.new_empty(len(rows), len(weight))
        wanted, made = output.chunk(2)
        torch.mm(exact, weight.T, out=wanted)
        # A norm follows, so each token counts relative to its size. A few are a thousand times
        # the others', and would swamp them.
        drift, sums = None, wanted
        if self._residual is not None:
            drift, sums = torch.sub(*self._residual.chunk(2)), wanted + self._residual[: len(exact)]
        counts = torch.linalg.vector_norm(sums, dim=1, keepdim=True).clamp(min=1e-12).reciprocal()
        if name.endswith(("qkv", "up")):
            counts = torch.ones_like(counts)
        scaled = inputs * counts
        hessian = scaled.T @ scaled
        hessian.diagonal().add_(_DAMPING * hessian.diagonal().mean() + 1e-20)
        if drift is None and len(weight) > weight.shape[1]:
            pull = weight @ (((exact - inputs) * counts).T @ scaled)
        else:
            errors = (exact - inputs) @ weight.T
            pull = (errors if drift is None else errors.add_(drift)).mul_(counts).T @ scaled
        target = (
            weight + _CORRECTION * torch.cholesky_solve(pull.T, torch.linalg.cholesky(hessian)).T
        )

        matrix = gptq.rounded(self._scheme, target, hessian)
        sizes = [shape[0] for shape in entry.piece_shapes(len(entry.module.sources[0]))]
        self.results[entry.name] = [
            to_quantized(_rows(matrix, r)) for r in torch.arange(len(weight)).split(sizes)
        ]
        torch.mm(inputs, matrix.decode(torch.float32).T, out=made)
        self._tell()
        bias = self._floats.get(f"{name}.bias")
        return output if bias is None else output.add_(bias)


def _rows(matrix: Matrix, rows: Tensor) -> Matrix:
    whole = matrix.format
    assert isinstance(whole, GroupedFormat)
    parts = (format := replace(whole, rows=len(rows))).empty_parts(rows.device)
    format.put_rows(parts, 0, whole.rows_of(matrix.parts, rows))
    return Matrix.whole(format, parts)
