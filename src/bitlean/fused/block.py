"""Plain attention and an MLP, or one of the two, as one autograd Function.

Its tensors go by name: those of each LinearPlan and of AttentionPass, and NORM.gain and NORM.bias
for each norm. All but the linear layers' weights are contiguous float32.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bitlean.backends.cpu.tensors import rows_of
from bitlean.engine.interface import ACTIVATIONS
from bitlean.fused.attention import AttentionPass, Sequences
from bitlean.fused.function import run_pass
from bitlean.fused.linear import Linear, LinearPlan
from bitlean.fused.workspace import Workspace, address, kept_rows
from bitlean.models.spec import ModelSpec
from bitlean.models.sublayers import Attention, Mlp, Sublayer
from bitlean.native import abi
from bitlean.native import training_abi as jobs

_NO_DROPOUT = jobs.Dropout()


class BlockPlan(NamedTuple):
    """All that one call of a block needs, but for its tensors."""

    work: Workspace
    model: ModelSpec
    sublayers: tuple[Sublayer, ...]
    sequences: Sequences
    linears: dict[str, LinearPlan]
    dropouts: dict[str, jobs.Dropout]  # by the places of BlockSpec.dropouts
    # The rows that are wanted, if not all. After attention, only these are worked out.
    read: Tensor | None = None


def run_block(plan: BlockPlan, hidden: Tensor, tensors: dict[str, Tensor]) -> Tensor:
    """`hidden` is contiguous float32, with a row for each token."""
    return run_pass(partial(BlockPass, plan), hidden, tensors)


class BlockPass:
    """Forward, it adds what it keeps to `tensors`. Backward, it finds that there."""

    def __init__(self, plan: BlockPlan, tensors: dict[str, Tensor], keeps: bool) -> None:
        self._plan, self._work, self._tensors = plan, plan.work, tensors
        self._width, self._keeps = plan.model.hidden, keeps
        self._all_rows = int(plan.sequences.starts[-1])
        self._read_rows = self._all_rows if plan.read is None else len(plan.read)
        self.grads: dict[str, Tensor] = {}

    def forward(self, hidden: Tensor) -> Tensor:
        *earlier, last = self._plan.sublayers
        for sublayer in earlier:
            hidden = self._sublayer(sublayer, hidden, self._buffer("middle", self._read_rows))
        rows = self._read_rows if isinstance(last, Attention) else len(hidden)
        return self._sublayer(last, hidden, hidden.new_empty(rows, self._width))

    def backward(self, grad: Tensor, wanted: set[str]) -> Tensor:
        first, *later = self._plan.sublayers
        for sublayer in later:
            grad = self._sublayer_backward(
                sublayer, grad, self._buffer("middle", len(grad)), wanted
            )
        rows = self._all_rows if isinstance(first, Attention) else len(grad)
        return self._sublayer_backward(first, grad, grad.new_empty(rows, self._width), wanted)

    def _attention(self, attention: Attention) -> AttentionPass:
        plan, dropout = self._plan, self._dropout("scores")
        return AttentionPass(
            plan.work, attention, plan.model.epsilon, plan.sequences, dropout, self._tensors
        )

    def _sublayer(self, sublayer: Sublayer, hidden: Tensor, result: Tensor) -> Tensor:
        name, (first, last), rows = sublayer.place, self._linears(sublayer), len(hidden)
        input = self._norm(f"{name}_input", hidden, self._buffer("input", rows), always_keeps=True)
        wide = first.forward(input, self._buffer("wide", rows, first.outputs))
        if isinstance(sublayer, Attention):
            inner = self._buffer("inner", rows, last.inputs)
            kept = self._keep("qkv", rows, first.outputs, is_sensitive=True)
            self._attention(sublayer).forward(wide, kept, inner)
            if (read := self._plan.read) is not None:
                inner, hidden, rows = inner[read], hidden[read], len(read)
            self._norm("context", inner, inner, always_keeps=True)
        else:
            halves = first.outputs // last.inputs
            inner = self._buffer("inner", rows, last.inputs) if halves > 1 else wide
            self._activation(sublayer, self._keep("up", halves * rows, last.inputs), wide, inner)
        branch = last.forward(inner, self._buffer("branch", rows))
        branch = self._norm(f"{name}_output", branch, branch)
        if sublayer.output_scale != 1:
            branch *= sublayer.output_scale

        job = self._norm_job(f"{name}_sum", self._dropout(name))
        job.input, job.residual = rows_of(branch), hidden.data_ptr()
        if job.norm.gain:
            job.kept = kept_rows(self._keep(f"{name}_sum", rows, self._width), rows)
            job.output = result.data_ptr()
        else:
            job.sum = result.data_ptr()
        self._work.run("norm_forward", job)
        return result

    def _sublayer_backward(
        self, sublayer: Sublayer, grad: Tensor, result: Tensor, wanted: set[str]
    ) -> Tensor:
        """`grad` has only the rows that were read, and `result` those of the sublayer's input."""
        name, (first, last), rows = sublayer.place, self._linears(sublayer), len(grad)
        dropout, of_sum, of_branch = self._dropout(name), grad, grad
        if dropout.probability or self._has(f"{name}_sum") or not self._has(f"{name}_input"):
            of_sum = result if rows == len(result) else torch.empty_like(grad)
            of_branch = self._buffer("branch", rows) if dropout.probability else of_sum
            self._norm_backward(f"{name}_sum", grad, of_sum, dropout=dropout, dropped=of_branch)
        if sublayer.output_scale != 1:
            of_branch = torch.mul(
                of_branch, sublayer.output_scale, out=self._buffer("branch", rows)
            )
        if self._has(f"{name}_output"):
            branch = self._buffer("branch", rows)
            of_branch = self._norm_backward(f"{name}_output", of_branch, branch)

        # The gradient of `inner` gives way to `inner` itself, worked out again.
        inner = last.to_input(of_branch, self._buffer("inner", rows, last.inputs))
        of_wide = self._buffer("wide", len(result), first.outputs)
        if isinstance(sublayer, Attention):
            of_context = inner
            if rows < len(result):
                of_sum = self._spread(of_sum, result)
                of_context = self._spread(inner, self._buffer("context", len(result), last.inputs))
            self.grads |= self._attention(sublayer).backward(
                of_context, self._tensors["kept.qkv"], of_wide
            )
            if last.needs_input(wanted):
                self._restore("context", inner)
        else:
            restored = inner if last.needs_input(wanted) else None
            self._activation(sublayer, self._tensors["kept.up"], of_wide, restored, inner)
        self.grads |= last.to_parameters(of_branch, inner, wanted)

        input = self._buffer("input", len(result))
        if self._has(f"{name}_input"):
            of_input = first.to_input(of_wide, input)
            self._norm_backward(f"{name}_input", of_input, result, other=of_sum)
        else:
            first.to_input(of_wide, result, adds=True)
        if first.needs_input(wanted):
            self._restore(f"{name}_input", input)
        self.grads |= first.to_parameters(of_wide, input, wanted)
        return result

    def _spread(self, of_read: Tensor, of_all: Tensor) -> Tensor:
        """The rows that were not read have no gradient."""
        assert self._plan.read is not None
        return of_all.zero_().index_copy_(0, self._plan.read, of_read)

    def _linears(self, sublayer: Sublayer) -> list[Linear]:
        return [
            Linear(self._work, self._plan.linears[n], self._tensors)
            for n in (sublayer.first, sublayer.last)
        ]

    def _buffer(self, name: str, rows: int, width: int | None = None) -> Tensor:
        return self._work.buffers.floats(name, rows, width or self._width)

    def _dropout(self, place: str) -> jobs.Dropout:
        return self._plan.dropouts.get(place, _NO_DROPOUT)

    def _keep(self, name: str, rows: int, width: int, is_sensitive: bool = False) -> Tensor | None:
        """Room for an activation, if there will be a backward pass."""
        if not self._keeps:
            return None
        self._tensors[f"kept.{name}"] = kept = self._work.room_to_keep(rows, width, is_sensitive)
        return kept

    def _activation(
        self,
        mlp: Sublayer,
        kept: Tensor | None,
        wide: Tensor,
        inner: Tensor | None,
        grad: Tensor | None = None,
    ) -> None:
        """From `wide` to `inner`. With a `grad` it starts from `kept`, and `wide` gets its own."""
        assert isinstance(mlp, Mlp)
        job = jobs.ActivationPass(
            *(mlp.inner, mlp.is_gated, ACTIVATIONS.index(mlp.activation), self._dropout("inner")),
            *(kept_rows(kept, len(wide)), wide.data_ptr(), address(inner), address(grad)),
        )
        self._work.run("activation_pass", job)

    def _has(self, norm: str) -> bool:
        return f"{norm}.gain" in self._tensors

    def _norm_job(
        self, name: str, dropout: jobs.Dropout = _NO_DROPOUT, width: int | None = None
    ) -> jobs.NormPass:
        norm = abi.Norm(
            *(address(self._tensors.get(f"{name}.{kind}")) for kind in ("gain", "bias"))
        )
        model = self._plan.model
        return jobs.NormPass(width or self._width, model.is_rms, model.epsilon, norm, dropout)

    def _norm(self, name: str, rows: Tensor, result: Tensor, always_keeps: bool = False) -> Tensor:
        """Without such a norm, it returns `rows`."""
        if self._has(name) or (always_keeps and self._keeps):
            job = self._norm_job(name, width=rows.shape[1])
            job.input, job.kept = (
                rows_of(rows),
                kept_rows(self._keep(name, len(rows), job.width), len(rows)),
            )
            job.output = result.data_ptr() if self._has(name) else None
            self._work.run("norm_forward", job)
        return result if self._has(name) else rows

    def _restore(self, name: str, result: Tensor) -> None:
        """What `_norm` returned."""
        job = self._norm_job(name, width=result.shape[1])
        job.input = kept_rows(self._tensors[f"kept.{name}"], len(result))
        setattr(job, "output" if self._has(name) else "sum", result.data_ptr())
        self._work.run("norm_forward", job)

    def _norm_backward(
        self,
        name: str,
        grad: Tensor,
        result: Tensor,
        other: Tensor | None = None,
        dropout: jobs.Dropout = _NO_DROPOUT,
        dropped: Tensor | None = None,
    ) -> Tensor:
        """`other` is added to the result, and `dropped` gets that after `dropout`."""
        forward = self._norm_job(name, dropout)
        forward.kept = kept_rows(self._tensors.get(f"kept.{name}"), len(grad))
        gain, bias = grad.new_empty(self._width), grad.new_empty(self._width)
        self.grads |= {f"{name}.gain": gain, f"{name}.bias": bias}
        results = result, dropped if dropout.probability else None, gain, bias
        self._work.run(
            "norm_backward", jobs.NormGradient(forward, *map(address, (grad, other, *results)))
        )
        return result
