"""Each optimizer against torch's, or against its paper written out in float64."""

import inspect
import math

import pytest
import torch

from bitlean import optim
from tests.helpers import FAMILIES, is_quantized, parameter, relative_error, train, twin

TORCH_CASES = [
    ("Adam", {}),
    ("Adam", {"weight_decay": 0.01, "betas": (0.8, 0.9), "eps": 1e-3}),
    ("Adam", {"weight_decay": 0.5, "decoupled_weight_decay": True}),
    ("Adam", {"amsgrad": True, "betas": (0.9, 0.5), "maximize": True, "weight_decay": 0.01}),
    ("Adam", {"betas": (0.0, 0.0)}),
    ("AdamW", {}),
    ("AdamW", {"weight_decay": 0.5, "amsgrad": True, "maximize": True}),
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "eps": 1e-3, "weight_decay": 0.01, "momentum": 0.5}),
    ("RMSprop", {"centered": True, "maximize": True}),
    ("RMSprop", {"centered": True, "momentum": 0.9}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 1e-3, "weight_decay": 0.01}),
    ("Adagrad", {"eps": 1e-2, "maximize": True}),
]


@pytest.mark.parametrize(("name", "options"), TORCH_CASES, ids=str)
def test_follows_torch(kernels, name, options):
    start = parameter(40, 128)
    ours, theirs = twin(start), twin(start)
    train(getattr(optim, name)([ours], **options), 30)
    train(getattr(torch.optim, name)([theirs], **options), 30)
    assert relative_error(ours - start, theirs - start) < 1e-4


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "RMSprop", "Adagrad"])
def test_takes_torchs_arguments_and_defaults(name):
    def arguments(cls):
        parameters = inspect.signature(cls).parameters.values()
        return [(p.name, p.kind, p.default or False) for p in parameters if p.name != "shared"]

    assert arguments(getattr(optim, f"{name}8bit")) == arguments(getattr(torch.optim, name))


def lion(w, g, s, t):
    direction = torch.sign(0.9 * s["m"] + 0.1 * g)
    s["m"] = 0.99 * s["m"] + 0.01 * g
    return w - 0.01 * (direction + 0.1 * w)


def adam_moments(g, s, t):
    s["m"] = 0.9 * s["m"] + 0.1 * g
    s["v"] = 0.999 * s["v"] + 0.001 * g**2
    return s["m"] / (1 - 0.9**t), (s["v"] / (1 - 0.999**t)).sqrt() + 1e-8


def lamb(w, g, s, t):
    mean, root = adam_moments(g, s, t)
    direction = mean / root + 0.1 * w
    return w - 0.01 * w.norm() / direction.norm() * direction


def lars(w, g, s, t):
    s["m"] = 0.9 * s["m"] + 0.1 * (g + 0.1 * w)
    return w - 0.01 * 0.02 * w.norm() / s["m"].norm() * s["m"]


def ademamix(w, g, s, t):
    mean, root = adam_moments(g, s, t)
    alpha = min(t * 5 / 10, 5)
    log1, log3 = math.log(0.9), math.log(0.9999)
    beta3 = min(math.exp(log1 * log3 / ((1 - t / 20) * log3 + t / 20 * log1)), 0.9999)
    s["slow"] = beta3 * s["slow"] + (1 - beta3) * g
    return w - 0.01 * ((mean + alpha * s["slow"]) / root + 0.1 * w)


@pytest.mark.parametrize(
    ("cls", "paper", "options"),
    [
        (optim.Lion, lion, {}),
        (optim.LAMB, lamb, {}),
        (optim.LARS, lars, {}),
        (optim.AdEMAMix, ademamix, {"t_alpha": 10, "t_beta3": 20}),
    ],
    ids=["Lion", "LAMB", "LARS", "AdEMAMix"],
)
def test_follows_its_paper(kernels, cls, paper, options):
    param = parameter(300)
    start = weight = param.detach().double()
    optimizer = cls([param], lr=0.01, weight_decay=0.1, **options)
    state = dict.fromkeys(["m", "v", "slow"], 0.0)
    for step in range(1, 31):
        train(optimizer, [step])
        weight = paper(weight, param.grad.double(), state, step)
    assert relative_error(param - start, weight - start) < 1e-4


@pytest.mark.parametrize("cls", [optim.AdamW, optim.AdamW8bit])
def test_adamw_decays_before_it_steps(kernels, cls):
    param = torch.nn.Parameter(torch.ones(4096))
    param.grad = torch.ones(4096)
    cls([param], lr=0.1, weight_decay=0.5).step()
    torch.testing.assert_close(param.detach(), torch.full((4096,), 0.85))


@pytest.mark.parametrize("suffix", ["", "8bit", "32bit"])
@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_lower_the_loss_of_a_small_layer(family, suffix):
    layer, inputs = torch.nn.Linear(64, 64), torch.randn(16, 64)
    torch.nn.init.zeros_(layer.bias)
    options = {"momentum": 0.9} if family == "SGD" else {}  # or it has no state
    optimizer = getattr(optim, family + suffix)(layer.parameters(), **options)

    def closure():
        optimizer.zero_grad()
        loss = (layer(inputs) - 1).square().mean()
        loss.backward()
        return loss

    losses = [optimizer.step(closure).item() for _ in range(3)]
    assert losses[0] > losses[1] > losses[2]
    assert (layer.bias != 0).all()
    assert optimizer.defaults["optim_bits"] == (8 if suffix == "8bit" else 32)
    assert is_quantized(optimizer, layer.weight) == (suffix == "8bit")
