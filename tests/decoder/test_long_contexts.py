"""Attention over a rounded cache of several segments, beside float weights, which hide nothing."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from bitlean.decoder import Decoder
from bitlean.engine.language_model import Chunk
from tests.decoder.language_models import save_language_model
from tests.helpers import INSTRUCTION_SETS, relative_error, use_kernels, use_threads

IDS = np.random.default_rng(0).integers(5, 290, 2100).tolist()
WANTED = 60  # the last tokens, which cross into a third segment
# The bytes of a key's element. The second norms its keys; the third has biases, windows and sinks.
FAMILIES = {"llama": 1, "qwen3": 2, "gpt_oss": 2}


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    save_language_model(folder, request.param, max_position_embeddings=4096)
    return folder, request.param


def logits_of(folder, steps, is_rounded=True, threads=2):
    with use_threads(threads):
        model = Decoder.from_pretrained(folder, None, threads=threads).generator.model
        model._rounds_cache, model.memories.layout = (
            is_rounded,
            model._engine.cache_layout(is_rounded),
        )
        memory, first = model.memories.new(len(IDS)), len(IDS) - WANTED
        for start in range(0, first, 510):
            model.step([Chunk(IDS[start : min(start + 510, first)], memory)])
        pieces = [IDS[first + a : first + b] for a, b in pairwise([0, *steps, WANTED])]
        found = [model.step([Chunk(piece, memory, len(piece))]) for piece in pieces]
    return torch.from_numpy(np.concatenate(found))


@pytest.mark.parametrize(("is_rounded", "limit"), [(False, 2e-5), (True, 1e-3)])
def test_it_matches_the_reference(saved, is_rounded, limit):
    with use_kernels("reference"):
        expected = logits_of(saved[0], [], is_rounded)
    for kernels in INSTRUCTION_SETS:
        with use_kernels(kernels):
            assert relative_error(logits_of(saved[0], [1, 2], is_rounded), expected) < limit


@pytest.mark.parametrize("is_rounded", [False, True])
def test_neither_steps_nor_threads_change_a_bit(saved, is_rounded):
    expected = logits_of(saved[0], [], is_rounded, threads=1)
    assert torch.equal(logits_of(saved[0], range(1, WANTED), is_rounded, threads=5), expected)
    assert torch.equal(logits_of(saved[0], [3, 14, 15], is_rounded), expected)


def test_keys_are_bytes_unless_a_bias_or_a_gain_can_dwarf_them(saved):
    layout = Decoder.from_pretrained(saved[0]).generator.model.memories.layout
    assert set(layout.places[:, 2]) == {FAMILIES[saved[1]]}
