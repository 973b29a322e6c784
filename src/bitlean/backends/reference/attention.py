"""Attention over one sequence in plain PyTorch, in memory that is linear in its length."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from bitlean.engine.cache_layout import PAGE_TOKENS, Cache
from bitlean.formats.layouts import padded_width, rotation_for
from bitlean.models.sublayers import Attention
from bitlean.numerics.int8_codes import round_rows
from bitlean.numerics.rotation import rotate

_QUERIES_AT_ONCE = 256


class Distances(NamedTuple):
    buckets: Tensor
    bias: Tensor | None  # as backends/transformer.py gives these two
    factors: Tensor | None


def attend(
    attention: Attention,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    distances: Distances | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """From [tokens, heads, head_size] to [tokens, width], for the last keys' queries."""
    length, earlier = len(keys), len(keys) - len(queries)
    group, scale = attention.heads // attention.kv_heads, 1 / attention.score_divisor
    queries = queries.transpose(0, 1)[None]
    keys, values = (
        part.transpose(0, 1).repeat_interleave(group, 0)[None] for part in (keys, values)
    )
    if attention.window is None and not (distances or earlier) and sinks is None:
        context = scaled_dot_product_attention(
            queries, keys, values, None, dropout, attention.is_causal, scale=scale
        )
        return context[0].transpose(0, 1).flatten(1)

    before = length if attention.window is None else attention.window
    after = 0 if attention.is_causal else before
    places, parts = torch.arange(length, device=queries.device), []
    for first in range(earlier, length, _QUERIES_AT_ONCE):
        asking = slice(first, first + _QUERIES_AT_ONCE)
        seen = slice(max(first - before, 0), asking.stop + after)
        some = [
            queries[:, :, first - earlier :][:, :, :_QUERIES_AT_ONCE],
            keys[:, :, seen],
            values[:, :, seen],
        ]
        offsets = places[None, seen] - places[asking, None]
        terms = torch.where((-before <= offsets) & (offsets <= after), 0.0, -torch.inf)[None]
        if distances:
            index = offsets + len(distances.buckets) // 2
            terms = terms + _relative(distances, index, some[0][0], some[1][0], scale)
        if sinks is not None:  # as one more key and value, of zeros
            some[1:] = (pad(part, (0, 0, 0, 1)) for part in some[1:])
            column = sinks[:, None, None].expand(-1, terms.shape[1], 1)
            terms = torch.cat([terms.expand(len(sinks), -1, -1), column], 2)
        mask = terms[None].to(queries.dtype)
        parts.append(
            scaled_dot_product_attention(some[0], some[1], some[2], mask, dropout, scale=scale)
        )
    return torch.cat(parts, 2)[0].transpose(0, 1).flatten(1)


def with_cached(
    attention: Attention, index: int, cache: Cache, keys: Tensor, values: Tensor, lengths: list[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Add a block's keys and values to each sequence's pages, and yield all that those have.

    The block's part of a page holds [token][key or value][head][element], in float32.
    """
    pool, offset, key_bytes = cache.layout.places[index]
    if cache.layout.is_rounded:
        size, width = attention.head_size, padded_width(attention.head_size)
        values = round_rows(pad(values, (0, width - size)))[..., :size]
        if key_bytes == 1:
            turned = rotate(pad(keys, (0, width - size)), rotation := rotation_for(width))
            keys = rotate(round_rows(turned), rotation)[..., :size]
    pairs = torch.stack([keys, values], 1)
    size = PAGE_TOKENS * pairs[0].nbytes
    for memory, new in zip(cache.memories, pairs.split(lengths), strict=True):
        kept = [page for page in memory.pages[pool] if page is not None]
        parts = (torch.from_numpy(page[offset : offset + size]) for page in kept)
        pages = [part.view(torch.float32).view(PAGE_TOKENS, *new.shape[1:]) for part in parts]
        first = memory.length - PAGE_TOKENS * (len(memory.pages[pool]) - len(kept))
        for place, pair in enumerate(new, first):
            pages[place // PAGE_TOKENS][place % PAGE_TOKENS] = pair
        seen = torch.cat(pages)[: first + len(new)]
        yield seen[:, 0], seen[:, 1]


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
