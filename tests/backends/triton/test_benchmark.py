"""`make gpu-check` is seldom run, so its benchmark is kept working here, at toy sizes."""

import pytest
import transformers

from benchmarks import gpu_speed
from benchmarks.report import Report
from tests.backends.triton.devices import DEVICE


@pytest.mark.exhaustive
def test_it_makes_every_table(unchecked, monkeypatch):
    monkeypatch.setattr("bitlean.backends.gpu.has_packed_attention", lambda *_: False)
    monkeypatch.setattr(gpu_speed, "installed", lambda *_: [])
    report = Report()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    gpu_speed.optimizers(report, DEVICE, 4, 1)
    llama = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    gpu_speed.layers(report, DEVICE, llama, (1, 2))
    gpu_speed.language_model(report, DEVICE, llama, 1, (1, 2))
    gpu_speed.encoder(
        report, DEVICE, transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes), 1
    )
    assert len(report.tables) == 4
