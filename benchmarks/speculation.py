"""Replies that copy their prompt, and prose, with speculation and without."""

import statistics
import time
from functools import partial

import transformers

from benchmarks import families, llama_cpp
from benchmarks.timing import ratio
from bitlean.decoder import Decoder

_CODE = """def average_price(items, discount):
    total = 0
    for item in items:
        if item.price > 0 and item.in_stock:
            total += item.price * (1 - discount)
    if not items:
        raise ValueError("there are no items to average")
    return round(total / len(items), 2)
"""
_TEXT = (
    "The ferry leaves the north pier at seven, and takes two hours in calm weather. Bicycles "
    "travel free of charge, but they must be booked a day ahead and locked to the rack on the "
    "lower deck. The cafe opens once the ship has left the harbour. Dogs are welcome on all open "
    "decks, and must be kept on a short lead from boarding until the ramp is down again."
)
_LETTER = (
    "Dear Ms Okafor, thank you for your order of six oak chairs. The chairs leave our workshop on "
    "Tuesday and should reach you by Friday. Please check the chairs for marks before you sign, "
    "because the carrier will not take them back afterwards. Oil the chairs once a year."
)
JOBS = {
    "an edit of code": f"Rename `total` to `amount`. Reply with only the code.\n\n{_CODE}",
    "an edit of prose": f"Replace chairs by tables. Reply with only the text.\n\n{_LETTER}",
    "an extraction": f"{_TEXT}\n\nQuote, word for word, the sentences about bicycles and dogs.",
    "prose": "Write a long story about a lighthouse.",
}
ROUNDS = {"granite-4.0-350m": 9, "SmolLM3-3B": 7, "1.1B": 7}


def in_step(streams):
    """The seconds and text of each. The one that is behind goes on, so both meet the same host."""
    seconds, texts = dict.fromkeys(streams, 0.0), dict.fromkeys(streams, "")
    while streams:
        name, started = min(streams, key=lambda name: len(texts[name])), time.perf_counter()
        event = next(streams[name], None)
        seconds[name] += time.perf_counter() - started
        if event is None:
            del streams[name]
        else:
            texts[name] += event.text
    return seconds, texts


def measured(decoder, name, job, most=80):
    """The table's row, and the reply."""
    chat, times = [{"role": "user", "content": JOBS[job]}], {True: {}, False: {}}
    respond = partial(
        decoder.respond, chat, max_new_tokens=most, temperature=0, reasoning_effort="none"
    )
    reply = respond()  # which leaves the prompt cached
    for turn in range(ROUNDS[name]):
        order = [*times][:: 1 if turn % 2 else -1]
        seconds, texts = in_step({on: respond(speculate=on, stream=True) for on in order})
        for on in times:
            assert texts[on] == reply.text, (texts[on], reply.text)
            times[on][turn] = seconds[on]
    count = reply.usage.completion_tokens
    rates = (f"{count / statistics.median(t.values()):.1f}" for t in times.values())
    return [f"{name}, {job}, {count} tokens", *rates, ratio(times, False, True)], reply.text


def dictate(script, logits, ids, prompt):
    logits[script[len(ids) - prompt]] += 1e4


def run(report, arguments):
    rows, replies = [], {}
    for name in families.chosen(arguments, families.REAL):
        folder = families.folder_of(name)
        file = llama_cpp.exported(folder, f"{name}-iq4_nl", "iq4_nl", "--no-calibration")
        decoder = Decoder.from_pretrained(file)
        for job in JOBS:
            row, replies[job] = measured(decoder, name, job)
            rows.append(row)

    # Random weights cannot copy, so a bias on each step's logits makes them give the last model's
    # replies. Guessing knows nothing of it.
    decoder = Decoder.from_pretrained(folder := llama_cpp.large(), "int4")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for job, text in replies.items():
        script = tokenizer.encode(text, add_special_tokens=False)
        decoder.generator.settings.biases[:] = [partial(dictate, script)]
        row, reply = measured(decoder, "1.1B", job, len(script))
        assert reply == text, (reply, text)
        rows.append(row)
    report.table("Speculation", ["Tokens/s", "With", "Without", "Ratio"], rows)
