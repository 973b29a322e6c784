"""Where each block of a language model keeps what it has seen of a sequence."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitlean.formats.layouts import padded_width
from bitlean.models.spec import ModelSpec
from bitlean.models.sublayers import Attention, DeltaNet, ShortConvolution

Page = NDArray[np.uint8]
PAGE_TOKENS = 64


class Pool(NamedTuple):
    """Blocks with the same window share pages: a page has PAGE_TOKENS tokens of each."""

    window: int | None
    page_bytes: int


class CacheLayout(NamedTuple):
    pools: tuple[Pool, ...]
    state_bytes: int  # of all blocks without attention
    # Of each block: its pool, its offset in a page or in the state, and the bytes of a rounded key.
    places: NDArray[np.int64]
    is_rounded: bool  # values to int8, and rotated keys to int8 or int16


@dataclass
class Memory:
    """What the model has seen of one sequence. A token's position is its place there."""

    pages: list[list[Page | None]]  # of each pool, with None for those before its window
    state: Page
    length: int = 0
    is_long: bool = False  # for LongRoPE
    adapter: int = 0  # its number in the engine, or 0 for none
    spare: dict[int, list[Page]] = field(default_factory=dict)  # pages set aside, by their pool


class Cache(NamedTuple):
    """That of a batch's sequences, with room for their new tokens."""

    layout: CacheLayout
    memories: list[Memory]


def cache_layout(spec: ModelSpec, is_rounded: bool) -> CacheLayout:
    """As csrc/ops/cache.h and csrc/transformer/recurrence.h lay each block's part out."""
    page_bytes: dict[int | None, int] = {}  # by the window
    places: list[tuple[int, int, int]] = []
    state_bytes = 0
    for block in spec.blocks:
        mixer = block.sublayers[0]
        if isinstance(mixer, ShortConvolution | DeltaNet):
            places.append((0, state_bytes, 0))
            state_bytes += 4 * padded_width(mixer.history)
            if isinstance(mixer, DeltaNet):
                state_bytes += (
                    4 * mixer.value_heads * mixer.key_size * padded_width(mixer.value_size)
                )
            continue
        assert isinstance(mixer, Attention)
        if mixer.source is not None:
            places.append(places[mixer.source])
            continue
        offset = page_bytes.setdefault(mixer.window, 0)
        # A bias or a norm's gain can dwarf the rest of a key, which int8 would then lose.
        has_bias = spec.biased is None or "qkv" in spec.biased
        key_bytes = 2 if has_bias or "key_norm" in block.names else 1
        width = padded_width(mixer.head_size)
        places.append((list(page_bytes).index(mixer.window), offset, key_bytes))
        token = (key_bytes + 1) * width + 8 if is_rounded else 8 * width
        page_bytes[mixer.window] += mixer.kv_heads * PAGE_TOKENS * token
    pools = tuple(Pool(*pair) for pair in page_bytes.items())
    return CacheLayout(pools, state_bytes, np.array(places, np.int64), is_rounded)
