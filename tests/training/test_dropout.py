import pytest
import torch
from torch import nn

from bitlean.training.dropout import use_quick_dropout


def quick(share):
    use_quick_dropout(module := nn.Dropout(share))
    return module


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_it_drops_its_share_and_keeps_the_mean(share):
    torch.manual_seed(0)
    input = torch.ones(1001, 401, requires_grad=True)
    (output := quick(share)(input)).sum().backward()
    assert torch.equal(input.grad, output)
    # Four neighbours take the four quarters of one draw.
    for quarter in output.detach().flatten()[:400_000].view(-1, 4).T:
        assert float((quarter == 0).float().mean()) == pytest.approx(share, abs=0.005)
    assert float(output.detach().mean()) == pytest.approx(1, abs=0.02)


def test_it_follows_the_seed():
    module, input = quick(0.5), torch.ones(99, dtype=torch.bfloat16)
    torch.manual_seed(1)
    first, second = module(input), module(input)
    torch.manual_seed(1)
    assert torch.equal(module(input), first) and not torch.equal(first, second)
    assert first.dtype is torch.bfloat16


def test_the_edges_are_torchs():
    input = torch.ones(7)
    assert torch.equal(quick(0.0)(input), input) and not quick(1.0)(input).any()
    assert torch.equal(quick(0.5).eval()(input), input)
