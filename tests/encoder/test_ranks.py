"""Two real processes run this file as a program."""

import os
import sys

import numpy as np
import pytest
import torch

from bitlean.cli.main import main
from bitlean.encoder import Encoder, Mapping
from tests.processes import run_ranks

TEXTS = ["the film was great", "", "so awful a book " * 8]
# With a bias for each head, relative keys, one fused tensor, grouped heads, and one key-value head.
SHARED_OTHERWISE = ("mpnet", "deberta-v2", "modernbert", "qwen2", "gemma3_text")


def run_rank(folder):
    mapping, rank = Mapping(world_size=2, tp_size=2), int(os.environ["RANK"])
    for backend in ("reference", ""):
        os.environ["BITLEAN_BACKEND"] = backend
        for family in SHARED_OTHERWISE:
            vectors = Encoder.from_pretrained(f"{folder}/{family}", None, mapping).embed(TEXTS)
            np.testing.assert_allclose(vectors, np.load(f"{folder}/{family}.npy"), atol=1e-4)
        for source in ("hf", "trt"):
            for quant, limit in ((None, 1e-4), ("int8", 0.1)):
                encoder = Encoder.from_pretrained(f"{folder}/{source}", quant, mapping)
                vectors = encoder.embed(TEXTS)
                np.testing.assert_allclose(vectors, np.load(f"{folder}/whole.npy"), atol=limit)
    np.testing.assert_array_equal(encoder.embed(TEXTS[0]), vectors[0])
    np.save(f"{folder}/rank{rank}.npy", vectors)
    weights = encoder._model.weights()
    assert weights["blocks.0.qkv.weight"].shape[0] == 96
    assert weights["blocks.0.down.weight"].shape[1] == 128
    with pytest.raises(RuntimeError, match="different inputs"):
        encoder.embed(TEXTS[rank])

    if rank == 1:  # dies in the middle of a forward pass
        engine = encoder._model.engine
        engine._rank = engine._rank._replace(sum=lambda _: os._exit(7))
    encoder.embed(TEXTS)


def test_two_ranks_agree_with_one_and_a_dead_rank_ends_the_other(tmp_path):
    from tests.families import save_family
    from tests.tiny_models import save_encoder

    for family in SHARED_OTHERWISE:
        save_family(tmp_path / family, family)
        np.save(tmp_path / family, Encoder.from_pretrained(tmp_path / family, None).embed(TEXTS))
    save_encoder(tmp_path / "hf", intermediate_size=256)
    options = ["--layout", "tensorrt-llm", "--tp", "2", "--dtype", "float32"]
    assert main(["convert", str(tmp_path / "hf"), "-o", str(tmp_path / "trt"), *options]) == 0
    np.save(tmp_path / "whole.npy", Encoder.from_pretrained(tmp_path / "hf", None).embed(TEXTS))
    codes, errors = run_ranks(2, __file__, tmp_path)
    assert codes[1] == 7, errors[1]
    assert "rank 0 lost contact with another" in errors[0], errors[0]
    np.testing.assert_array_equal(*(np.load(tmp_path / f"rank{rank}.npy") for rank in "01"))


def test_each_rank_takes_its_own_gpu(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    with pytest.raises(ValueError, match="there is no cuda:1"):
        Encoder.from_pretrained("unread", mapping=Mapping(world_size=2, tp_size=2), device="cuda")


if __name__ == "__main__":
    run_rank(sys.argv[1])
