"""What logits pass through before a token is chosen."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from bitlean.decoder.sampling import Sampling
from bitlean.formats.floats import Floats

# Changes the logits in place. It takes them, all ids so far, and how many of those are the prompt.
Processor = Callable[[Floats, list[int], int], None]

# Finite, so that a token is left where a grammar allows only banned ones.
BAN = -1e5


def of_sampling(sampling: Sampling, end_ids: list[int]) -> list[Processor]:
    processors: list[Processor] = []
    if sampling.repetition_penalty not in (None, 1):
        processors.append(_RepetitionPenalty(sampling.repetition_penalty or 1))
    if sampling.logit_bias:
        ids, biases = zip(*sampling.logit_bias.items(), strict=True)
        processors.append(partial(_add, np.array(ids), np.array(biases, np.float32)))
    if sampling.frequency_penalty or sampling.presence_penalty:
        processors.append(_ReplyPenalty(sampling))
    if least := sampling.min_new_tokens:
        processors.append(partial(ban_while, end_ids, lambda total, new: new < least))
    return processors


class _RepetitionPenalty:
    """Over the prompt and the reply."""

    def __init__(self, penalty: float) -> None:
        self._penalty, self._seen, self._count = penalty, np.empty(0, np.int64), 0

    def __call__(self, logits: Floats, ids: list[int], prompt: int) -> None:
        self._seen, self._count = np.append(self._seen, ids[self._count :]), len(ids)
        own = logits[self._seen]
        logits[self._seen] = np.where(own < 0, own * self._penalty, own / self._penalty)


def _add(tokens: np.ndarray, biases: Floats, logits: Floats, ids: list[int], prompt: int) -> None:
    logits[tokens] += biases


class _ReplyPenalty:
    """For frequency and for presence."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling, self._counts, self._counted = sampling, Counter[int](), 0

    def __call__(self, logits: Floats, ids: list[int], prompt: int) -> None:
        self._counts.update(ids[prompt + self._counted :])
        self._counted = len(ids) - prompt
        if self._counts:
            penalties = self._sampling.frequency_penalty * np.array(list(self._counts.values()))
            logits[list(self._counts)] -= penalties + self._sampling.presence_penalty


def bias_ending(word: list[int], bias: float, logits: Floats, ids: list[int], prompt: int) -> None:
    """Bias the token that would complete the word."""
    if len(word) == 1 or (len(word) <= len(ids) and ids[1 - len(word) :] == word[:-1]):
        logits[word[-1]] += bias


def ban_repeated_ngrams(size: int, logits: Floats, ids: list[int], prompt: int) -> None:
    if len(ids) >= size:
        ngrams = np.lib.stride_tricks.sliding_window_view(np.array(ids), size)
        start_so = (ngrams[:, :-1] == ids[len(ids) - size + 1 :]).all(axis=1)
        logits[ngrams[start_so, -1]] += BAN


def ban_while(
    banned: Sequence[int],
    holds: Callable[[int, int], bool],
    logits: Floats,
    ids: list[int],
    prompt: int,
) -> None:
    """`holds` takes the numbers of all tokens and of the new ones."""
    if holds(len(ids), len(ids) - prompt):
        logits[list(banned)] += BAN


def end_reasoning(
    is_reasoning: Callable[[], bool],
    closer: list[int],
    most: int,
    logits: Floats,
    ids: list[int],
    prompt: int,
) -> None:
    if len(ids) - prompt >= most and is_reasoning():
        written = max(n for n in range(len(closer)) if ids[len(ids) - n :] == closer[:n])
        logits[closer[written]] -= 4 * BAN
