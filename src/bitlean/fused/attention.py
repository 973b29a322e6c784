"""Attention in a fused block, forward and backward."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitlean.engine.description import describe_attention
from bitlean.fused.workspace import Workspace, address, kept_rows
from bitlean.models.sublayers import HEAD_NORMS, Attention
from bitlean.native import abi
from bitlean.native import training_abi as jobs


class Sequences(NamedTuple):
    """The packed rows of a batch. Tables cover every position, and every distance."""

    starts: NDArray[np.int64]
    positions: Tensor  # int32, of each token, into `rope`
    rope: Tensor | None  # a row for each position: its cosines, then its sines
    buckets: Tensor | None  # int32, of each distance, into the tensor "factors"


class AttentionPass:
    """It uses the tensors "distance_bias" and "factors" of engine/distances.py, if given."""

    def __init__(
        self,
        work: Workspace,
        attention: Attention,
        epsilon: float,
        sequences: Sequences,
        dropout: jobs.Dropout,
        tensors: dict[str, Tensor],
    ) -> None:
        self._work, self._spec, self._sequences = work, attention, len(sequences.starts) - 1
        self._bias, self._factors = tensors.get("distance_bias"), tensors.get("factors")
        relative = abi.Relative()
        if self._bias is not None:
            relative = abi.Relative(self._bias.shape[1] // 2, bias=self._bias.data_ptr())
        if self._factors is not None and (buckets := sequences.buckets) is not None:
            queries, keys = (part.data_ptr() for part in self._factors)
            relative = abi.Relative(
                len(buckets) // 2, self._factors.shape[-1], None, buckets.data_ptr(), keys, queries
            )
        norms = (abi.Norm(address(tensors.get(f"{name}.gain"))) for name in HEAD_NORMS)
        self._job = jobs.AttentionPass(
            describe_attention(attention, -1, *norms, relative),
            *(work.is_int8, epsilon, dropout, sequences.starts.ctypes.data, self._sequences),
            sequences.positions.data_ptr(),
            address(sequences.rope),
        )

    def _run(self, kernel: str, kept: Tensor | None, qkv: Tensor, context: Tensor) -> None:
        self._job.kept = kept_rows(kept, len(qkv))
        self._job.qkv, self._job.context = qkv.data_ptr(), context.data_ptr()
        self._work.run(kernel, self._job)

    def forward(self, qkv: Tensor, kept: Tensor | None, context: Tensor) -> None:
        self._run("attention_forward", kept, qkv, context)

    def backward(self, grad: Tensor, kept: Tensor, of_qkv: Tensor) -> dict[str, Tensor]:
        """Fills in `of_qkv`, and returns the gradients of its own tensors."""
        spec, job = self._spec, self._job
        of_gains = grad.new_zeros(2, spec.head_size)
        job.norm_gains = of_gains.data_ptr()
        if self._bias is not None:
            job.by_distance = (
                by_distance := grad.new_zeros(self._sequences, *self._bias.shape)
            ).data_ptr()
        if self._factors is not None:
            by_bucket = grad.new_zeros(2, len(grad), spec.heads, self._factors.shape[-1])
            job.queries_by_bucket, job.keys_by_bucket = (part.data_ptr() for part in by_bucket)
        self._run("attention_backward", kept, of_qkv, grad)

        grads = {f"{name}.gain": gain for name, gain in zip(HEAD_NORMS, of_gains, strict=True)}
        if self._bias is not None:
            grads["distance_bias"] = by_distance.sum(0)
        if self._factors is not None:  # queries meet its keys, and keys its queries
            shape = (len(grad), 3, spec.heads, spec.head_size)
            of_qkv.view(shape)[:, :2] += torch.einsum(
                "sthb,shdb->tshd", by_bucket, self._factors.flip(0)
            )
            rows = kept.view(shape)[:, :2].float()
            grads["factors"] = torch.einsum("sthb,tshd->shdb", by_bucket, rows).flip(0)
        return grads
