"""The encoder on a CUDA device: each step takes all sequences of a batch at once."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from bitlean.backends import gpu
from bitlean.backends.encoder import Batch
from bitlean.backends.matrix import Matrix
from bitlean.backends.reference.encoder import ReferenceEngine
from bitlean.backends.uploads import upload


class GpuEngine(ReferenceEngine):
    def _product(self, rows: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        backend = gpu.linear_backend(rows.device, matrix.format, rows.dtype)
        output: Tensor = (backend.linear if backend else super()._product)(rows, matrix, bias)
        return output

    def _attention(self, qkv: Tensor, batch: Batch, starts: Tensor) -> Tensor:
        heads, head_size = self._architecture.heads, self._architecture.head_size
        if not gpu.has_packed_attention(qkv.device, qkv.dtype, head_size):
            return super()._attention(qkv, batch, starts)
        query, key, value = qkv.view(len(qkv), 3, heads, head_size).unbind(1)
        longest = int(np.diff(batch.starts).max())
        context = varlen.varlen_attn(query, key, value, starts, starts, longest, longest)
        assert isinstance(context, Tensor)
        return context.flatten(1)

    def _pooled(self, name: str, states: Tensor, batch: Batch, unpooled: int) -> Tensor:
        starts, lengths = batch.starts[:-1], np.diff(batch.starts)
        skipped = np.minimum(unpooled, lengths - 1)
        if name in ("cls", "lasttoken"):
            places = starts + (skipped if name == "cls" else lengths - 1)
            return states[upload(places, np.int64, states.device)]
        places = np.arange(len(states)) - starts.repeat(lengths)
        weights = (places >= skipped.repeat(lengths)) * (
            places + 1 if name == "weightedmean" else 1
        )
        totals = np.add.reduceat(weights, starts) ** (0.5 if name == "mean_sqrt_len_tokens" else 1)
        shares = upload(weights / totals.repeat(lengths), np.float32, states.device)[:, None]
        terms = states.masked_fill(shares == 0, -torch.inf) if name == "max" else states * shares
        offsets = upload(batch.starts, np.int64, states.device)
        return torch.segment_reduce(
            terms, "max" if name == "max" else "sum", offsets=offsets, unsafe=True
        )
