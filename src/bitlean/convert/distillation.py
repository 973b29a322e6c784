"""Training a quantized language model's scales to give the float model's probabilities.

GPTQ looks at one layer at a time. Here the whole model's error flows back through the fused block,
to the scales. The codes stay, and so does the size. Weights are only
ever held in 4 bits, and one block's gradients in floats.
"""

import statistics
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from bitlean.backends.arrays import to_matrix, to_tensor
from bitlean.backends.matrix import Matrix
from bitlean.checkpoints.decoding import as_array
from bitlean.checkpoints.source import Source
from bitlean.engine.floats import floats_of
from bitlean.engine.interface import Page, RopeTable
from bitlean.engine.language_model import Chunk, LanguageModel
from bitlean.engine.rounding import quantized
from bitlean.formats.layouts import GROUP, STRIP
from bitlean.formats.quantized import Quantized
from bitlean.fused.attention import Sequences
from bitlean.fused.block import BlockPass, BlockPlan
from bitlean.fused.linear import Gemms, LinearPlan
from bitlean.fused.panels import Panels
from bitlean.fused.workspace import Buffers, Workspace
from bitlean.models.layout import block_modules, entries_of
from bitlean.native.library import Kernels
from bitlean.nn.quantized_weight import QuantizedWeight, unknown_error

Tokens = list[list[int]]

_RATE = 4e-4  # as a share of each scale. At 3e-3 the steps add more error than they take away.
_BETAS = 0.9, 0.95
_LOGITS_AT_ONCE = 2**23


def _as_weight(matrix: Matrix) -> QuantizedWeight:
    return QuantizedWeight(matrix, torch.float32, False, unknown_error(torch.device("cpu")))


class _Scales:
    """Of one matrix, which changes in place. What is trained is the logarithm of their change."""

    def __init__(self, matrix: Quantized) -> None:
        self._matrix, self._stored = matrix, torch.from_numpy(matrix.parts["scales"])
        self._first = self._stored.clone()
        self.change = torch.zeros(self._stored.shape)
        self.weight = _as_weight(to_matrix(matrix))

    def take(self, of_weight: Tensor) -> None:
        """Turn the gradient of the floats that the matrix stands for into that of `change`."""
        terms = torch.from_numpy(as_array(self._matrix)).mul_(of_weight)
        if (padding := (0, -terms.shape[1] % GROUP, 0, -len(terms) % STRIP)) != (0,) * 4:
            terms = torch.nn.functional.pad(terms, padding)
        sums = terms.view(len(terms) // STRIP, STRIP, -1, GROUP).sum(3)
        self.change.grad = sums.mT.reshape(self.change.shape)

    def undo(self) -> None:
        self._stored.copy_(self._first)

    def apply(self) -> None:
        self._stored.copy_(self._first * self.change.exp())


class Student:
    """The quantized model. `matrices` are its linear weights, as `calibrated` gives them."""

    def __init__(
        self, source: Source, matrices: dict[str, list[Quantized]], kernels: Kernels
    ) -> None:
        self._spec = spec = source.spec
        self._work = Workspace(kernels, Buffers(), is_int8=True)
        self.scales = {name: list(map(_Scales, pieces)) for name, pieces in matrices.items()}
        words, *entries, head = entries_of(spec)
        self._floats = {
            entry.name: to_tensor(floats_of(source, entry)).float()
            for entry in entries
            if len(entry.shape) == 1
        }
        # They are rounded as the teacher's are, so that this is nobody's error.
        self._words = to_matrix(quantized(floats_of(source, words), "q8_0"))
        own = to_matrix(quantized(floats_of(source, head), "q8_0")) if source.pieces(head) else None
        self._head = _as_weight(own or self._words)

    def undo(self) -> None:
        for pieces in self.scales.values():
            for piece in pieces:
                piece.undo()

    def forward(self, batch: Tokens) -> tuple[Tensor, list[BlockPass]]:
        """Return the last block's states, and each block's pass with what it has kept."""
        spec, lengths = self._spec, [len(ids) for ids in batch]
        ids = torch.from_numpy(np.concatenate(batch))
        hidden = self._words.format.decode(self._words.parts, ids) * spec.embedding_scale
        positions = torch.cat([torch.arange(length, dtype=torch.int32) for length in lengths])
        ropes = {
            rope: torch.from_numpy(RopeTable(rope).covering(positions.numpy()))
            for rope in {block.rope for block in spec.blocks}
            if rope
        }
        passes = []
        for index, block in enumerate(spec.blocks):
            rope = ropes[block.rope] if block.rope else None
            sequences = Sequences(np.cumsum([0, *lengths]), positions, rope, None)
            linears, tensors = self._block(index)
            plan = BlockPlan(self._work, spec, block, sequences, linears, {})
            passes.append(BlockPass(plan, tensors, keeps=True))
            hidden = passes[-1].forward(hidden)
        return hidden, passes

    def _block(self, index: int) -> tuple[dict[str, LinearPlan], dict[str, Tensor]]:
        linears, tensors = {}, {}
        for module in block_modules(self._spec, index):
            name = module.name.rpartition(".")[2]
            if module.has_bias:
                tensors[f"{name}.bias"] = self._floats[f"{module.name}.bias"]
            if module.role == "norm":
                tensors[f"{name}.gain"] = self._floats[f"{module.name}.weight"]
                continue
            pieces = self.scales[f"{module.name}.weight"]
            tensors |= {f"{name}.{part}": piece.weight for part, piece in enumerate(pieces)}
            linears[name] = LinearPlan(name, len(pieces), module.shape[1], [], Panels(None))
        return linears, tensors

    def divergence(self, hidden: Tensor, wanted: Iterable[Tensor]) -> tuple[float, Tensor]:
        """The mean KL from `wanted`, which are logits in pieces, and its gradient by `hidden`."""
        with torch.enable_grad():
            gain, hidden = self._floats["final_norm.weight"], hidden.requires_grad_()
            states = torch.nn.functional.rms_norm(hidden, gain.shape, gain, self._spec.epsilon)
        gemms = Gemms(self._work, [self._head], Panels(None, scales_rows=False))
        of_states, total, done = torch.empty_like(states), 0.0, 0
        for theirs in wanted:
            rows = slice(done, done := done + len(theirs))
            ours = self._work.buffers.floats("wide", *theirs.shape)
            gemms.forward(states.detach()[rows], None, ours)
            torch.log_softmax(ours, 1, out=ours)
            torch.log_softmax(theirs, 1, out=theirs)
            gaps = theirs - ours
            total += float(theirs.exp_().flatten() @ gaps.flatten())
            gemms.to_input(ours.exp_().sub_(theirs), of_states[rows])
        (of_hidden,) = torch.autograd.grad(states, hidden, of_states / len(states))
        return total / len(states), of_hidden

    def backward(self, grad: Tensor, passes: list[BlockPass]) -> None:
        while passes:
            block, prefix = passes.pop(), f"blocks.{len(passes)}."
            own = {
                f"{name.split('.')[2]}.{part}": piece
                for name, pieces in self.scales.items()
                if name.startswith(prefix)
                for part, piece in enumerate(pieces)
            }
            grad = block.backward(grad, set(own))
            for name, piece in own.items():
                piece.take(block.grads[name])


@torch.no_grad()
def distil(student: Student, teacher: LanguageModel, batches: list[Tokens]) -> Iterable[float]:
    """Take a step for each batch, and yield its divergence."""
    scales = [piece for pieces in student.scales.values() for piece in pieces]
    optimizer = torch.optim.Adam([s.change for s in scales], betas=_BETAS, eps=1e-12, fused=True)
    warmup = max(len(batches) // 20, 1)
    for step, batch in enumerate(batches):
        hidden, passes = student.forward(batch)
        divergence, grad = student.divergence(hidden, _logits_of(teacher, batch))
        student.backward(grad, passes)
        optimizer.param_groups[0]["lr"] = _RATE * min((step + 1) / warmup, 1 - step / len(batches))
        optimizer.step()
        for piece in scales:
            piece.apply()
        yield divergence


@torch.no_grad()
def mean_divergence(student: Student, teacher: LanguageModel, batches: list[Tokens]) -> float:
    return statistics.mean(
        student.divergence(student.forward(batch)[0], _logits_of(teacher, batch))[0]
        for batch in batches
    )


def _logits_of(model: LanguageModel, batch: Tokens) -> Iterable[Tensor]:
    size = max(_LOGITS_AT_ONCE // model.spec.vocabulary, 32)
    for ids in batch:
        pages: list[Page] = []
        for first in range(0, len(ids), size):
            chunk = Chunk(ids[first : first + size], first, pages)
            yield torch.from_numpy(model.step([chunk], of_all=True))
