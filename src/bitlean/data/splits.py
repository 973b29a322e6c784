"""Keeping what a model is measured on apart from what it is trained on."""

import hashlib
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from bitlean.data.messages import log

Item = TypeVar("Item")


def text_key(*texts: str) -> bytes:
    """Equal for texts that differ only in case or spacing, and for a pair in either order."""
    plain = sorted(" ".join(text.casefold().split()) for text in texts)
    return hashlib.blake2b("\n".join(plain).encode(), digest_size=16).digest()


def hold_out(
    items: list[Item],
    keys: Sequence[Hashable] | None,
    labels: list[str],
    share: float,
    seed: int,
    limit: int | None = None,
) -> tuple[list[Item], list[Item]]:
    """Hold out about this share of each label, and never all of one. Equal keys stay together."""
    groups = defaultdict(list)
    for index, key in enumerate(keys or range(len(items))):
        groups[key].append(index)
    by_label = defaultdict(list)
    for group in groups.values():
        by_label[labels[group[0]]].append(group)

    generator, left, held = random.Random(seed), Counter(labels), set[int]()
    for candidates in by_label.values():
        wanted = min(int(share * sum(map(len, candidates))), limit or len(items))
        for group in generator.sample(candidates, min(wanted, len(candidates))):
            counts = Counter(labels[index] for index in group)
            if len(group) <= 2 * wanted and all(left[label] > n for label, n in counts.items()):
                held.update(group)
                left.subtract(counts)
                wanted -= len(group)
    train = [item for index, item in enumerate(items) if index not in held]
    return train, [items[index] for index in sorted(held)]


def warn_of_overlap(train: Iterable[bytes], evaluation: list[bytes], path: str) -> None:
    """Count the keys of `evaluation` that are also trained on."""
    if count := sum(map(set(train).__contains__, evaluation)):
        log.warning(
            f"{path}: {count:,} of its {len(evaluation):,} texts are also trained on, so the score "
            "flatters the model"
        )
