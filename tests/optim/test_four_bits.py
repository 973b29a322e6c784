import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from bitlean import optim
from bitlean.optim.state import as_floats
from tests.backends.cases import OPTIONS, outcome
from tests.helpers import (
    DTYPES,
    OPTIMIZER_SETS,
    assert_same,
    parameter,
    relative_error,
    state_bytes,
    train,
    twin,
)

SAMPLE = Path(__file__).with_name("four_bits_v1.safetensors")


@pytest.mark.parametrize("options", [{}, OPTIONS["nearest"], {"max_unorm": 0.01}], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_kernels_match_reference(dtype, options):
    expected = outcome("reference", "adamw", dtype, options | {"optim_bits": 4})
    for name in OPTIMIZER_SETS:
        assert_same(outcome(name, "adamw", dtype, options | {"optim_bits": 4}), expected)


@pytest.mark.parametrize("shape", [(4097,), (200, 33), (64, 768), (3000, 3)])
def test_state_takes_little_over_a_byte(shape):
    train(optimizer := optim.AdamW4bit([param := parameter(*shape)]), 1)
    assert 1 < state_bytes(optimizer) / param.numel() < 1.1


@pytest.mark.parametrize(("decades", "limit"), [(0, 0.15), (4, 0.35)])
def test_it_stays_near_torch(decades, limit):
    ours, theirs = (torch.nn.Parameter(torch.zeros(4096)) for _ in "ab")
    optimizers = optim.AdamW4bit([ours]), torch.optim.AdamW([theirs])
    mean, scales = 0.3 * torch.randn(4096), 10 ** (-decades * torch.rand(4096))
    for _ in range(1000):
        ours.grad = theirs.grad = scales * (mean + torch.randn(4096))
        for optimizer in optimizers:
            optimizer.step()
    assert relative_error(ours, theirs) < limit


def test_a_lost_weight_leaves_its_neighbours(kernels):
    optimizer = optim.AdamW4bit([param := parameter(4096)])
    param.grad = torch.randn(4096).index_fill(0, torch.tensor(7), float("nan"))
    optimizer.step()
    train(optimizer, 3)
    assert (~param.isfinite()).nonzero().tolist() == [[7]]


@pytest.mark.parametrize("width", [8, 64])
def test_sparse_gradients_move_only_their_rows_and_state(kernels, width):
    table = torch.nn.Embedding(600, width, sparse=True)
    optimizer, before = optim.AdamW4bit(table.parameters()), table.weight.detach().clone()
    table(torch.tensor([3, 500])).sum().backward()
    optimizer.step()
    assert (table.weight != before).any(1).nonzero().flatten().tolist() == [3, 500]
    pairs = optimizer.state[table.weight]["nibble_pairs"]
    assert pairs.any(1).nonzero().flatten().tolist() == [3, 500]


def test_it_resumes_to_the_same_bits():
    first = optim.AdamW4bit([param := parameter(70, 70, dtype=torch.bfloat16)])
    train(first, 5)
    second = optim.AdamW4bit([other := twin(param)])
    second.load_state_dict(first.state_dict())
    for optimizer in (first, second):
        train(optimizer, range(5, 10))
    assert_same(other, param)


@pytest.mark.parametrize("other", [optim.AdamW8bit, optim.AdamW32bit, torch.optim.AdamW])
def test_state_crosses_between_widths(other):
    train(wide := other([param := parameter(70, 70)]), 20)
    narrow = optim.AdamW4bit([copy := twin(param)])
    narrow.load_state_dict(wide.state_dict())
    before = param.detach().clone()
    for optimizer in (wide, narrow):
        train(optimizer, range(20, 21))
    assert relative_error(copy - before, param - before) < 0.2
    assert state_bytes(narrow) < 1.1 * param.numel()
    wide.load_state_dict(
        narrow.torch_state_dict() if other is torch.optim.AdamW else narrow.state_dict()
    )
    train(wide, range(21, 22))
    assert "nibble_pairs" not in wide.state[param]


@pytest.mark.parametrize(
    "make",
    [
        lambda params: optim.AdamW4bit(params, amsgrad=True),
        lambda params: optim.AdamW4bit(params, block_wise=False),
        lambda params: optim.Lion(params, optim_bits=4),
    ],
)
def test_what_has_no_four_bit_form_is_refused(make):
    with pytest.raises(ValueError, match="use optim_bits=8"):
        make([parameter(3)])


def moments(optimizer, param):
    slots = optimizer._parameters_and_settings(optimizer.param_groups)[1][0].rule.slots
    return {f"value/{k}": v for k, v in as_floats(optimizer.state[param], param, slots).items()}


def test_the_frozen_sample_still_means_the_same():
    sample, optimizer = load_file(SAMPLE), optim.AdamW4bit([param := parameter(3, 40)])
    values = {key: sample.pop(key) for key in list(sample) if key.startswith("value/")}
    groups = json.loads(bytes(sample.pop("groups").tolist()))
    optimizer.load_state_dict({"state": {0: sample}, "param_groups": groups})
    assert_same(moments(optimizer, param), values)


if __name__ == "__main__":
    assert not SAMPLE.exists(), f"{SAMPLE} is frozen"
    train(optimizer := optim.AdamW4bit([param := parameter(3, 40)], min_8bit_size=0), 3)
    text = json.dumps(optimizer.state_dict()["param_groups"])
    groups = {"groups": torch.tensor(list(text.encode()), dtype=torch.uint8)}
    save_file(optimizer.state[param] | moments(optimizer, param) | groups, SAMPLE)
