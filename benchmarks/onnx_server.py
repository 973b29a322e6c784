"""`bitlean serve` with ONNX Runtime's int8 as its engine. A model's name picks its settings."""

import sys

import numpy as np

from benchmarks.encoder_peers import padded_batches, with_onnxruntime
from benchmarks.serving import MINILM
from bitlean.cli.main import main
from bitlean.server.models import ServedEncoder

RUNS, WIDTH = with_onnxruntime(MINILM, None), 384


def runner(model, *_):
    way, budget = map(int, model.name.split("-"))

    def embed(sequences):
        batches = list(padded_batches([sequence.ids for sequence in sequences], budget))
        vectors = np.empty((len(sequences), WIDTH), np.float32)
        for (numbers, _, mask), states in zip(
            batches, RUNS[way]([b[1:] for b in batches]), strict=True
        ):
            vectors[numbers] = np.einsum("bt,bth->bh", mask.astype(np.float32), states)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


ServedEncoder.runner = runner
sys.exit(main())
