import asyncio
import itertools
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from bitlean.cli.main import main
from bitlean.server import worker as worker_module
from bitlean.server.metrics import Metrics
from bitlean.server.settings import Settings
from bitlean.server.worker import QueuedInputs, Worker

ENDLESS = {"prompt": "a", "max_tokens": 3900, "logit_bias": {"3": -100}}


def test_batches_are_shared_and_a_long_job_starves_none():
    batches = []

    def run(sequences):
        batches.append("".join(chr(sequence.ids[0]) for sequence in sequences))
        return [1 / (letter != "!") for letter in batches[-1]]

    async def work():
        worker, loop = Worker(Settings(max_batch_tokens=8), Metrics()), asyncio.get_running_loop()
        given = [(1, "L" * 20), (1, "a"), (2, "!"), (1, "x"), (1, "bb")]
        jobs = [
            QueuedInputs(
                (key,), run, [SimpleNamespace(ids=[ord(c)]) for c in text], loop.create_future()
            )
            for key, text in given
        ]
        for job in jobs:
            worker.submit(job)
        jobs[3].done.cancel()
        worker.start()
        ends = await asyncio.gather(*(job.done for job in jobs), return_exceptions=True)
        worker.stop()
        return [type(end).__name__ for end in ends], len(jobs[0].results)

    assert asyncio.run(work()) == (
        ["NoneType", "NoneType", "ZeroDivisionError", "CancelledError", "NoneType"],
        20,
    )
    assert batches == ["LLabb", "!", "L" * 8, "L" * 8, "LL"]


def test_only_a_job_that_is_known_to_be_short_may_hold_up_the_event_loop(monkeypatch):
    clock = itertools.count(step=0.002)  # so each batch takes 2 ms
    monkeypatch.setattr(worker_module, "time", SimpleNamespace(perf_counter=lambda: next(clock)))

    def job(model, tokens, run=lambda sequences: ["result"]):
        done = asyncio.get_running_loop().create_future()
        return QueuedInputs((model,), run, [SimpleNamespace(ids=[1] * tokens)], done)

    async def work():
        worker, first = Worker(Settings(), Metrics()), job("a", 2)
        assert not worker.is_quick(first)
        worker.run_here(first)
        assert (first.done.result(), first.results) == (None, ["result"])
        others = [job("a", 19), job("a", 21), job("b", 1)]
        assert [*map(worker.is_quick, others)] == [True, False, False]
        worker._settings = Settings(max_batch_tokens=8)
        assert [worker.is_quick(job("a", tokens)) for tokens in (8, 9)] == [True, False]
        worker.run_here(failing := job("a", 1, lambda _: 1 / 0))
        assert isinstance(failing.done.exception(), ZeroDivisionError)

    asyncio.run(work())


def connect(server, body, length=None):
    data = json.dumps(body).encode()
    connection = socket.create_connection((server.base_url.host, server.base_url.port))
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
    return connection


def wait_for(server, line):
    deadline = time.monotonic() + 20
    while line not in (text := server.get("/metrics").text):
        assert time.monotonic() < deadline, text
        time.sleep(0.01)


def test_keys_limits_leaving_and_sigterm(serving):
    variables = {"API_KEY": "secret", "MAX_CONCURRENT_REQUESTS": "2", "HOSTNAME": "0.0.0.0"}
    flags = (
        "--payload-limit",
        "999",
        "--max-request-tokens",
        "50",
        "--cors-allow-origin",
        "HTTP://A:80/,https://b",
    )
    with serving("chat", *flags, env=os.environ | variables) as server:

        def ask(**body):
            return server.post("/v1/completions", json={"prompt": "a", "model": "any", **body})

        assert server.url.startswith("http://127.0.0.1:")
        assert [server.get(path).status_code for path in ("/health", "/info")] == [200, 401]
        server.headers["authorization"] = "Bearer secre"
        assert ask().json()["error"]["code"] == "invalid_api_key"
        for origin, key, status in [("a", "", 401), ("c", "", 403), ("c", "secret", 200)]:
            headers = {"origin": f"http://{origin}", "authorization": f"Bearer {key or 'none'}"}
            assert server.get("/info", headers=headers).status_code == status
        statuses = [server.get("/health", headers={"origin": f"https://{x}"}) for x in "ab"]
        assert [reply.status_code for reply in statuses] == [403, 200]
        server.headers.update({"authorization": "Bearer secret", "origin": "http://a"})
        assert ask().headers["access-control-allow-origin"] == "http://a"
        assert "secret" not in server.get("/info").text
        assert ask(prompt="7" * 51).status_code == 422
        assert server.post("/embed", content=iter([b" " * 600] * 2)).status_code == 413
        with connect(server, {}, 10**12) as connection:  # which need not be sent
            assert b" 413 " in connection.recv(99)

        with (
            connect(server, ENDLESS | {"n": 99}),
            connect(server, ENDLESS | {"n": 99, "stream": True}) as second,
        ):
            second.recv(1)
            assert (ask().status_code, ask().headers["retry-after"]) == (429, "1")
            assert server.get("/health").status_code == 200
        wait_for(server, 'te_request_failure_total{err="gone"} 2.0')
        # Had they stayed, their 198 sequences would all come before this one.
        assert server.post("/v1/completions", json={"prompt": "a"}, timeout=10).status_code == 200

        with ThreadPoolExecutor(1) as pool:
            count = int(
                float(server.get("/metrics").text.split("\nte_request_count_total ")[1].split()[0])
            )
            reply = pool.submit(ask, **ENDLESS)
            wait_for(server, f"te_request_count_total {count + 1}.0")
            server.process.send_signal(signal.SIGTERM)
            assert reply.result().json()["usage"]["completion_tokens"] == 3900
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "name a MODEL"),
        (["chat", "chat"], "name of its own"),
        (["chat", "--pooling", "cls"], "leave out --pooling"),
        (["embedder", "--default-prompt-name", "x"], "prompt"),
        (["embedder", "--api-key", ""], "protect nothing"),
        (["embedder", "--cors-allow-origin", "localhost:3000"], "is no origin"),
        (["./missing"], "no folder"),
    ],
)
def test_what_stops_the_start(flags, message, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    assert main(["serve", *flags, "--port", "0"]) == 1
    assert message in capsys.readouterr().err


def test_a_port_in_use(monkeypatch, capsys):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "none", "--port", str(taken.getsockname()[1])]) == 1
    assert "Change --host or --port" in capsys.readouterr().err
