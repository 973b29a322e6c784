"""Which rows go into a step together, and their padding."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

IGNORED = -100  # as a label

Batches = list[list[int]]
Tokens = dict[str, Any]  # arrays of one length


def generator_for(seed: int, epoch: int) -> torch.Generator:
    """So that an epoch's order can be made again when a run resumes."""
    return torch.Generator().manual_seed(seed + 1_000_003 * epoch)


def of_like_length(lengths: list[int], size: int, generator: torch.Generator) -> Batches:
    """Unfinished runs rely on this order."""
    from transformers.trainer_pt_utils import get_length_grouped_indices

    order = get_length_grouped_indices(lengths, size, generator=generator)
    # That order runs from long to short over and over; a short batch stays last.
    shuffled = torch.randperm(len(order) // size, generator=generator).tolist()
    batches = (order[batch * size : (batch + 1) * size] for batch in [*shuffled, len(shuffled)])
    return [batch for batch in batches if batch]


def without_duplicates(
    rows: Sequence[Iterable[Hashable]], size: int, generator: torch.Generator
) -> Batches:
    """No two rows of a batch share a text, which would be its own negative."""
    batches: Batches = []
    last_with: dict[Hashable, int] = {}
    later: dict[int, int] = {}  # from a full batch to one after it
    for row in torch.randperm(len(rows), generator=generator).tolist():
        place, passed = max(last_with.get(text, -1) for text in rows[row]) + 1, []
        while place in later:
            passed.append(place)
            place = later[place]
        later.update(dict.fromkeys(passed, place))
        if place == len(batches):
            batches.append([])
        batches[place].append(row)
        if len(batches[place]) == size:
            later[place] = place + 1
        last_with.update(dict.fromkeys(rows[row], place))
    return [batches[index] for index in torch.randperm(len(batches), generator=generator)]


def as_tokens(**columns: Sequence[int]) -> Tokens:
    return {name: np.array(values, np.int32) for name, values in columns.items()}


def padded(
    rows: list[Tokens], pad_id: int, device: torch.device, on_left: bool = False
) -> dict[str, Tensor]:
    lengths = np.array([len(row["input_ids"]) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    mask = mask[:, ::-1] if on_left else mask
    batch = {"attention_mask": mask.astype(np.int64)}
    for name in rows[0]:
        filler = {"input_ids": pad_id, "labels": IGNORED}.get(name, 0)
        batch[name] = np.full(mask.shape, filler, np.int64)
        batch[name][mask] = np.concatenate([row[name] for row in rows])
    return {name: torch.from_numpy(values).to(device) for name, values in batch.items()}
