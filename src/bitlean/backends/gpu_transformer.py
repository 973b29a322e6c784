"""A transformer on a CUDA device: each step takes all sequences of a batch at once."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from bitlean.backends import gpu
from bitlean.backends.matrix import Matrix
from bitlean.backends.reference.attention import Distances
from bitlean.backends.reference.sublayers import Tokens
from bitlean.backends.reference.transformer import ReferenceEngine
from bitlean.backends.uploads import upload
from bitlean.engine.interface import Batch
from bitlean.models.sublayers import Attention


class GpuEngine(ReferenceEngine):
    def _gemm(self, rows: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        backend = gpu.linear_backend(rows.device, matrix.format, rows.dtype)
        output: Tensor = (backend.linear if backend else super()._gemm)(rows, matrix, bias)
        return output

    def _attention(
        self, attention: Attention, distances: Distances | None, qkv: list[Tensor], tokens: Tokens
    ) -> Tensor:
        longest, window = max(tokens.lengths), attention.window
        sees_all = not attention.is_causal and (window is None or window >= longest - 1)
        is_plain = attention.heads == attention.kv_heads and not (distances or attention.divisor)
        query, key, value = qkv
        is_packed = sees_all and is_plain
        if not (
            is_packed and gpu.has_packed_attention(query.device, query.dtype, attention.head_size)
        ):
            return super()._attention(attention, distances, qkv, tokens)
        starts = upload(tokens.starts, np.int32, query.device)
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
