"""`bitlean bench`. No test here asserts a speed."""

import re
from types import SimpleNamespace

import psutil
import pytest

from bitlean.cli.main import main
from bitlean.measuring import jobs, machine
from tests.decoder.language_models import save_language_model
from tests.fused.steps import needs_kernels
from tests.tiny_models import save_encoder

pytestmark = needs_kernels


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    save_encoder(folder / "encoder")
    save_language_model(folder / "chat")
    assert main(["convert", str(folder / "chat"), "-o", str(folder / "chat.gguf")]) == 0
    return folder


@pytest.fixture
def bench(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(machine, "limits", lambda: machine.Limits(1e11, 1e10, 1e9))
    return lambda words: (
        main(["bench", "--seconds", "0.01", *words.split()]),
        *capsys.readouterr(),
    )


@pytest.mark.parametrize(
    ("model", "first"),
    [("encoder", "Embedding"), ("chat", "Generation"), ("chat.gguf", "Generation")],
)
def test_a_model_gets_its_jobs_beside_pytorch(bench, model, first):
    code, printed, _ = bench(model)
    assert code == 0 and re.findall(r"^(\w+): ", printed, re.M) == [first, "Training"]
    assert len(re.findall(r"bitlean .* tokens/s +\d+% of the", printed)) == 2
    assert len(re.findall(r"PyTorch fp32 .* tokens/s +bitlean is [\d.]+x", printed)) == 2


def test_what_does_not_fit_in_memory(bench, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1))
    code, printed, error = bench("chat --quant int4")
    assert "in int4" in printed and "Plain PyTorch did not run: it needs" in printed
    assert code == 1 and "Leave it out with --job" in error


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("encoder --job generation", "does not generate"),
        ("chat --job training --quant int4", "--quant is for"),
        ("chat --seconds nan", "above 0"),
        ("./missing", "no folder"),
    ],
)
def test_refusals(bench, words, message):
    code, _, error = bench(words)
    assert code == 1 and message in error


def test_rates_leave_out_the_first_turn(monkeypatch):
    times = iter([9, 9, 2, 5])
    monkeypatch.setattr(jobs, "seconds_of", lambda _: next(times))
    job = jobs.Contest("", 10, {"a": None, "b": None}, 1, "")
    assert job.tokens_per_second(0) == {"a": 5, "b": 2}


def test_the_limits_can_be_measured():
    assert all(1e6 < rate < 1e16 for rate in machine.limits())
