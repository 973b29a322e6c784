import copy

import pytest
import torch
import transformers
from torch import nn

import bitlean
from bitlean.nn import Linear4bit, Linear8bitLt, LinearFP8
from bitlean.nn.quantized_weight import QuantizedWeight
from tests.helpers import (
    ROUND_INPUTS,
    SCHEMES,
    assert_same,
    decoded,
    relative_error,
)
from tests.rounding import product_tolerance
from tests.tiny_models import TiedModel, tiny_config


def schemes_of(model):
    return {layer.name: layer.scheme for layer in bitlean.summary(model).layers}


def notes_of(model):
    return {layer.name: layer.note for layer in bitlean.summary(model).layers}


@pytest.mark.parametrize(
    ("scheme", "kind"), [("int8", Linear8bitLt), ("nf4", Linear4bit), ("fp8", LinearFP8)]
)
def test_modules_stay_the_same_objects(scheme, kind):
    model, calls = nn.Sequential(first := nn.Linear(8, 8), first), []
    first.register_forward_hook(lambda *_: calls.append(1))
    assert bitlean.quantize(model, scheme) is model
    model(torch.randn(2, 8))
    assert model[0] is model[1] is first
    assert type(first) is kind
    assert len(calls) == 2
    assert scheme in repr(first)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("training", [True, False])
def test_attention_modules(monkeypatch, scheme, training):
    model = nn.Transformer(64, 2, 1, 1, 96, 0.0, "gelu", batch_first=True).train(training)
    exact = decoded(bitlean.quantize(model, scheme))
    assert set(schemes_of(model).values()) == {scheme}
    monkeypatch.setattr(QuantizedWeight, "dequantize", lambda _: pytest.fail("decoded whole"))
    source, target = torch.randn(2, 5, 64, requires_grad=True), torch.randn(2, 3, 64)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    expected = exact(source, target, **masks)
    with torch.inference_mode(not training):
        output = model(source, target, **masks)
    tolerance = max(0.015, product_tolerance(scheme)) if scheme in ROUND_INPUTS else 2e-6
    assert relative_error(output, expected) < tolerance
    if training:
        gradients = [torch.autograd.grad(y, source, target)[0] for y in (output, expected)]
        assert relative_error(*gradients) < (5 / 3 if scheme in ROUND_INPUTS else 2.5) * tolerance


def test_conv1d_is_converted_and_the_tied_head_is_not(monkeypatch):
    exact = transformers.AutoModelForCausalLM.from_config(tiny_config("gpt2")).eval()
    model, ids = bitlean.quantize(copy.deepcopy(exact), "int8"), torch.tensor([[4, 5, 6, 7, 8]])
    monkeypatch.setattr(QuantizedWeight, "dequantize", lambda _: pytest.fail("decoded whole"))
    assert 0 < relative_error(model(ids).logits, exact(ids).logits) < 0.02
    assert schemes_of(model)["transformer.h.0.mlp.c_fc"] == "int8"
    assert model.lm_head.weight is model.transformer.wte.weight
    assert "output head" in notes_of(model)["lm_head"]


def test_a_tie_is_quantized_whole_or_not_at_all():
    model = bitlean.quantize(TiedModel(), "nf4")
    assert notes_of(model)["head"] == "tied to table, which stays in float"
    bitlean.quantize(model, "int8", embeddings=True)
    assert schemes_of(model) == {"table": "int8", "head": "int8", "body": "nf4"}
    for converted in (model, model.bfloat16(), copy.deepcopy(model), bitlean.dequantize(model)):
        assert converted.head.weight is converted.table.weight


@pytest.mark.parametrize(
    ("skip", "left"),
    [("a", {"a.0", "a.1"}), (["1"], {"a.1"}), (["a.*", "ab"], {"a.0", "a.1", "ab"}), ([], set())],
)
def test_skip(skip, left):
    pair = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model = nn.ModuleDict({"a": pair, "ab": nn.Linear(4, 4), "c": nn.Linear(4, 4)})
    bitlean.quantize(model, skip=skip)
    assert {name for name, scheme in schemes_of(model).items() if not scheme} == left


def test_what_cannot_be_converted_is_listed_with_its_reason():
    model = nn.Sequential(
        nn.Linear(4, 4),
        nn.Conv2d(1, 1, 3),
        nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        nn.Embedding(4, 4, max_norm=1),
        nn.LazyLinear(3),
    )
    with pytest.warns(UserWarning, match="most weights stay in float"):
        text = str(bitlean.summary(bitlean.quantize(model, embeddings=True)))
    for reason in ("Conv2d is no linear", "computed from other", "max_norm", "1 of 5 layers"):
        assert reason in text


def test_the_summary_has_bytes_and_errors():
    exact = nn.Linear(512, 100)
    model = bitlean.quantize(nn.Sequential(copy.deepcopy(exact)), "nf4")
    summary = bitlean.summary(model)
    (row,) = summary.layers
    assert row.error == pytest.approx(relative_error(model[0].weight.dequantize(), exact.weight))
    assert summary.bytes == row.bytes + 400 < summary.float_bytes / 6
    assert f"{row.bytes:,}" in str(summary)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (nn.ReLU, {}, "nothing to quantize"),
        (lambda: nn.Embedding(4, 4), {}, "nothing to quantize.*embeddings=True"),
        (lambda: Linear4bit(4, 4), {}, "by way of bitlean.dequantize"),
        (TiedModel, {"scheme": "int3"}, "choose one of int8, "),
        (TiedModel, {"skip": ["haed"]}, "'haed', which names no module"),
        (TiedModel, {"scheme": "nf4", "trainable": True}, "needs the scheme"),
    ],
)
def test_refusals(make, options, message):
    with pytest.raises(ValueError, match=message):
        bitlean.quantize(make(), **options)


def test_a_bad_weight_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"1\.weight has NaN"):
        bitlean.quantize(model)
    assert type(model[0]) is nn.Linear


def test_trainable_keeps_the_parameters():
    model = TiedModel()
    before, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    bitlean.quantize(model, trainable=True)
    assert type(model.body) is Linear8bitLt
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert_same(model.state_dict(), state)
    assert type(bitlean.dequantize(model).body) is nn.Linear


@pytest.mark.parametrize("scheme", SCHEMES)
def test_dequantize_gives_an_ordinary_model_with_the_same_values(scheme):
    model, ids = bitlean.quantize(TiedModel(), scheme, embeddings=True), torch.tensor([1, 5, 9])
    expected = model(ids)
    bitlean.dequantize(model)
    assert relative_error(model(ids), expected) < 2**0.5 * product_tolerance(scheme)  # two layers
    assert all(type(p) is nn.Parameter and p.requires_grad for p in model.parameters())
    assert type(model.body) is nn.Linear
    assert model.state_dict().keys() == TiedModel().state_dict().keys()
