"""A transformer on a CUDA device: each step takes all sequences of a batch at once."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from bitlean.backends import gpu
from bitlean.backends.matrix import Matrix
from bitlean.backends.reference.attention import Distances
from bitlean.backends.reference.transformer import ReferenceEngine
from bitlean.backends.uploads import upload
from bitlean.engine.interface import Batch
from bitlean.models.spec import BlockSpec


class GpuEngine(ReferenceEngine):
    def _gemm(self, rows: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        backend = gpu.linear_backend(rows.device, matrix.format, rows.dtype)
        output: Tensor = (backend.linear if backend else super()._gemm)(rows, matrix, bias)
        return output

    def _attention(
        self,
        block: BlockSpec,
        distances: Distances | None,
        qkv: list[Tensor],
        batch: Batch,
        starts: Tensor,
    ) -> Tensor:
        longest = int(np.diff(batch.starts).max())
        sees_all = not block.is_causal and (block.window is None or block.window >= longest - 1)
        is_plain = sees_all and block.heads == block.kv_heads and not (distances or block.divisor)
        query, key, value = qkv
        if not (is_plain and gpu.has_packed_attention(query.device, query.dtype, block.head_size)):
            return super()._attention(block, distances, qkv, batch, starts)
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
