import gc
import weakref

import pytest
import torch

from bitlean import optim
from tests.helpers import is_quantized, parameter, train

manager = optim.GlobalOptimManager.get_instance()


@pytest.mark.parametrize("steps_before", [0, 2])
def test_an_override_reaches_its_parameter_only(steps_before):
    params = [parameter(5000), parameter(5000)]
    optimizer = optim.AdamW8bit(params)
    train(optimizer, steps_before)
    manager.register_parameters(params)
    manager.override_config(params[0], "optim_bits", 32)
    train(optimizer, 1)
    assert [is_quantized(optimizer, param) for param in params] == [False, True]

    unrelated = parameter(5000)
    second = optim.AdamW8bit([unrelated])
    train(second, 1)
    assert is_quantized(second, unrelated)


def test_a_module_override_follows_a_replaced_parameter():
    layer = torch.nn.Linear(100, 100, bias=False)
    manager.register_module_override(layer, "weight", {"optim_bits": 32})
    layer.weight = parameter(100, 100)
    optimizer = optim.AdamW8bit(layer.parameters())
    train(optimizer, 1)
    assert not is_quantized(optimizer, layer.weight)


def test_overrides_keep_nothing_alive():
    layer = torch.nn.Linear(3, 3)
    manager.register_module_override(layer, "weight", {"optim_bits": 32})
    references = [weakref.ref(layer), weakref.ref(layer.weight)]
    del layer
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_bad_overrides_are_refused():
    param = parameter(3)
    with pytest.raises(ValueError, match="8 or 32"):
        manager.override_config(param, "optim_bits", 16)
    with pytest.raises(ValueError, match="either key and value"):
        manager.override_config(param)
    with pytest.raises(TypeError, match="not Linear"):
        manager.override_config([torch.nn.Linear(1, 1)], "lr", 1)
    with pytest.raises(ValueError, match="no parameter 'wieght'"):
        manager.register_module_override(torch.nn.Linear(1, 1), "wieght", {})
    manager.override_config(param, "optim_bit", 32)
    with pytest.raises(ValueError, match="'optim_bit'"):
        train(optim.AdamW8bit([param]), 1)
