"""Decoder beside llama.cpp: generating, reading a prompt, several sequences, and memory."""

import statistics
import subprocess
import sys
import time

from benchmarks import llama_cpp
from benchmarks.timing import ratio, speedup
from bitlean.decoder import Decoder
from bitlean.measuring.machine import memory_speed

PROMPT = 512
# On a shared host the memory's speed can halve within seconds, and generating waits for it.
PROMPT_ROUNDS, GENERATING_ROUNDS = 3, 7
PEERS = {"int4": ("q4_0", "iq4_nl"), "int8": ("q8_0",)}
MEMORY = """
import sys
import gguf
from bitlean.decoder import Decoder
def read(key): return int(open("/proc/self/status").read().split(key)[1].split()[0]) * 1024
before, decoder = read("VmRSS:"), Decoder.from_pretrained(sys.argv[1])
decoder.generate(list(range(5, 485)), max_new_tokens=32, min_new_tokens=32, speculate=False)
layout = decoder.generator.model.memories.layout
cache = layout.state_bytes + 8 * sum(pool.page_bytes for pool in layout.pools)
print(read("VmRSS:") - before, read("VmHWM:") - before, cache)
"""


def timed(decoder, prompts, new):
    started = time.perf_counter()
    # Random weights repeat themselves, which speculation would skip.
    options = {"reuse_prefix": False, "speculate": False, "temperature": 0}
    decoder.generate(prompts, max_new_tokens=new, min_new_tokens=new, **options)
    return time.perf_counter() - started


def compare(arguments, decoder, files, scheme, new, with_eight=True):
    timed(decoder, [5] * PROMPT, 2)
    step_bytes = decoder.generator.model.step_bytes
    for work, prompt, count in (("generating", 0, new), ("a prompt of 512", PROMPT, 0)):
        times = {(kind, flash): {} for kind in PEERS[scheme] for flash in (0, 1)}
        ours, eight, shares = {}, {}, []
        for turn in range(GENERATING_ROUNDS if count else PROMPT_ROUNDS):
            for kind, flash in times:
                times[kind, flash][turn] = llama_cpp.seconds(
                    arguments, files[kind], flash, prompt, count
                )
            ours[turn] = timed(decoder, list(range(5, 5 + (prompt or 1))), count or 1)
            if count and with_eight:
                eight[turn] = timed(decoder, [[5 + i] for i in range(8)], count) / 8
            if count:
                shares.append(step_bytes * count / ours[turn] / memory_speed())
            if turn:  # a setting that has twice been far behind does not run again
                least = min(min(own.values()) for own in times.values())
                times = {key: own for key, own in times.items() if min(own.values()) < 1.15 * least}
        best = min(times, key=lambda key: statistics.median(times[key].values()))
        both = {"bitlean": ours, "peer": times[best], "eight": eight}
        rates = {
            name: (prompt or count) / statistics.median(t.values()) for name, t in both.items() if t
        }
        peer = f"{rates['peer']:.1f}, in {best[0].upper()}"
        row = [f"{scheme}, {work}", f"{rates['bitlean']:.1f}", peer, ratio(both, "peer")]
        if not count:
            yield [*row, "", ""]
            continue
        together = (
            f"{rates['eight']:.1f} ({speedup(both, 'bitlean', 'eight'):.2f}x)" if eight else ""
        )
        yield [*row, f"{statistics.median(shares):.0%}", together]


def memory(file):
    """The file, the cache, and what is resident after 512 tokens and at the peak."""
    printed = subprocess.check_output([sys.executable, "-c", MEMORY, file])
    size, (held, peak, cache) = file.stat().st_size, map(int, printed.split())
    beside = (f"{n / 1e6:,.0f} MB ({n / (size + cache) - 1:+.0%})" for n in (held, peak))
    return [f"{size / 1e6:,.0f} MB", f"{cache / 1e6:.0f} MB", *beside]


def run(report, arguments):
    header = ["Tokens/s", "bitlean", "llama.cpp", "Ratio", "Of the memory's speed", "8 at once"]
    folder, rows = llama_cpp.large(), []
    files = {
        kind: llama_cpp.exported(folder, f"1.1B-{kind}", kind, "--no-calibration")
        for kind in ("q4_0", "iq4_nl", "q8_0")
    }
    for scheme in PEERS:
        rows += compare(arguments, Decoder.from_pretrained(folder, scheme), files, scheme, 24)
    cells = report.table("Decoder, 1.1B", header, rows)
    for work in ("generating", "a prompt of 512"):
        own = cells[f"int4, {work}"]
        peer, speed = own["llama.cpp"].partition(",")[0], float(own["Ratio"][:-1])
        job = f"1.1B weights in 4 bits, {work}"
        report.headline(job, f"{own['bitlean']} tokens/s", f"llama.cpp, {peer}", speed)

    rows = [[kind.upper(), *memory(files[kind])] for kind in ("iq4_nl", "q8_0")]
    report.show("Decoder's memory", ["", "File", "Cache", "Resident", "At its peak"], rows)
