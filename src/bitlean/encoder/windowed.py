"""The tasks that read a text to its end, in overlapping windows."""

from collections.abc import Iterator
from itertools import islice

from bitlean.encoder import spans
from bitlean.encoder.texts import Reader, chunks
from bitlean.engine.model import Model
from bitlean.text.tokenizer import windows


def entities(
    model: Model, reader: Reader, texts: list[str], labels: list[str]
) -> Iterator[list[spans.Entity]]:
    tokenizer = reader.tokenizer
    size, first = reader.max_length - tokenizer.special_count(1), tokenizer.place_of_last([])
    for chunk in chunks(texts):
        encodings = tokenizer.split_with_offsets(chunk)
        plans = [(encoding.ids, windows(len(encoding), size)) for encoding in encodings]
        outputs = model.token_outputs(
            tokenizer.join(ids[w.start : w.stop]) for ids, plan in plans for w in plan
        )
        for text, encoding, (_, plan) in zip(chunk, encodings, plans, strict=True):
            logits = [rows[first:] for rows in islice(outputs, len(plan))]
            yield spans.find_entities(text, encoding, spans.merge_windows(plan, logits), labels)


def answers(
    model: Model, reader: Reader, pairs: list[tuple[str, str]], max_tokens: int
) -> Iterator[spans.Answer]:
    tokenizer = reader.tokenizer
    room = reader.max_length - tokenizer.special_count(2)
    for chunk in chunks(pairs):
        questions = tokenizer.split([question for question, _ in chunk])
        encodings = tokenizer.split_with_offsets([context for _, context in chunk])
        plans = []
        for asked, encoding in zip(questions, encodings, strict=True):
            kept = tokenizer.cut(asked, max(room // 2, room - len(encoding)))
            reader.has_cut |= len(kept) < len(asked)
            plans.append((kept, encoding.ids, windows(len(encoding), room - len(kept))))
        outputs = model.token_outputs(
            tokenizer.join(kept, ids[w.start : w.stop]) for kept, ids, plan in plans for w in plan
        )
        for (_, context), encoding, (kept, _, plan) in zip(chunk, encodings, plans, strict=True):
            first = tokenizer.place_of_last(kept, [])
            places = [0, *range(first, first + len(plan[0]))]
            logits = [rows[places] for rows in islice(outputs, len(plan))]
            yield spans.find_answer(context, encoding, plan, logits, max_tokens)
