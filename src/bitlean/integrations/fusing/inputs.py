"""From the arguments of a host's forward to packed tokens."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitlean.integrations.fusing.patching import Obstacle
from bitlean.models.spec import ModelSpec

FOLLOWED = (
    *("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids"),
    *("use_cache", "return_dict", "cache_position", "logits_to_keep"),
)


class Tokens(NamedTuple):
    """Where a batch's tokens are, without its padding."""

    shape: torch.Size  # of the padded batch
    places: Tensor  # of the tokens, in that batch flattened
    starts: NDArray[np.int64]
    positions: Tensor

    @property
    def has_padding(self) -> bool:
        return len(self.places) < self.shape.numel()

    def of(self, padded: Tensor) -> Tensor:
        """As a batch of one."""
        whole = padded.expand(*self.shape, *padded.shape[2:]).flatten(0, 1)
        return whole.index_select(0, self.places)[None]

    def padded(self, rows: Tensor) -> Tensor:
        """The batch again, with zeros for its padding."""
        if self.has_padding:
            rows = rows.new_zeros(self.shape.numel(), rows.shape[1]).index_copy_(
                0, self.places, rows
            )
        return rows.reshape(*self.shape, -1)


def pack(spec: ModelSpec, given: dict[str, Any], has_cache: bool) -> Tokens:
    """`has_cache` says whether the host's own forward would make a key-value cache."""
    ids, mask, positions = map(given.get, ("input_ids", "attention_mask", "position_ids"))
    source = given.get("inputs_embeds") if ids is None else ids
    if (
        source is None
        or (ids is not None and "inputs_embeds" in given)
        or source.ndim != (3 if ids is None else 2)
    ):
        raise Obstacle("it needs either input_ids or inputs_embeds, as a batch")
    shape = source.shape[:2]
    if mask is not None and not (
        isinstance(mask, Tensor) and mask.shape == shape and ((mask == 0) | (mask == 1)).all()
    ):
        raise Obstacle("attention_mask is not a 1 or a 0 for each token")
    is_token = np.ones(shape, bool) if mask is None else (mask != 0).numpy()
    if not is_token.any():
        raise Obstacle("the batch has no token")
    is_first = is_token & (is_token.cumsum(1) == 1)
    has_gaps = (np.diff(is_token, prepend=False) & is_token & ~is_first).any()
    if has_gaps and spec.depends_on_distance:
        raise Obstacle("attention_mask has padding between tokens")

    if positions is None:
        positions = torch.arange(shape[1], device="cpu").expand(shape)
        if spec.padding_id is not None:
            counts = (
                torch.ones(shape, dtype=torch.long, device="cpu")
                if ids is None
                else ids != spec.padding_id
            )
            positions = counts.cumsum(1) * counts + spec.padding_id
    elif positions.shape[-1] != shape[1] or positions.numel() not in (shape[1], shape.numel()):
        raise Obstacle("position_ids has not one position for each token")
    elif mask is None and (jumps := positions.diff() != 1).any():
        # Texts that share a row. With a cache, transformers reads them as one.
        if not spec.is_causal:
            raise Obstacle("position_ids jump, and attention is not causal")
        if len(spec.attentions) < len(spec.blocks):
            raise Obstacle("position_ids jump, which its recurrent layers do not see")
        if not has_cache:
            is_first[:, 1:] |= jumps.numpy()
    places = torch.from_numpy(np.flatnonzero(is_token))
    starts = np.append(np.flatnonzero(is_first[is_token]), len(places)).astype(np.int64)
    positions = positions.expand(shape).flatten()[places]
    if positions.min() < 0 or max(positions.max() + 1, np.diff(starts).max()) > spec.positions:
        raise Obstacle(f"a text goes past max_position_embeddings, {spec.positions}")
    return Tokens(shape, places, starts, positions)
