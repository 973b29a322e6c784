"""The encoder against transformers and sentence-transformers, on real models."""

import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

from benchmarks import data
from bitlean.encoder import Encoder

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TAGGER, RERANKER = "dslim/bert-base-NER", "cross-encoder/ms-marco-MiniLM-L6-v2"
CANDIDATES = 10
EMBEDDERS = (
    MINILM,
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "intfloat/e5-small-v2",
    "distilbert/distilbert-base-uncased",
    "sentence-transformers/all-mpnet-base-v2",
    "answerdotai/ModernBERT-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)


def both(name):
    return Encoder.from_pretrained(name), Encoder.from_pretrained(name, None)


@torch.no_grad()
def greatest_differences(name, head, exact, *texts):
    """Of quant=None from transformers, and of each from transformers in float64."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(
        *(some[:32] for some in texts), padding=True, truncation=True, return_tensors="pt"
    )
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(name, dtype=torch.float32)
    ours = exact(**inputs).logits if head else exact(**inputs).last_hidden_state
    theirs, true = model(**inputs)[0], model.double()(**inputs)[0]
    shown = inputs.attention_mask == 1 if ours.ndim == 3 else ...
    pairs = [(ours, theirs), (ours, true), (theirs, true)]
    return [f"{(a - b)[shown].abs().max():.1e}" for a, b in pairs]


def cosines_of(default, exact, texts):
    a, b = default.embed(texts), exact.embed(texts)
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    return [f"{cosines.mean():.5f}", f"{cosines.min():.5f}"]


def vector_rows(sentences, paragraphs):
    for name in EMBEDDERS:
        default, exact = both(name)
        cosines = [*cosines_of(default, exact, sentences), *cosines_of(default, exact, paragraphs)]
        theirs = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": "float32"}).encode(
            sentences[:32]
        )
        differences = [
            *greatest_differences(name, "", exact, sentences),
            f"{abs(theirs - exact.embed(sentences[:32])).max():.1e}",
        ]
        yield [name, *cosines, *differences]


def agreement(first, second):
    same = sum(a == b for a, b in zip(first, second, strict=True))
    return f"{same / len(first):.2%} of {len(first):,}"


def fine_tuned(folder):
    output = Path("build/minilm-sst2")
    if not (output / "config.json").exists():
        command = ["finetune", MINILM, folder / "sst2_train.tsv", "--epochs", "1", "-o", output]
        subprocess.run(
            [sys.executable, "-m", "bitlean", *command, "--overwrite"],
            check=True,
            capture_output=True,
        )
    return output


def decision_rows(folder, sentences):
    encoders, texts = both(TAGGER), data.wnut17(folder)
    inputs = transformers.AutoTokenizer.from_pretrained(TAGGER)(
        texts, padding=True, return_tensors="pt"
    )
    tags = [e(**inputs).logits.argmax(-1)[inputs.attention_mask == 1].tolist() for e in encoders]
    difference, *_ = greatest_differences(TAGGER, "ForTokenClassification", encoders[1], texts)
    yield [TAGGER, "tags of tokens", agreement(*tags), difference]

    encoders = both(name := fine_tuned(folder))
    labels = [[row["label"] for row in e.classify(sentences)] for e in encoders]
    difference, *_ = greatest_differences(name, "ForSequenceClassification", encoders[1], sentences)
    yield ["MiniLM, an epoch of SST-2", "labels", agreement(*labels), difference]

    # A query is some words from within a paragraph; its rivals are the paragraphs that follow.
    encoders, texts = both(RERANKER), [p.split() for p in data.paragraphs(folder)]
    documents = [" ".join(words[:60]) for words in texts]
    queries = {i: " ".join(texts[i][20:26]) for i in range(0, len(texts) - CANDIDATES, 5)}
    tops = [
        [e.rerank(q, documents[i : i + CANDIDATES])[0]["index"] for i, q in queries.items()]
        for e in encoders
    ]
    difference, *_ = greatest_differences(
        RERANKER, "ForSequenceClassification", encoders[1], [*queries.values()], documents
    )
    yield [RERANKER, f"top of {CANDIDATES} documents", agreement(*tops), difference]


def run(report, arguments):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "texts of over")
    sentences = data.sst2(arguments.data, "dev")[0]
    header = [
        "Model",
        "Mean cosine",
        "Worst",
        "On paragraphs",
        "Their worst",
        "Float from transformers",
        "From float64",
        "transformers from float64",
        "From sentence-transformers",
    ]
    paragraphs = [p for p in data.paragraphs(arguments.data) if len(p.split()) >= 64][:48]
    report.table("Default vectors against float", header, vector_rows(sentences, paragraphs))
    header = ["Model", "Decision", "int8 agrees with float", "Float from transformers"]
    report.table("int8 decisions against float", header, decision_rows(arguments.data, sentences))
