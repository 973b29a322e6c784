"""100,000 requests, a tenth of them bad, in bursts of ten times what the server takes at once."""

import asyncio
import random
import resource
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import orjson
import psutil
import uvloop

from benchmarks import data
from benchmarks.serving import MINILM, Client, request, started
from bitlean.encoder import Encoder
from bitlean.server.settings import Settings

BURST, BURSTS = 10 * Settings.max_concurrent_requests, 20
BAD = [
    (b'{"inputs": "no end', 400),
    (b'{"inputs": "\xff\xfe"}', 400),
    (b'{"inputs": ' + b"[" * 5000 + b"]" * 5000 + b"}", 422),
    ({"inputs": []}, 400),
    ({"inputs": 7.5}, 422),
    ({"inputs": ["a"] * 2049}, 422),
    ({"inputs": [[10**9]]}, 422),
    ({"inputs": "a", "dimensions": 9999}, 422),
    ({"inputs": "a", "colour": "red"}, 422),
    ({"inputs": "word " * 600, "truncate": False}, 422),
]


def watch_health(port):
    """In a process of its own, until the server ends. Return each answer's seconds."""

    async def watch():
        client, waits = Client(port), []
        while True:
            began = time.perf_counter()
            try:
                assert (await client.ask(request("/health")))[0] == 200
            except (asyncio.IncompleteReadError, ConnectionError, RuntimeError):
                return waits
            waits.append(time.perf_counter() - began)
            await asyncio.sleep(0.05)

    return uvloop.run(watch())


async def soak(port, server, texts, vectors):
    clients, chance = [Client(port) for _ in range(BURST)], random.Random(0)
    outcomes, sizes = Counter(), []

    async def one(client):
        index, is_bad = chance.randrange(len(texts)), chance.random() < 0.1
        sent, expected = chance.choice(BAD) if is_bad else ({"inputs": texts[index]}, 200)
        status, body = await client.ask(request("/embed", sent))
        reply = orjson.loads(body)
        assert status in (expected, 429), (status, reply)
        assert (
            np.array_equal(np.float32(reply[0]), vectors[index])
            if status == 200
            else reply["error"]
        )
        outcomes[status if status in (200, 429) else "bad"] += 1

    for _ in range(BURSTS):
        await asyncio.gather(*map(one, clients))
        sizes.append(server.memory_info().rss)
    for client in clients:
        client.close()
    return outcomes, sizes


def run(report, arguments):
    texts = data.sst2(arguments.data, "dev")[0]
    vectors = Encoder.from_pretrained(MINILM).embed(texts, normalize=True)
    with ProcessPoolExecutor(1) as pool, started("bitlean", MINILM) as (port, process):
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * BURST,) * 2)
        health = pool.submit(watch_health, port)
        outcomes, sizes = uvloop.run(soak(port, psutil.Process(process.pid), texts, vectors))
        is_watching = not health.done()
    waits = health.result()
    assert is_watching
    rows = {
        "Answered, with the bits of `Encoder.embed`": f"{outcomes[200]:,}",
        "Refused with 429": f"{outcomes[429]:,}",
        "Bad, and refused with 400 or 422": f"{outcomes['bad']:,}",
        "`/health`: answers, and the slowest": f"{len(waits):,}, {max(waits):.2f} s",
        "Resident after bursts 1, 5, 10 and 20": ", ".join(
            f"{sizes[i] / 1e6:.0f} MB" for i in (0, 4, 9, 19)
        ),
    }
    report.show("Bursts of requests", ["", ""], rows.items())
