import copy
import gc
import pickle

import pytest
import torch

from bitlean import nn, optim
from tests.helpers import assert_same, is_quantized, train

CLASSES = [nn.Embedding, nn.StableEmbedding]


def materialized(table):
    table = table.to("meta").to_empty(device="cpu")
    table.reset_parameters()
    return table


def assigned(table):
    table.load_state_dict(copy.deepcopy(table.state_dict()), assign=True)
    return table


def tied_to_a_head(table):
    table.weight = torch.nn.Linear(64, 100).weight
    return table


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table,
        copy.deepcopy,
        lambda table: pickle.loads(pickle.dumps(table)),
        lambda table: table.to(torch.bfloat16),
        lambda table: type(table).from_pretrained(table.weight.detach(), freeze=False),
        materialized,
        assigned,
        tied_to_a_head,
    ],
)
@pytest.mark.parametrize("cls", CLASSES)
def test_state_stays_in_32_bits_and_only_there(cls, change):
    weight = change(cls(100, 64)).weight
    gc.collect()
    other = torch.nn.Embedding(100, 64).weight
    optimizer = optim.AdamW8bit([weight, other])
    train(optimizer, 1)
    assert not is_quantized(optimizer, weight)
    assert is_quantized(optimizer, other)


def test_a_head_tied_to_the_table_shares_its_32_bits_in_a_copy():
    model = torch.nn.Sequential(nn.Embedding(100, 64), torch.nn.Linear(64, 100, bias=False))
    model[1].weight = model[0].weight
    model = copy.deepcopy(model)
    optimizer = optim.AdamW8bit(model[1].parameters())
    train(optimizer, 1)
    assert not is_quantized(optimizer, model[1].weight)


def test_a_weight_that_is_untied_again_loses_the_32_bits():
    table, head = nn.Embedding(100, 64), torch.nn.Linear(64, 100)
    own, table.weight = table.weight, head.weight
    table.weight = own
    optimizer = optim.AdamW8bit([own, head.weight])
    train(optimizer, 1)
    assert [is_quantized(optimizer, weight) for weight in (own, head.weight)] == [False, True]


def test_the_users_override_beats_the_tables():
    table = nn.Embedding(100, 64)
    optim.GlobalOptimManager.get_instance().override_config(table.weight, "optim_bits", 8)
    optimizer = optim.AdamW8bit(table.to(torch.bfloat16).parameters())
    train(optimizer, 1)
    assert is_quantized(optimizer, table.weight)


@pytest.mark.parametrize("cls", CLASSES)
def test_starts_xavier_uniform_with_a_zero_padding_row(cls):
    table = cls(100, 50, 3)
    assert table.weight.abs().max().item() == pytest.approx((6 / 150) ** 0.5, rel=0.01)
    assert not table.weight[3].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_stable_embedding_normalizes_in_the_default_dtype(dtype):
    table = nn.StableEmbedding(10, 16, dtype=dtype)
    expected = torch.nn.functional.layer_norm(table.weight[[1, 4]].float(), (16,)).to(dtype)
    assert_same(table(torch.tensor([1, 4])), expected)
    assert table.state_dict().keys() == {"weight", "norm.weight", "norm.bias"}
    assert table.half()(torch.tensor([1])).dtype is torch.float16
