"""From texts to vectors, in bulk and one sentence at a time."""

import statistics
from functools import partial

import numpy as np
import torch
import transformers

from benchmarks import data
from benchmarks.encoder_peers import PEERS, THREADS, embed
from benchmarks.timing import ratio, time_in_turns
from bitlean.encoder import Encoder

# And how many of the sentences and passages make a turn.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": (400, 32),
    "google-bert/bert-base-uncased": (100, 10),
}
TOKEN_BUDGETS = (256, 1024, 4096)
ALONE = 25  # sentences


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def one_by_one(function, texts):
    return np.concatenate([function([text]) for text in texts])


def fastest(calls):
    times = time_in_turns(dict(enumerate(calls)), rounds=2, warm_ups=0, slow=1.5)
    return min(times, key=lambda index: min(times[index].values()))


def at_its_best(runs, splitter, texts, alone):
    if alone:
        functions = [partial(one_by_one, partial(embed, run, splitter, 1)) for run in runs]
    else:
        functions = [partial(embed, run, splitter, size) for run in runs for size in TOKEN_BUDGETS]
    return functions[
        fastest([partial(function, texts[: len(texts) // 2]) for function in functions])
    ]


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


def run(report, arguments):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name, (sentence_count, passage_count) in MODELS.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        sentences = data.sst2(arguments.data, "dev")[0]
        workloads = {
            "sentences": sentences[:sentence_count],
            "256-token passages": data.passages(arguments.data, tokenizer, passage_count, 256),
            "one sentence": sentences[:ALONE],
        }
        calibration = tokenizer(data.sst2(arguments.data, "train")[0][:300]).input_ids
        splitter = tokenizer.backend_tokenizer
        splitter.no_padding()
        splitter.no_truncation()
        ours = {
            "bitlean": Encoder.from_pretrained(name),
            "bitlean float": Encoder.from_pretrained(name, None),
        }
        peers = {peer: make(name, calibration) for peer, make in PEERS.items()}
        torch.set_num_threads(THREADS)  # a peer shares torch's OpenMP, and changes its setting

        points = {}
        table = {contender: [contender] for contender in [*ours, *peers]}
        for workload, texts in workloads.items():
            alone = workload == "one sentence"
            functions = {
                n: partial(one_by_one, e.embed) if alone else e.embed for n, e in ours.items()
            }
            functions |= {n: at_its_best(runs, splitter, texts, alone) for n, runs in peers.items()}
            vectors = {n: function(texts) for n, function in functions.items()}
            calls = {n: partial(function, texts) for n, function in functions.items()}
            times = time_in_turns(calls, rounds=11, slow=3.0, warm_ups=0, pause=0.1)
            assert torch.get_num_threads() == THREADS
            tokens = sum(map(len, tokenizer(texts).input_ids))
            for contender, row in table.items():
                seconds = statistics.median(times[contender].values())
                figure = f"{seconds / ALONE * 1e3:.2f} ms" if alone else f"{tokens / seconds:,.0f}"
                row.append(
                    figure
                    if contender == "bitlean"
                    else f"{figure} ({ratio(times, contender, 'bitlean')})"
                )
                if workload == "sentences":
                    cosine = cosines(vectors[contender], vectors["transformers fp32"]).mean()
                    row.insert(1, f"{cosine:.4f}")
                    points[contender] = 1 - cosine, tokens / seconds
        header = ["Runtime", "Cosine", "Sentences, tokens/s", "Passages, tokens/s", "One sentence"]
        report.table(name, header, table.values())
        if name == next(iter(MODELS)):
            plot(report, name, points)
