"""Classifiers with no flags, beside frozen embeddings with logistic regression, and SetFit."""

import contextlib
import sys
import tempfile
import time
import warnings

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

import bitlean
from benchmarks import labelled
from benchmarks.recipes import MINILM
from bitlean.encoder import Encoder

# For each number of rows, our seeds and SetFit's at most. The longest runs take minutes each.
SEEDS = {32: (3, 3), 200: (3, 1), 1000: (3, 0), None: (3, 0)}
STRENGTHS = (1, 10, 100)  # scikit-learn's C


def column(rows, key):
    return [row[key] for row in rows]


def accuracy(found, test):
    return 100 * float(np.mean(np.array(found) == column(test, "label")))


def ours(train, test, seed):
    """Returns the accuracy, and the seconds from loading to the saved model."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        bitlean.finetune(MINILM, train, folder, "classification", seed=seed)
        seconds = time.perf_counter() - started
        found = Encoder.from_pretrained(folder).classify(column(test, "text"))
    return accuracy(column(found, "label"), test), seconds


def setfit(train, test, seed):
    """With the 20 pairs of each kind for a row of its paper. Its default takes all pairs."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        started, model = time.perf_counter(), SetFitModel.from_pretrained(MINILM)
        quiet = {"save_strategy": "no", "report_to": "none", "show_progress_bar": False}
        arguments = TrainingArguments(folder, num_iterations=20, seed=seed, **quiet)
        has_bf16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        if has_bf16:
            body = model.model_body[0]
            body.forward = torch.autocast("cpu", torch.bfloat16)(body.forward)
        Trainer(model, arguments, Dataset.from_list(train)).train()
        model.save_pretrained(folder)
        seconds = time.perf_counter() - started
    return accuracy(model.predict(column(test, "text")), test), seconds


def frozen(vectors, strength, train, test):
    fitted = LogisticRegression(C=strength, max_iter=1000)
    fitted.fit([vectors[row["text"]] for row in train], column(train, "label"))
    return accuracy(fitted.predict([vectors[row["text"]] for row in test]), test)


def runs_of(trainer, samples, test):
    """A row for each sample: the accuracy, and the seconds."""
    with contextlib.redirect_stdout(sys.stderr):
        return np.array([trainer(train, test, seed) for seed, train in enumerate(samples)])


def rows_for(name, rows, test):
    texts = column(rows + test, "text")
    vectors = dict(zip(texts, SentenceTransformer(MINILM).encode(texts), strict=True))
    for size, (seeds, setfit_seeds) in SEEDS.items():
        samples = [labelled.sample(rows, size, seed) for seed in range(seeds)]
        own = runs_of(ours, samples, test)
        fixed = max(np.mean([frozen(vectors, c, s, test) for s in samples]) for c in STRENGTHS)
        score, seconds = own.mean(0)
        cells = [f"{name}, {len(samples[0]):,} rows", f"{score:.1f}", f"{fixed:.1f}"]
        cells += ["", f"{seconds:.1f} s", ""]
        if setfit_seeds:
            theirs, their_seconds = runs_of(setfit, samples[:setfit_seeds], test).mean(0)
            cells[3] = f"{theirs:.1f} ({own[:setfit_seeds, 0].mean():.1f})"
            cells[5] = f"{their_seconds:.1f} s ({their_seconds / seconds:.1f}x)"
        print(*cells, sep=" | ", file=sys.stderr, flush=True)
        yield cells


def run(report, arguments):
    warnings.simplefilter("ignore")
    sets = {name: read(arguments.data) for name, read in labelled.FOR_REPORTING.items()}
    rows, test = sets["SST-2"]
    for trainer in (ours, setfit):  # so that neither is timed with imports
        runs_of(trainer, [rows[:3] + rows[-3:]], test[:4])
    table = [row for name, data in sets.items() for row in rows_for(name, *data)]
    header = ["Accuracy", "bitlean", "Frozen", "SetFit", "bitlean's time", "SetFit's time"]
    report.table("Classifiers with no flags", header, table)
