import multiprocessing
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import pytest
import torch

from bitlean.decoder import Decoder
from bitlean.encoder import Encoder
from bitlean.native import threads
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


def test_the_default_follows_the_cpus_and_torch(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setattr(threads, "cpu_quota", lambda: 64)
    for wanted, taken in ((1, 1), (4, 4), (300, 6)):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=wanted: count)
        assert threads.default_threads() == taken
    monkeypatch.delitem(sys.modules, "torch")
    for variable, taken in (("", 6), ("2", 2), ("0", 6), ("many", 6)):
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
        assert threads.default_threads() == taken
    monkeypatch.setattr(threads, "cpu_quota", lambda: 3)
    assert threads.default_threads() == 3


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 256),
        ({"a/b/cpu.max": "max 100000\n", "a/cpu.max": "200000 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/c/cpu.cfs_quota_us": "400000\n", "cpu/c/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 256),
        ({}, 256),
    ],
)
def test_a_containers_quota_counts(tmp_path, files, cpus):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "3:cpu,cpuacct:/c\n0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.cpu_quota(tmp_path) == cpus


def test_callers_share_the_pool_whatever_their_threads(tmp_path):
    save_encoder(tmp_path)
    texts = sentences(30)
    expected = Encoder.from_pretrained(tmp_path, threads=1).embed(texts)

    def embed(count):
        encoder = Encoder.from_pretrained(tmp_path, threads=count)
        return [encoder.embed(texts), *(np.stack([*map(encoder.embed, texts)]) for _ in range(3))]

    with ThreadPoolExecutor(4) as callers:
        for vectors in chain(*callers.map(embed, [2, 3, 7, 2])):
            np.testing.assert_array_equal(vectors, expected)


@pytest.mark.parametrize("count", [0, -1, 257, 2.0, True, "2"])
def test_a_wrong_number_is_refused(tmp_path, count):
    for kind in (Encoder, Decoder):
        with pytest.raises(ValueError, match="threads must be a whole number from 1 to 256"):
            kind.from_pretrained(tmp_path, threads=count)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_it_starts_as_many_as_asked_which_sleep_when_idle(tmp_path):
    save_encoder(tmp_path)
    program = f"""
import os, time
from pathlib import Path
from bitlean.encoder import Encoder

def tasks(): return set(os.listdir("/proc/self/task"))
def state(task): return Path(f"/proc/self/task/{{task}}/stat").read_text().rpartition(")")[2][1]

Encoder.from_pretrained({str(tmp_path)!r}, threads=1).embed("The libraries start their own.")
before = tasks()
Encoder.from_pretrained({str(tmp_path)!r}, threads=1).embed("a great film " * 9)
assert tasks() == before
Encoder.from_pretrained({str(tmp_path)!r}, threads=4).embed("a great film " * 9)
assert len(workers := tasks() - before) == 3
while any(state(task) != "S" for task in workers):
    time.sleep(0.01)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
