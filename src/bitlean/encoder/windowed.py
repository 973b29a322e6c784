"""The tasks that read a text to its end, in overlapping windows."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from bitlean.encoder import spans, words
from bitlean.encoder.texts import Reader, chunks
from bitlean.engine.model import Model
from bitlean.formats.floats import Floats
from bitlean.text.tokenizer import Sequence, windows


class Reading(NamedTuple):
    """One text's windows, and the way from their tokens' logits to its result."""

    sequences: list[Sequence]
    result: Callable[[list[Floats]], Any]


def results(
    model: Model, items: list[Any], read: Callable[[list[Any]], list[Reading]]
) -> Iterator[Any]:
    for readings in map(read, chunks(items)):
        outputs = model.token_outputs(sequence for one in readings for sequence in one.sequences)
        yield from finished(readings, outputs)


def finished(readings: list[Reading], outputs: Iterator[Floats]) -> list[Any]:
    return [one.result([*islice(outputs, len(one.sequences))]) for one in readings]


def for_entities(
    reader: Reader, cut: words.WordCut | None, labels: list[str], texts: list[str]
) -> list[Reading]:
    tokenizer, spaced = reader.tokenizer, [cut.spaced(text) if cut else None for text in texts]
    size, first = reader.max_length - tokenizer.special_count(1), tokenizer.place_of_last([])
    texts = [one.text if one else text for one, text in zip(spaced, texts, strict=True)]
    encodings = tokenizer.split_with_offsets(texts)

    def entities(index: int, plan: list[range], outputs: list[Floats]) -> list[spans.Entity]:
        logits = spans.merge_windows(plan, [rows[first:] for rows in outputs])
        found = spans.find_entities(texts[index], encodings[index], logits, labels)
        return words.at_raw_offsets(one, found) if (one := spaced[index]) else found

    readings = []
    for index, ids in enumerate(encoding.ids for encoding in encodings):
        plan = windows(len(ids), size)
        sequences = [tokenizer.join(ids[w.start : w.stop]) for w in plan]
        readings.append(Reading(sequences, partial(entities, index, plan)))
    return readings


def for_answers(reader: Reader, max_tokens: int, pairs: list[tuple[str, str]]) -> list[Reading]:
    tokenizer = reader.tokenizer
    room = reader.max_length - tokenizer.special_count(2)
    questions = tokenizer.split([question for question, _ in pairs])
    encodings = tokenizer.split_with_offsets([context for _, context in pairs])

    def answer(index: int, plan: list[range], first: int, outputs: list[Floats]) -> spans.Answer:
        logits = [rows[[0, *range(first, first + len(plan[0]))]] for rows in outputs]
        return spans.find_answer(pairs[index][1], encodings[index], plan, logits, max_tokens)

    readings = []
    for index, (asked, ids) in enumerate(zip(questions, (e.ids for e in encodings), strict=True)):
        kept = tokenizer.cut(asked, max(room // 2, room - len(ids)))
        reader.has_cut |= len(kept) < len(asked)
        plan, first = windows(len(ids), room - len(kept)), tokenizer.place_of_last(kept, [])
        sequences = [tokenizer.join(kept, ids[w.start : w.stop]) for w in plan]
        readings.append(Reading(sequences, partial(answer, index, plan, first)))
    return readings
