"""From texts to vectors, in bulk and one sentence at a time."""

import statistics
from functools import partial

import numpy as np
import torch
import transformers

from benchmarks import data
from benchmarks.encoder_peers import PEERS, THREADS, embed
from benchmarks.serving import MINILM
from benchmarks.timing import ratio, speedup, time_in_turns
from bitlean.encoder import Encoder

TOKEN_BUDGETS = (256, 1024, 4096)
ALONE = 25  # sentences
ONE_SENTENCE = "One sentence"


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def one_by_one(function, texts):
    return np.concatenate([function([text]) for text in texts])


def fastest(calls):
    times = time_in_turns(dict(enumerate(calls)), rounds=2, warm_ups=0, slow=1.5)
    return min(times, key=lambda index: min(times[index].values()))


def at_its_best(runs, splitter, texts, alone):
    if alone or len(texts) == 1:
        functions = [partial(one_by_one, partial(embed, run, splitter, 1)) for run in runs]
    else:
        functions = [partial(embed, run, splitter, size) for run in runs for size in TOKEN_BUDGETS]
    if len(functions) == 1:
        return functions[0]
    return functions[fastest([partial(f, texts[: -(-len(texts) // 2)]) for f in functions])]


def plot(report, model, points):
    with report.plot("speed_against_error") as axes:
        axes.axhline(points.pop("transformers fp32")[1], color="grey", linestyle=":")
        del points["bitlean float"]
        points.pop("transformers bf16", None)
        for name, point in points.items():
            axes.scatter(*point, s=60, color="C0" if name == "bitlean" else "grey")
            offset = -16 if name.startswith("ONNX") else 8  # it lies close to CTranslate2
            axes.annotate(name, point, (0, offset), textcoords="offset points", ha="center")
        axes.set(
            xscale="log", xlim=(2e-4, 3e-2), ylim=(0, 1.15 * max(y for _, y in points.values()))
        )
        axes.set(xlabel="Error: 1 - cosine to float32", ylabel="Tokens per second")
        axes.set_title(
            f"{model.partition('/')[2]} in int8; dotted: transformers in float32", size=9
        )


def compare(report, arguments, name, workloads, makers):
    """`workloads` makes the texts of each from a tokenizer. Return each runtime's error and speed
    on the first."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    workloads = workloads(tokenizer)
    calibration = tokenizer(data.sst2(arguments.data, "train")[0][:300]).input_ids
    splitter = tokenizer.backend_tokenizer
    splitter.no_padding()
    splitter.no_truncation()
    ours = {
        "bitlean": Encoder.from_pretrained(name),
        "bitlean float": Encoder.from_pretrained(name, None),
    }
    if not ours["bitlean"].quant:
        ours = {"bitlean": ours["bitlean"], "bitlean int8": Encoder.from_pretrained(name, "int8")}
    peers = {peer: make(name, calibration) for peer, make in makers.items()}
    torch.set_num_threads(THREADS)  # a peer shares torch's OpenMP, and changes its setting

    points, table = {}, {contender: [contender] for contender in [*ours, *peers]}
    for workload, texts in workloads.items():
        alone = workload == ONE_SENTENCE
        functions = {n: partial(one_by_one, e.embed) if alone else e.embed for n, e in ours.items()}
        functions |= {n: at_its_best(runs, splitter, texts, alone) for n, runs in peers.items()}
        vectors = {n: function(texts) for n, function in functions.items()}
        calls = {n: partial(function, texts) for n, function in functions.items()}
        times = time_in_turns(
            calls,
            rounds=11 if texts[1:] else 3,
            slow=3.0 if texts[1:] else 15,
            warm_ups=0,
            pause=0.1,
        )
        assert torch.get_num_threads() == THREADS
        tokens = sum(map(len, tokenizer(texts).input_ids))
        for contender, row in table.items():
            seconds = statistics.median(times[contender].values())
            figure = f"{seconds / ALONE * 1e3:.2f} ms" if alone else f"{tokens / seconds:,.0f}"
            row.append(
                figure if contender == "bitlean" else f"{figure} ({ratio(times, contender)})"
            )
            if contender not in points:
                cosine = cosines(vectors[contender], vectors["transformers fp32"]).mean()
                row.insert(1, f"{cosine:.4f}")
                points[contender] = 1 - cosine, tokens / seconds
        if name == MINILM and workload == next(iter(workloads)):
            peer = min(peers, key=partial(speedup, times))
            own, theirs = (f"{points[who][1]:,.0f}" for who in ("bitlean", peer))
            job = "Embedding sentences with MiniLM"
            report.headline(job, f"{own} tokens/s", f"{peer}, {theirs}", speedup(times, peer))
    report.table(name, ["Runtime", "Cosine", *workloads], table.values())
    return points


def usual_workloads(folder, sentence_count, passage_count, tokenizer):
    sentences = data.sst2(folder, "dev")[0]
    return {
        "Sentences, tokens/s": sentences[:sentence_count],
        "Passages, tokens/s": data.passages(folder, tokenizer, passage_count, 256),
        ONE_SENTENCE: sentences[:ALONE],
    }


def run(report, arguments):
    workloads = partial(usual_workloads, arguments.data, 400, 32)
    plot(report, MINILM, compare(report, arguments, MINILM, workloads, PEERS))
