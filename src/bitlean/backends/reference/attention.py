"""Attention over one sequence in plain PyTorch, in memory that is linear in its length."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from bitlean.engine.interface import PAGE_TOKENS, Batch, Cache
from bitlean.formats.layouts import padded_width
from bitlean.models.spec import BlockSpec
from bitlean.numerics.int8_codes import round_rows

_QUERIES_AT_ONCE = 256


class Distances(NamedTuple):
    buckets: Tensor
    bias: Tensor | None  # as backends/transformer.py gives these two
    factors: Tensor | None


def attend(
    block: BlockSpec, distances: Distances | None, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """From [tokens, heads, head_size] to [tokens, width]."""
    length, group, scale = len(queries), block.heads // block.kv_heads, 1 / block.score_divisor
    queries = queries.transpose(0, 1)[None]
    keys, values = (
        part.transpose(0, 1).repeat_interleave(group, 0)[None] for part in (keys, values)
    )
    if block.window is None and not distances:
        context = scaled_dot_product_attention(
            queries, keys, values, is_causal=block.is_causal, scale=scale
        )
        return context[0].transpose(0, 1).flatten(1)

    before = length if block.window is None else block.window
    after = 0 if block.is_causal else before
    places, parts = torch.arange(length, device=queries.device), []
    for first in range(0, length, _QUERIES_AT_ONCE):
        asking = slice(first, first + _QUERIES_AT_ONCE)
        seen = slice(max(first - before, 0), asking.stop + after)
        offsets = places[None, seen] - places[asking, None]
        terms = torch.where((-before <= offsets) & (offsets <= after), 0.0, -torch.inf)[None]
        if distances:
            index = offsets + len(distances.buckets) // 2
            terms = terms + _relative(
                distances, index, queries[0, :, asking], keys[0, :, seen], scale
            )
        parts.append(
            scaled_dot_product_attention(
                queries[:, :, asking],
                keys[:, :, seen],
                values[:, :, seen],
                terms[None].to(queries.dtype),
                scale=scale,
            )
        )
    return torch.cat(parts, 2)[0].transpose(0, 1).flatten(1)


def attend_cached(
    block: BlockSpec, layer: int, qkv: list[Tensor], batch: Batch, cache: Cache
) -> Tensor:
    """A page holds [layer][token][key or value][head][element], in float32."""
    queries, keys, values = qkv
    if cache.is_rounded:
        size = block.head_size
        values = round_rows(torch.nn.functional.pad(values, (0, padded_width(size) - size)))
        keys, values = keys.clamp(-65504, 65504).half().float(), values[..., :size]
    new, contexts = torch.stack([keys, values], 1), []
    for pages, start, end in zip(cache.pages, batch.starts, batch.starts[1:], strict=False):
        shape = -1, PAGE_TOKENS, *new.shape[1:]
        own = [torch.from_numpy(page).view(torch.float32).view(shape)[layer] for page in pages]
        places = torch.from_numpy(batch.positions[start:end])
        for place, pair in zip(places.tolist(), new[start:end], strict=True):
            own[place // PAGE_TOKENS][place % PAGE_TOKENS] = pair
        seen = torch.cat(own)[: places[-1] + 1].permute(1, 2, 0, 3)
        behind = places[:, None] - torch.arange(seen.shape[2])
        mask = (behind >= 0) & (True if block.window is None else behind <= block.window)
        context = scaled_dot_product_attention(
            queries[start:end].transpose(0, 1),
            seen[0],
            seen[1],
            mask,
            scale=1 / block.score_divisor,
            enable_gqa=True,
        )
        contexts.append(context.transpose(0, 1).flatten(1))
    return torch.cat(contexts)


def _relative(
    distances: Distances, index: Tensor, queries: Tensor, keys: Tensor, scale: float
) -> Tensor:
    if distances.bias is not None:
        return distances.bias[:, index]
    assert distances.factors is not None
    their_queries, their_keys = distances.factors
    buckets = distances.buckets[index].expand(len(queries), -1, -1)
    of_queries = (queries.float() @ their_keys).gather(2, buckets)
    of_keys: Tensor = (keys.float() @ their_queries).mT.gather(1, buckets)
    return of_keys.add_(of_queries) * scale
