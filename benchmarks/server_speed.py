"""MiniLM over HTTP, beside the engine alone and ONNX Runtime behind the same server."""

import asyncio
import statistics
from functools import partial

import uvloop

from benchmarks import data
from benchmarks.serving import MINILM, Client, request, started
from benchmarks.timing import speedup, time_in_turns
from bitlean.encoder import Encoder

CLIENTS, EACH, ALONE = 16, 8, 100
# How it uses the threads, and the tokens of a padded batch.
PEER_SETTINGS = [f"{way}-{budget}" for way in (0, 1) for budget in (128, 256, 512, 1024)]
ENGINE, PEER = "`Encoder.embed`, no server", "ONNX Runtime int8, the same server"


def load(port, model, groups, clients):
    """As OpenAI's client asks, in base64."""
    shared = {"model": model, "encoding_format": "base64"}
    requests = [request("/v1/embeddings", shared | {"input": texts}) for texts in groups]

    async def one(waiting):
        client = Client(port)
        for sent in waiting:
            status, body = await client.ask(sent)
            assert status == 200, body
        client.close()

    async def all_of_them():
        waiting = iter(requests)
        await asyncio.gather(*(one(waiting) for _ in range(clients)))

    return lambda: uvloop.run(all_of_them())


def at_its_best(make):
    calls = {name: make(name) for name in PEER_SETTINGS}
    times = time_in_turns(calls, rounds=2, warm_ups=0, slow=9, pause=0.1)
    return calls[min(times, key=lambda name: min(times[name].values()))]


def run(report, arguments):
    texts = data.sst2(arguments.data, "dev")[0][: 6 * CLIENTS * EACH]
    (encoder := Encoder.from_pretrained(MINILM)).progress = False
    peer = [*[MINILM] * len(PEER_SETTINGS), "--served-model-name", ",".join(PEER_SETTINGS)]
    found = []
    with (
        started("bitlean", MINILM) as (ours, _),
        started("benchmarks.onnx_server", *peer) as (theirs, _),
    ):
        for groups, clients, engine in (
            (
                [texts[i : i + EACH] for i in range(0, len(texts), EACH)],
                CLIENTS,
                partial(encoder.embed, texts),
            ),
            (texts[:ALONE], 1, lambda: [encoder.embed(text) for text in texts[:ALONE]]),
        ):
            calls = {
                "bitlean": load(ours, MINILM, groups, clients),
                ENGINE: engine,
                PEER: at_its_best(partial(load, theirs, groups=groups, clients=clients)),
            }
            found.append(time_in_turns(calls, rounds=11, warm_ups=1, slow=9, pause=0.2))
    (many, one), rows = found, []
    rates = {name: len(texts) / statistics.median(many[name].values()) for name in many}
    for name in many:
        beside = f" ({speedup(many, name):.2f}x)" if name != "bitlean" else ""
        wait = statistics.median(one[name].values()) / ALONE
        rows.append([name, f"{rates[name]:,.0f}{beside}", f"{1e3 * wait:.2f} ms"])
    report.table("Serving MiniLM", ["", "16 clients, sentences/s", "One sentence"], rows)
    report.headline(
        "Serving MiniLM to 16 clients",
        f"{rates['bitlean']:,.0f} sentences/s",
        f"ONNX Runtime, {rates[PEER]:,.0f}",
        speedup(many, PEER),
    )
