"""Guessing a reply's next tokens from where the prompt or the reply had the same ones before.

A step checks all guesses at once. Each token is still drawn from the model's own logits, and a
guess only counts if it is that token. So no reply changes, with or without a seed.
"""

MOST_GUESSES = 15
_KEY = 3  # the last tokens, by which earlier places are found
_PLACES_TRIED = 8
_LEAST_MATCH, _LONGEST_MATCH = _KEY, 32


class Lookup:
    """One sequence's. After poor guesses it asks for a longer match, and so backs off."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, ...], list[int]] = {}  # those that follow each key
        self._known, self._needed = _KEY, _LEAST_MATCH

    def guesses(self, ids: list[int], most: int) -> list[int]:
        for place in range(self._known, len(ids)):
            self._places.setdefault(tuple(ids[place - _KEY : place]), []).append(place)
        self._known = max(len(ids), _KEY)
        places = self._places.get(tuple(ids[-_KEY:]), [])[-_PLACES_TRIED:]
        length, place = max(((_match(ids, place), place) for place in places), default=(0, 0))
        if length < self._needed:
            return []
        # The longer a copy has run, the longer it tends to go on.
        return ids[place : place + min(length - self._needed + 3, most)]

    def learn(self, guessed: int, right: int) -> None:
        # A guess costs about a third of a step.
        change = 2 if 3 * right < guessed else -1
        self._needed = min(max(self._needed + change, _LEAST_MATCH), _LONGEST_MATCH)


def _match(ids: list[int], place: int) -> int:
    """How many of the last tokens also stand before that place."""
    length, most = _KEY, min(place, _LONGEST_MATCH + MOST_GUESSES)
    while length < most and ids[place - length - 1] == ids[-length - 1]:
        length += 1
    return length
