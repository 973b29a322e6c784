import contextlib
from types import SimpleNamespace

import pytest
import torch

from bitlean import optim
from bitlean.backends.pinned import pinned
from bitlean.ops import paged_step
from bitlean.optim.algorithm import Settings
from tests.backends.triton.devices import HAS_GPU, assert_same_values, needs_gpu
from tests.backends.triton.test_optimizers import parameters
from tests.helpers import state_bytes, train, use_kernels

NAMES = ["Adam8bit", "AdamW8bit", "AdamW32bit", "Lion8bit"]
SHAPES = [(70, 300), (9001,), (5,), (3000, 3), (0,)]


class LazyStream:
    """Does its work as late as its waits allow, so a missing wait gives a wrong result."""

    def __init__(self, device=None):
        self.work, self.done = [], 0

    def run(self, end):
        while self.done < end:
            self.done += 1
            self.work[self.done - 1]()

    def record_event(self):
        return self, len(self.work)

    def wait_event(self, event):
        self.work.append(lambda: event[0].run(event[1]))

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class EagerStream(LazyStream):
    def wait_event(self, event):
        event[0].run(event[1])


@pytest.fixture
def paging(monkeypatch):
    """Small pages. Without a GPU, CPU parameters are paged, over streams that only pretend."""
    monkeypatch.setattr(paged_step, "PAGE_BYTES", 8192)
    if HAS_GPU:
        yield
        return

    @contextlib.contextmanager
    def on(stream):
        copy = torch.Tensor.copy_
        with monkeypatch.context() as patch:
            patch.setattr(
                torch.Tensor, "copy_", lambda a, b, **_: stream.work.append(lambda: copy(a, b))
            )
            yield

    streams = SimpleNamespace(Stream=LazyStream, stream=on, current_stream=EagerStream)
    monkeypatch.setattr(torch, "get_device_module", lambda _: streams)
    monkeypatch.setattr(Settings, "is_paged", lambda self, _: self.options["is_paged"])
    with use_kernels(""):
        yield
    paged_step._side_streams.cache_clear()


def trained(kind, device=None, **options):
    params = parameters(*SHAPES, dtype=torch.bfloat16, **({"device": device} if device else {}))
    train(optimizer := kind(params, **options), 3)
    return params, optimizer.state_dict()["state"]


@pytest.mark.parametrize("name", NAMES)
def test_with_cpu_parameters_they_are_the_unpaged_ones(name):
    with use_kernels(""):
        assert_same_values(*(trained(getattr(optim, n), "cpu") for n in (f"Paged{name}", name)))
    with pytest.raises(ValueError, match=f"or use {name}"):
        getattr(optim, f"Paged{name}")(parameters((3,)), is_paged=False)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(
            (getattr(optim, name), {})
            for name in [*NAMES, "AdamW4bit", "LAMB8bit", "Muon8bit", "SGD"]
        ),
        (optim.AdamW8bit, {"skip_zeros": True}),
        (optim.AdamW8bit, {"block_wise": False}),
    ],
)
def test_paging_changes_no_bit(paging, monkeypatch, kind, options):
    expected, stream, pages = trained(kind, **options), paged_step._stream, []
    monkeypatch.setattr(paged_step, "_stream", lambda *a: (pages.append(len(a[0])), stream(*a)))
    assert_same_values(trained(kind, is_paged=True, **options), expected)
    assert kind is optim.SGD or min(pages) >= 3


@needs_gpu
def test_the_state_takes_no_device_memory_between_steps():
    (param,) = parameters((2048, 2048))
    param.grad, before = torch.ones_like(param), torch.cuda.memory_allocated()
    (optimizer := optim.PagedAdamW8bit([param])).step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert torch.cuda.memory_allocated() - before < state_bytes(optimizer) / 100
    assert optimizer.state[param]["exp_avg_codes"].is_pinned()


def test_large_state_pins_its_own_size_until_it_is_freed(monkeypatch):
    registered = {}
    if not HAS_GPU:
        runtime = SimpleNamespace(
            cudaHostRegister=lambda address, size, _: registered.update({address: size}),
            cudaHostUnregister=registered.pop,
        )
        monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
        for name in ("check_error", "synchronize"):
            monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    result = pinned(values := torch.randn(513, 512))
    assert torch.equal(result, values)
    assert result.is_pinned() if HAS_GPU else registered == {result.data_ptr(): values.nbytes}
    row = result[3].detach()
    del result
    assert HAS_GPU or registered
    del row
    assert not registered
