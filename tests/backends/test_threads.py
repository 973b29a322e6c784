import multiprocessing
import os
import pickle

import numpy as np
import pytest
import torch

from bitlean.backends import threads
from bitlean.encoder import Encoder
from tests.helpers import use_kernels, use_threads
from tests.tiny_models import save_encoder, sentences


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kernels", ["", "reference"])
def test_a_forked_child_embeds_after_its_parent(tmp_path, kernels):
    save_encoder(tmp_path, "ForSequenceClassification", intermediate_size=1024)
    texts = sentences(40)

    def in_child():
        copies = pickle.loads(pickle.dumps(encoder)), Encoder.from_pretrained(tmp_path)
        for one in (encoder, *copies):
            np.testing.assert_array_equal(one.embed(texts), vectors)
            assert one.classify(texts) == labels

    with use_kernels(kernels), use_threads(2):
        torch.randn(2**20).exp()  # which starts OpenMP's pool
        encoder = Encoder.from_pretrained(tmp_path)
        vectors, labels = encoder.embed(texts), encoder.classify(texts)
        (child := multiprocessing.get_context("fork").Process(target=in_child)).start()
        child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_team_is_no_larger_than_the_cores(tmp_path, monkeypatch):
    save_encoder(tmp_path)
    encoder = Encoder.from_pretrained(tmp_path)
    expected = encoder.embed("a great film")
    monkeypatch.setattr(threads, "usable_cores", lambda: 2)
    for wanted, team in ((1, (1, True)), (3, (2, True)), (300, (2, False))):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=wanted: count)
        assert threads.team() == team
        np.testing.assert_array_equal(encoder.embed("a great film"), expected)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({}, 64),
    ],
)
def test_a_containers_quota_counts(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert threads.usable_cores(tmp_path) == cores
