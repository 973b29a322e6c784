"""Training a quantized language model's scales to give the float model's probabilities.

GPTQ looks at one layer at a time. Here the whole model's error flows back through the fused block,
to the scales. The codes stay, and so does the size. Only one block's gradients are ever floats.

Both forward passes take their weights as they are stored. Rounded to int8 panels, they would have
errors that are the same in every step, and the scales would learn to make up for those.
"""

import statistics
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from bitlean.backends.arrays import to_tensor
from bitlean.checkpoints.decoding import as_array
from bitlean.checkpoints.rounding import quantized
from bitlean.checkpoints.source import Source
from bitlean.engine.floats import floats_of
from bitlean.engine.interface import Batch, Ropes
from bitlean.formats.layouts import GROUP, STRIP
from bitlean.formats.quantized import Quantized
from bitlean.fused.attention import Sequences
from bitlean.fused.block import BlockPass, BlockPlan
from bitlean.fused.linear import Gemms, LinearPlan
from bitlean.fused.panels import Panels
from bitlean.fused.workspace import Buffers, Workspace
from bitlean.models.layout import block_modules, entries_of
from bitlean.native.library import Kernels
from bitlean.nn.quantized_weight import QuantizedWeight, frozen_weight

Tokens = list[list[int]]
Matrices = dict[str, list[Quantized]]  # each linear weight of the blocks, in its pieces

_RATE = 6e-4  # as a share of each scale. One that a whole row shares only adds noise.
# A token's divergence counts by its logarithm from here on, or a few would steer each step.
_USUAL_DIVERGENCE = 0.1
_BETAS = 0.9, 0.95
_LOGITS_AT_ONCE = 2**22
_NEAR_FLOAT = "q8_0"


class _Scales:
    """Of one matrix, which changes in place. What is trained is the logarithm of their change."""

    def __init__(self, matrix: Quantized) -> None:
        self._matrix = matrix
        groups = -(-matrix.shape[1] // GROUP)
        self._stored = torch.from_numpy(matrix.parts["scales"]).view(-1, groups, STRIP)
        self._first = self._stored.clone()
        self.change = torch.zeros(self._stored.shape)

    def take(self, of_weight: Tensor) -> None:
        """Turn the gradient of the floats that the matrix stands for into that of `change`."""
        terms = torch.from_numpy(as_array(self._matrix)).mul_(of_weight)
        if (padding := (0, -terms.shape[1] % GROUP, 0, -len(terms) % STRIP)) != (0,) * 4:
            terms = torch.nn.functional.pad(terms, padding)
        sums = terms.view(len(terms) // STRIP, STRIP, -1, GROUP).sum(3)
        self.change.grad = sums.mT.contiguous()

    def apply(self, share: float = 1) -> None:
        self._stored.copy_((self.change * share).exp_().mul_(self._first))


class Distiller:
    """The quantized model, and its teacher: the float model in 8 bits, with the same tables.

    Its blocks must be plain.
    """

    def __init__(self, source: Source, matrices: Matrices, kernels: Kernels) -> None:
        self._spec, self._ropes = source.spec, Ropes(source.spec)
        self._work = Workspace(kernels, Buffers(), is_int8=True, is_faithful=True)
        self.scales = {name: list(map(_Scales, pieces)) for name, pieces in matrices.items()}
        words, *entries, head = entries_of(source.spec)
        self._floats = {
            entry.name: to_tensor(floats_of(source, entry)).float()
            for entry in entries
            if len(entry.shape) == 1
        }
        self._student = {name: list(map(frozen_weight, own)) for name, own in matrices.items()}
        self._teacher = {
            entry.name: [frozen_weight(quantized(floats_of(source, entry), _NEAR_FLOAT))]
            for entry in entries
            if entry.name in matrices
        }
        self._words = self._head = frozen_weight(quantized(floats_of(source, words), _NEAR_FLOAT))
        if source.pieces(head):
            self._head = frozen_weight(quantized(floats_of(source, head), _NEAR_FLOAT))

    def apply(self, share: float = 1) -> None:
        """Give the matrices that share of what has been learned."""
        for pieces in self.scales.values():
            for piece in pieces:
                piece.apply(share)

    @torch.no_grad()
    def train(self, batches: list[Tokens]) -> Iterator[float]:
        """Take a step for each batch, and yield its divergence."""
        scales = [piece for pieces in self.scales.values() for piece in pieces]
        optimizer = torch.optim.Adam(
            [s.change for s in scales], betas=_BETAS, eps=1e-12, fused=True
        )
        warmup = max(len(batches) // 20, 1)
        for step, batch in enumerate(batches):
            divergence = self.set_gradients(batch)
            share = min((step + 1) / warmup, 1 - step / len(batches))
            optimizer.param_groups[0]["lr"] = _RATE * share
            optimizer.step()
            self.apply()
            yield divergence

    @torch.no_grad()
    def divergence(self, batches: list[Tokens]) -> float:
        """The mean KL from the teacher."""
        return statistics.mean(
            self._compare(self._forward(batch, self._student), batch)[0] for batch in batches
        )

    @torch.no_grad()
    def set_gradients(self, batch: Tokens) -> float:
        """For this batch, whose mean KL it returns."""
        passes: list[BlockPass] = []
        divergence, grad = self._compare(self._forward(batch, self._student, passes), batch)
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
        return divergence

    def _forward(
        self,
        batch: Tokens,
        weights: dict[str, list[QuantizedWeight]],
        passes: list[BlockPass] | None = None,
    ) -> Tensor:
        """Return the last block's states. `passes` gains each block's, with what it has kept."""
        spec, lengths, words = self._spec, [len(ids) for ids in batch], self._words.matrix
        ids = torch.from_numpy(np.concatenate(batch))
        hidden = words.format.decode(words.parts, ids) * spec.embedding_scale
        starts = np.cumsum([0, *lengths])
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
        rope_rows = self._ropes.rows_of(Batch(ids.numpy(), positions, positions, starts))
        for index, block in enumerate(spec.blocks):
            rope = block.attention.rope
            table = torch.from_numpy(self._ropes.tables[rope].covering(rope_rows)) if rope else None
            sequences = Sequences(starts, torch.from_numpy(rope_rows), table, None)
            linears, tensors = self._block(index, weights)
            plan = BlockPlan(self._work, spec, block.sublayers, sequences, linears, {})
            block_pass = BlockPass(plan, tensors, keeps=passes is not None)
            hidden = block_pass.forward(hidden)
            if passes is not None:
                passes.append(block_pass)
        return hidden

    def _block(
        self, index: int, weights: dict[str, list[QuantizedWeight]]
    ) -> tuple[dict[str, LinearPlan], dict[str, Tensor]]:
        linears, tensors = {}, {}
        for module in block_modules(self._spec, index):
            name = module.name.rpartition(".")[2]
            if module.has_bias:
                tensors[f"{name}.bias"] = self._floats[f"{module.name}.bias"]
            if module.role == "norm":
                tensors[f"{name}.gain"] = self._floats[f"{module.name}.weight"]
                continue
            pieces = weights[f"{module.name}.weight"]
            tensors |= {f"{name}.{part}": piece for part, piece in enumerate(pieces)}
            linears[name] = LinearPlan(name, len(pieces), module.shape[1], [], Panels(None))
        return linears, tensors

    def _normed(self, hidden: Tensor) -> Tensor:
        gain = self._floats["final_norm.weight"] / self._spec.logit_divisor
        return torch.nn.functional.rms_norm(hidden, gain.shape, gain, self._spec.epsilon)

    def _compare(self, hidden: Tensor, batch: Tokens) -> tuple[float, Tensor]:
        """The mean KL from the teacher, and the loss's gradient by the student's states."""
        wanted = self._normed(self._forward(batch, self._teacher))
        with torch.enable_grad():
            states = self._normed(hidden.requires_grad_())
        gemms = Gemms(self._work, [self._head], Panels(None, scales_rows=False))
        of_states, total = torch.empty_like(states), 0.0
        for rows in _slices(len(states), max(_LOGITS_AT_ONCE // self._spec.vocabulary, 48)):
            shape = len(wanted[rows]), self._spec.vocabulary
            ours, theirs = (self._work.buffers.floats(name, *shape) for name in ("wide", "inner"))
            for input, logits in ((states.detach(), ours), (wanted, theirs)):
                gemms.forward(input[rows], None, logits)
                torch.log_softmax(logits, 1, out=logits)
            gaps = theirs - ours
            each = gaps.mul_(theirs.exp_()).sum(1, keepdim=True)
            total += float(each.sum())
            gemms.to_input(ours.exp_().sub_(theirs), of_states[rows])
            of_states[rows] /= 1 + each / _USUAL_DIVERGENCE
        (of_hidden,) = torch.autograd.grad(states, hidden, of_states / len(states))
        return total / len(states), of_hidden


def _slices(count: int, size: int) -> Iterable[slice]:
    return (slice(first, first + size) for first in range(0, count, size))
