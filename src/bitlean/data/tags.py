"""Between the tags of words and the entities that they mark."""

from collections.abc import Iterable

OUTSIDE = "O"
_BEGINNINGS, _ENDINGS = "BSU", "ELSU"


def split_tag(tag: str) -> tuple[str, str]:
    """Its place in an entity, which is "" for a plain tag, and its label."""
    return (tag[0], tag[2:]) if tag[:1] in "BIELSU" and tag[1:2] == "-" else ("", tag)


def entities_of(tags: Iterable[str]) -> list[tuple[str, int, int]]:
    """Each one's label, and its first and last word. Tags may be IO, BIO, BIOES or BILOU."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for index, tag in enumerate(tags):
        place, label = split_tag(tag)
        if tag != OUTSIDE:
            goes_on = is_open and (place or "I") not in _BEGINNINGS and found[-1][0] == label
            found.append((label, found.pop()[1] if goes_on else index, index))
        is_open = tag != OUTSIDE and (place or "I") not in _ENDINGS
    return found
