import importlib
import os
import sys

import pytest
import torch

from bitlean import nn, optim


@pytest.fixture
def load_switch(monkeypatch):
    def load(**variables):
        for name in [name for name in os.environ if name.startswith("BITSANDBYTES_")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(f"BITSANDBYTES_{name}", value)
        sys.modules.pop("bitlean.switch", None)
        return importlib.import_module("bitlean.switch")

    return load


def classes(switch):
    return [switch.Linear, switch.Embedding, switch.Adam, switch.AdamW]


def constants(switch):
    names = ["OVERRIDE_LINEAR", "OVERRIDE_EMBEDDING", "OVERRIDE_ADAM", "OVERRIDE_ADAMW"]
    return [getattr(switch, name) for name in [*names, "USE_STABLE_EMBEDDING"]]


def test_defaults(load_switch):
    switch = load_switch()
    assert classes(switch) == [torch.nn.Linear, nn.Embedding, optim.Adam8bit, optim.AdamW8bit]
    assert constants(switch) == [False, True, True, True, False]


@pytest.mark.parametrize(
    ("on", "off"), [("1", "0"), ("True", "FALSE"), ("yes", "No"), ("ON", "off")]
)
def test_each_choice_is_its_own(load_switch, on, off):
    switch = load_switch(OVERRIDE_ADAM=off, OVERRIDE_ADAMW=on, USE_STABLE_EMBEDDING=on)
    assert classes(switch)[1:] == [nn.StableEmbedding, torch.optim.Adam, optim.AdamW8bit]
    switch = load_switch(OVERRIDE_EMBEDDING=off, OVERRIDE_ADAMW=off, USE_STABLE_EMBEDDING=on)
    assert classes(switch)[1:] == [torch.nn.Embedding, optim.Adam8bit, torch.optim.AdamW]


@pytest.mark.parametrize("value", ["2", "maybe", ""])
def test_any_other_value_names_its_variable(load_switch, value):
    with pytest.raises(ValueError, match="BITSANDBYTES_OVERRIDE_ADAMW"):
        load_switch(OVERRIDE_ADAMW=value)


def test_the_8_bit_linear_trains(load_switch):
    layer = load_switch(OVERRIDE_LINEAR="1").Linear(8, 4, bias=False, dtype=torch.bfloat16)
    layer(torch.randn(3, 8, dtype=torch.bfloat16)).sum().backward()
    assert type(layer) is nn.Linear8bitLt
    assert layer.weight.grad.any()


def test_without_kernels_all_is_torchs(load_switch, broken_library):
    with pytest.warns(UserWarning, match="native library did not load") as caught:
        switch = load_switch(OVERRIDE_LINEAR="1", USE_STABLE_EMBEDDING="1")
    assert len(caught) == 1
    assert classes(switch) == [
        torch.nn.Linear,
        torch.nn.Embedding,
        torch.optim.Adam,
        torch.optim.AdamW,
    ]
    assert not any(constants(switch))
