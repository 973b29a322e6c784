"""What programs pay for: schemas, the parser and the routes, fairness, and the cache's budget."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import psutil

from benchmarks import families, llama_cpp, serving
from benchmarks.timing import speedup
from bitlean.chat.prompting import Chat
from bitlean.decoder import Decoder
from bitlean.decoder.sampling import Sampling
from bitlean.decoder.scheduler import Scheduler

ROUNDS, NEW = 9, 64
STORY = [{"role": "user", "content": "Write a long story about a lighthouse."}]
_TEXT = {"type": "string", "minLength": 2000}
_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"type": "string"}}
_PEOPLE = {
    "type": "array",
    "items": {"type": "object", "properties": _PERSON, "required": [*_PERSON]},
}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": _PEOPLE["items"]}}]
JOBS = {
    "A schema of one long text": Chat(STORY, schema=_TEXT),
    "A schema of records": Chat(
        [{"role": "user", "content": "List 30 made-up people in JSON."}],
        schema=_PEOPLE | {"minItems": 30},
    ),
    "Free text beside tools": Chat(STORY, TOOLS),
}


def granite():
    folder = families.folder_of(name := "granite-4.0-350m")
    return llama_cpp.exported(folder, f"{name}-iq4_nl", "iq4_nl", "--no-calibration")


def steps_in_turns(generator, prompts, temperature):
    """The seconds of each step of some replies, which take turns, and each one's tokens."""
    no_call = {generator.tokenization.tokenizer.token_to_id("<tool_call>"): -100}
    sampling = Sampling(10**4, 10**4, temperature, seed=0, logit_bias=no_call, speculate=False)
    schedulers, times = {}, {name: [] for name in prompts}
    for name, prompt in prompts.items():
        schedulers[name] = Scheduler(generator.model)
        schedulers[name].waiting.append(generator.start(prompt, sampling))
        schedulers[name].step()
    for _ in range(150):
        for name, scheduler in schedulers.items():
            known, started = len(scheduler.running[0].ids), time.perf_counter()
            ((one, _),) = scheduler.step()
            times[name].append((time.perf_counter() - started, len(one.ids) - known))
    return {name: sum(t for t, _ in own) / sum(n for _, n in own) for name, own in times.items()}


def report_schemas(report, decoder):
    rows, generator = [], decoder.generator
    for name, chat in JOBS.items():
        prompt, cells = generator.chats.prompt(chat), []
        for temperature in (0, 1):
            found = steps_in_turns(generator, {"held": prompt, "free": prompt.ids}, temperature)
            cells.append(
                f"{1000 * found['held']:.1f} ms ({found['held'] / found['free'] - 1:+.1%})"
            )
        rows.append([name, *cells])
    report.table("A token under a grammar", ["Beside a token without", "Greedy", "Sampled"], rows)


def report_routes(report, decoder, client):
    """Each streams the same greedy tokens."""
    ids = decoder.generator.chats.prompt(Chat(STORY)).ids
    asked = {"messages": STORY, "stream": True, "temperature": 0, "max_tokens": NEW}
    bodies = {
        "/v1/chat/completions": asked,
        "/v1/responses": {
            "input": STORY,
            "stream": True,
            "temperature": 0,
            "max_output_tokens": NEW,
        },
        "/v1/messages": asked,
        "/api/chat": {"messages": STORY, "options": {"temperature": 0, "num_predict": NEW}},
    }
    times = {name: {} for name in ("generate", *bodies)}
    for turn in range(-1, 2 * ROUNDS):
        for name in [*times][:: 1 if turn % 2 else -1]:
            time.sleep(0.01)  # for the other process's threads to fall asleep
            started = time.perf_counter()
            if name == "generate":
                decoder.generate(ids, max_new_tokens=NEW)
            else:
                client.post(name, json=bodies[name]).raise_for_status()
            if turn >= 0:
                times[name][turn] = time.perf_counter() - started
    rows = [[f"`{name}`", f"{speedup(times, name, 'generate') - 1:+.1%}"] for name in bodies]
    report.table("The parser and the routes", ["Streamed", "Time beside `Decoder.generate`"], rows)


def report_pause(report, client):
    arrivals, is_done = [], threading.Event()

    def follow():
        asked = {"prompt": "Once upon a time", "max_tokens": 4000, "stream": True, "seed": 0}
        with client.stream(
            "POST", "/v1/completions", json=asked | {"logit_bias": {"100257": -100}}
        ) as reply:
            for _ in reply.iter_lines():
                arrivals.append(time.perf_counter())
                if is_done.is_set():
                    return

    (stream := threading.Thread(target=follow)).start()
    time.sleep(1)
    started = time.perf_counter()
    client.post(
        "/v1/completions", json={"prompt": [*range(1000, 5096)], "max_tokens": 1}
    ).raise_for_status()
    seconds = time.perf_counter() - started
    is_done.set()
    stream.join()
    pause = max(b - a for a, b in pairwise(arrivals) if b > started)
    row = ["A prompt of 4,096", f"{seconds:.1f} s", f"{pause:.2f} s ({pause / seconds:.1%})"]
    report.table("Fairness", ["", "Its time", "The longest pause of another stream"], [row])


def report_budget(report, decoder):
    held, size = 4, decoder.generator.model.memories.size
    budget = held * size(256)

    def ask(index):
        body = {
            "prompt": [1000 + index] * (5000 if index < 0 else 180),
            "max_tokens": 24,
            "seed": 0,
        }
        return client.post("/v1/completions", json=body).status_code

    with (
        serving.started("bitlean", str(granite()), "--cache-memory", str(budget)) as (
            port,
            process,
        ),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
        ThreadPoolExecutor(64) as pool,
    ):
        # So that the weights and the kernels' workspace are resident already.
        client.post("/v1/completions", json={"prompt": [5] * 512, "max_tokens": 1})
        before = psutil.Process(process.pid).memory_info().rss - size(512)
        replies = [pool.submit(ask, index) for index in range(-2, 10 * held)]
        peak = counted = 0
        while not all(reply.done() for reply in replies):
            peak = max(peak, psutil.Process(process.pid).memory_info().rss - before)
            metric = re.search(r"^bitlean_cache_bytes (.*)", client.get("/metrics").text, re.M)
            counted = max(counted, float(metric[1]))
            time.sleep(0.05)
    statuses = [reply.result() for reply in replies]
    row = [
        f"{len(statuses)}, of which {held} fit at once",
        statuses.count(200),
        statuses.count(400),
    ]
    header = [
        "Requests",
        "Answered",
        "Refused as too long",
        "Budget",
        "The caches' peak",
        "Resident, over the idle server",
    ]
    report.table(
        "The cache's budget",
        header,
        [[*map(str, row), *(f"{n / 1e6:.1f} MB" for n in (budget, counted, peak))]],
    )


def run(report, arguments):
    report_schemas(report, decoder := Decoder.from_pretrained(granite()))
    with (
        serving.started("bitlean", str(granite())) as (port, _),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        report_routes(report, decoder, client)
        report_pause(report, client)
    report_budget(report, decoder)
