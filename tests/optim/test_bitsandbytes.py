"""Against the real bitsandbytes: its saved state, and its base classes."""

import copy

import bitsandbytes
import pytest
import torch

from bitlean import optim
from bitlean.numerics import dynamic_map
from tests.helpers import assert_same, parameter, relative_error, train, twin

OPTIONS = {
    "Adam": {"weight_decay": 0.5, "betas": (0.8, 0.99), "eps": 1e-4},
    "AdamW": {},
    "Lion": {"lr": 1e-3},
    "SGD": {"lr": 0.1, "momentum": 0.8},
    "RMSprop": {"alpha": 0.9},
    "Adagrad": {},
    "AdEMAMix": {"alpha": 3.0},
}


def trained(name, bits):
    params = [parameter(30, 170), parameter(9)]
    optimizer = getattr(bitsandbytes.optim, name)(params, optim_bits=bits, **OPTIONS[name])
    train(optimizer, 20)
    return params, optimizer


@pytest.mark.parametrize(("bits", "limit"), [(32, 1e-3), (8, 0.2)])
@pytest.mark.parametrize("name", OPTIONS)
def test_goes_on_from_its_state(name, bits, limit):
    params, theirs = trained(name, bits)
    starts, copies = list(map(twin, params)), list(map(twin, params))
    ours = getattr(optim, f"{name}{bits}bit")(copies)
    ours.load_state_dict(theirs.state_dict())
    train(theirs, range(20, 23))
    train(ours, range(20, 23))
    for start, actual, expected in zip(starts, copies, params, strict=True):
        assert relative_error(actual - start, expected - start) < limit
    if name == "Adam":
        assert ours.param_groups[0]["decoupled_weight_decay"] is True


@pytest.mark.parametrize(
    ("name", "options", "slot"),
    [("LAMB", {}, "exp_avg"), ("LARS", {"lr": 0.1, "momentum": 0.9}, "momentum_buffer")],
)
def test_layerwise_optimizers_take_its_state(name, options, slot):
    param = parameter(100)
    theirs = getattr(bitsandbytes.optim, name)([param], **options)
    train(theirs, 3)
    ours = getattr(optim, name)([param])
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours.state[param][slot], theirs.state[param]["state1"])


@pytest.mark.parametrize("block_size", [256, 2048, 5100])
def test_the_flat_state_of_older_versions_loads(block_size):
    params, theirs = trained("AdamW", 32)
    saved, moments = copy.deepcopy(theirs.state_dict()), theirs.state[params[0]]
    saved["state"][0] = old = {"step": 20, "gnorm_vec": torch.full((100,), 4.0)}
    for number in (1, 2):
        table = dynamic_map.create_dynamic_map(signed=number == 1)
        absmax = dynamic_map.block_maxima(moments[f"state{number}"], block_size)
        old[f"state{number}"] = dynamic_map.encode(moments[f"state{number}"], table, absmax)
        old[f"qmap{number}"] = table
        old[f"max{number}" if block_size == 5100 else f"absmax{number}"] = absmax
    ours = optim.AdamW32bit(params)
    ours.load_state_dict(saved)
    assert relative_error(ours.state[params[0]]["exp_avg"], moments["state1"]) < 0.02
    assert relative_error(ours.state[params[0]]["exp_avg_sq"], moments["state2"]) < 0.02
    assert (ours.state[params[0]]["grad_norm_history"] == 2).all()


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ("AdamW", "Lion", "2 state tensors, not 1"),
        ("Lion", "RMSprop", "negative"),
        ("AdEMAMix", "AdamW", "betas must hold 2"),
    ],
)
def test_the_state_of_another_optimizer_is_refused(theirs, ours, message):
    params, optimizer = trained(theirs, 8)
    with pytest.raises(ValueError, match=message):
        getattr(optim, ours)(params).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize(
    ("base", "name", "betas"),
    [
        ("Optimizer2State", "adam", (0.8, 0.99)),
        ("Optimizer2State", "lamb", (0.8, 0.99)),
        ("Optimizer1State", "momentum", (0.8, 0.0)),
        ("Optimizer1State", "rmsprop", (0.8, 0.0)),
        ("Optimizer1State", "adagrad", (0.0, 0.0)),
        ("Optimizer1State", "lion", (0.8, 0.9)),
    ],
)
def test_base_classes_take_its_arguments(base, name, betas):
    start = parameter(500)
    moves = []
    for library in (optim, bitsandbytes.optim.optimizer):
        param = twin(start)
        train(getattr(library, base)(name, [param], 0.01, betas, 1e-6, 0.01, 32), 10)
        moves.append(param - start)
    assert relative_error(*moves) < 1e-3


def test_base_classes_know_their_names_and_members():
    with pytest.raises(ValueError, match="one of adam, lamb, ademamix"):
        optim.Optimizer2State("lion", [parameter(3)])
    with pytest.raises(ValueError, match="'ademamix' only"):
        optim.Optimizer2State("adam", [parameter(3)], alpha=5.0)
    assert issubclass(optim.AdamW8bit, optim.Optimizer2State)
    assert issubclass(optim.Lion8bit, optim.Optimizer1State)
    assert not issubclass(optim.Lion8bit, optim.Optimizer2State)


def test_the_named_ademamix_is_the_class():
    named = parameter(5000)
    plain = twin(named)
    options = {"betas": (0.9, 0.99, 0.999), "alpha": 2.0, "t_alpha": 9, "weight_decay": 0.1}
    train(optim.Optimizer2State("ademamix", [named], optim_bits=8, **options), 5)
    train(optim.AdEMAMix8bit([plain], **options), 5)
    assert_same(named, plain)
