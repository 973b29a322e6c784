"""Guessing a reply's next tokens from where the prompt or the reply had the same ones before.

A step checks all guesses at once. Each token is still drawn from the model's own logits, and a
guess only counts if it is that token. So no reply changes, with or without a seed.
"""

from typing import NamedTuple

MOST_GUESSES = 15
_KEY = 3  # the last tokens, by which earlier places are found
_PLACES_TRIED = 8
_LEAST_MATCH, _LONGEST_MATCH = _KEY, 32
_LONG_COPY, _LONGEST_EDIT = 6, 8  # in tokens


class _Copy(NamedTuple):
    source: int  # the place of the token that would be copied next
    target: int  # the place that it would take
    length: int  # so far


class Lookup:
    """One sequence's. After poor guesses it asks for a longer match, and so backs off."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, ...], list[int]] = {}  # those that follow each key
        self._known, self._needed = _KEY, _LEAST_MATCH
        self._guessed = _Copy(0, 0, 0)
        self._broken: _Copy | None = None  # the last long copy, as it was when a guess failed
        self._replaced: dict[int, int] = {}  # an edit tends to replace a token everywhere

    def guesses(self, ids: list[int], most: int) -> list[int]:
        if (copy := self._broken) and ids[copy.target : copy.target + 1] == [ids[copy.source]]:
            self._replaced.pop(ids[copy.source], None)  # it has stayed this time
        for place in range(self._known, len(ids)):
            self._places.setdefault(tuple(ids[place - _KEY : place]), []).append(place)
        self._known = max(len(ids), _KEY)
        places = self._places.get(tuple(ids[-_KEY:]), [])[-_PLACES_TRIED:]
        length, place = max([self._resumed(ids), *((self._match(ids, p), p) for p in places)])
        if length < self._needed:
            return []
        self._guessed = _Copy(place, len(ids), length)
        # The longer a copy has run, the longer it tends to go on.
        count = min(3 + (length - self._needed) * 3 // 4, most)
        return [self._replaced.get(token, token) for token in ids[place : place + count]]

    def learn(self, guessed: int, right: int) -> None:
        # A guess costs about a third of a step.
        change = 2 if 3 * right < guessed else -1
        self._needed = min(max(self._needed + change, _LEAST_MATCH), _LONGEST_MATCH)
        copy = _Copy(*(number + right for number in self._guessed))
        if right < guessed and copy.length >= _LONG_COPY:
            self._broken = copy

    def _resumed(self, ids: list[int]) -> tuple[int, int]:
        """An edit changes a few tokens and copies on, so just after one, a token's match will do.

        Gives the length that the match is worth, and its place.
        """
        if not self._broken or (since := len(ids) - self._broken.target) > _LONGEST_EDIT:
            return 0, 0
        source = self._broken.source
        places = range(source, min(source + _LONGEST_EDIT + 1, len(ids)))
        place = max(places, key=lambda p: (self._match(ids, p), -abs(p - source - since)))
        if not (length := self._match(ids, place)):
            return 0, 0
        if since == 2 and place == source + 2:
            self._replaced[ids[source]] = ids[-2]
        return length + _KEY, place

    def _match(self, ids: list[int], place: int) -> int:
        """How many of the last tokens also stand before that place, or replace those that do."""
        for length in range(most := min(place, _LONGEST_MATCH + MOST_GUESSES)):
            earlier = ids[place - length - 1]
            if ids[-length - 1] not in (earlier, self._replaced.get(earlier)):
                return length
        return most
