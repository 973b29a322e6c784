"""A recorded step holds raw addresses, so anything that changes between steps must be noticed."""

import gc
import weakref

import pytest
import torch

from bitlean import optim
from bitlean.optim import stepping
from tests.helpers import assert_same, parameter, train, use_kernels


def move_state(optimizer, param):
    state = optimizer.state[param]
    state.update({key: value.clone() for key, value in state.items()})


def transpose_state(optimizer, param):
    codes = optimizer.state[param]["exp_avg_codes"]
    optimizer.state[param]["exp_avg_codes"] = codes.t().contiguous().t()


CHANGES = {
    "new weights": lambda o, p: setattr(p, "data", p.data.clone()),
    "transposed weights": lambda o, p: setattr(p, "data", p.data.t()),
    "cast weights": lambda o, p: setattr(p, "data", p.data.bfloat16()),
    "shared memory": lambda o, p: [t.share_memory_() for t in (p, *o.state[p].values())],
    "moved state": move_state,
    "transposed state": transpose_state,
    "cleared state": lambda o, p: o.state.clear(),
    "reset counter": lambda o, p: o.state[p]["step"].zero_(),
    "plain counter": lambda o, p: o.state[p].update(step=40),
    "foreign entry": lambda o, p: o.state[p].update(note="mine"),
    "skip_zeros": lambda o, p: o.param_groups[0].update(skip_zeros=True),
    "max_unorm": lambda o, p: o.param_groups[0].update(max_unorm=1e-3),
    "reordered": lambda o, p: o.param_groups[0]["params"].reverse(),
    "new group": lambda o, p: o.add_param_group({"params": [parameter(5000)], "lr": 0.1}),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_steps_is_noticed(change):
    def run(kernels):
        torch.manual_seed(0)
        optimizer = optim.AdamW8bit([parameter(70, 70), parameter(0), parameter(9)])
        with use_kernels(kernels):
            train(optimizer, 3)
            change(optimizer, optimizer.param_groups[0]["params"][0])
            for step in range(4):
                for group in optimizer.param_groups:
                    for param in group["params"]:
                        grad = torch.randn(param.shape).relu().to(param.dtype)
                        param.grad = grad.t() if step == 2 else grad
                if step == 3:
                    param.grad = None
                optimizer.step()
        return [group["params"] for group in optimizer.param_groups]

    assert_same(run(""), run("reference"))


def test_state_of_the_wrong_size_never_reaches_the_kernel():
    param = parameter(70, 70)
    optimizer = optim.AdamW8bit([param])
    train(optimizer, 2)
    optimizer.state[param]["exp_avg_codes"] = optimizer.state[param]["exp_avg_codes"][:5]
    with pytest.raises(ValueError, match="exp_avg_codes"):
        optimizer.step()


def test_a_schedule_does_not_bring_the_slow_checks_back(monkeypatch):
    optimizer = optim.AdamW8bit([parameter(70, 70)], lr=torch.tensor(1e-3))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    with use_kernels(""):
        train(optimizer, 1)
        monkeypatch.delattr(stepping, "_jobs_of")
        for _ in range(3):
            schedule.step()
            train(optimizer, 1)
    assert [state["step"] for state in optimizer.state.values()] == [4]


def test_no_gradient_or_dropped_state_is_kept_alive():
    param = parameter(70, 70)
    optimizer = optim.AdamW8bit([param])
    train(optimizer, 2)
    tensors = [weakref.ref(param.grad), weakref.ref(optimizer.state[param]["exp_avg_codes"])]
    optimizer.zero_grad()
    optimizer.state.clear()
    gc.collect()
    assert [tensor() for tensor in tensors] == [None, None]
