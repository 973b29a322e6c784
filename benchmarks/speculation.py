"""Replies that copy their prompt, and prose, with speculation and without."""

import statistics
import time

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
JOBS = {
    "an edit": f"Rename `total` to `amount`. Reply with only the code.\n\n{_CODE}",
    "an extraction": f"{_TEXT}\n\nQuote, word for word, the sentences about bicycles and dogs.",
    "prose": "Write a long story about a lighthouse.",
}
ROUNDS = {"granite-4.0-350m": 9, "SmolLM3-3B": 3}


def run(report, arguments):
    rows = []
    for name in families.chosen(arguments, families.REAL):
        folder = families.folder_of(name)
        file = llama_cpp.exported(folder, f"{name}-iq4_nl", "iq4_nl", "--no-calibration")
        decoder = Decoder.from_pretrained(file)
        for job, text in JOBS.items():
            chat, times, replies = [{"role": "user", "content": text}], {True: {}, False: {}}, set()
            options = {"temperature": 0, "reasoning_effort": "none"}
            decoder.respond(chat, max_new_tokens=1, **options)  # which leaves the prompt cached
            for turn in range(ROUNDS[name]):
                for speculate in [*times][:: 1 if turn % 2 else -1]:
                    started = time.perf_counter()
                    reply = decoder.respond(chat, max_new_tokens=80, speculate=speculate, **options)
                    times[speculate][turn] = time.perf_counter() - started
                    replies.add(reply.text)
            assert len(replies) == 1, replies
            rates = (
                reply.usage.completion_tokens / statistics.median(t.values())
                for t in times.values()
            )
            rows.append(
                [
                    f"{name}, {job} of {reply.usage.completion_tokens} tokens",
                    *(f"{rate:.1f}" for rate in rates),
                    ratio(times, False, True),
                ]
            )
    report.table("Speculation", ["Tokens/s", "With", "Without", "Ratio"], rows)
