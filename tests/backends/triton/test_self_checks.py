import pytest
import torch

from bitlean import optim
from bitlean.backends import gpu
from bitlean.cli.main import main
from tests.backends.triton.devices import DEVICE
from tests.backends.triton.test_optimizers import parameters
from tests.helpers import DTYPES, VARIANTS, assert_same, layer, make, train, use_kernels


@pytest.fixture(autouse=True)
def _nothing_passed_yet(monkeypatch):
    monkeypatch.setattr(gpu, "_passed", set())


def step():
    train(optim.AdamW8bit(params := parameters((5000,))), 2)
    return params


def forward():
    torch.manual_seed(0)
    return layer("nf4", 64, 8).to(DEVICE)(torch.ones(2, 64, device=DEVICE))


def crash(*_, **__):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(
    ("family", "module", "work", "broken"),
    [
        ("optimizers", "optimizer_step", step, lambda *_, **__: None),
        ("optimizers", "optimizer_step", step, crash),
        ("layers", "launching", forward, crash),
    ],
)
def test_a_failed_check_warns_once_and_the_reference_runs(
    monkeypatch, capsys, family, module, work, broken
):
    monkeypatch.setattr(f"bitlean.backends.triton.{module}.launch", broken)
    with pytest.warns(UserWarning, match=f"{family} run on plain PyTorch") as caught:
        actual = [work(), work()]
    assert len(caught) == 1
    with use_kernels("reference"):
        assert_same(actual, [work(), work()])
    monkeypatch.setattr("bitlean.cli.device_report.SCHEMES", ["nf4"])
    main(["info"])
    assert f"{family}: reference backend, after a failed check" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_sound_kernels_pass_once_and_leave_the_generator_alone(monkeypatch):
    before = torch.get_rng_state()
    for index, variant in enumerate(VARIANTS):
        train(make(variant, parameters((4096,), dtype=DTYPES[index % 3])), 1)
    assert not gpu._failures
    assert torch.equal(torch.get_rng_state(), before)
    monkeypatch.setattr("bitlean.backends.gpu_checks.check_step", lambda *_: pytest.fail("again"))
    train(make("adam", parameters((4096,))), 1)
