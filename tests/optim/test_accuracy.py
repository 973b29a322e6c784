"""Long runs against 32-bit state. All backends give the same bits, so the default one will do."""

from functools import partial
from itertools import product

import pytest
import torch

from benchmarks.gradient_streams import OUTLIER_STREAMS, STREAMS, drift
from bitlean import optim
from tests.helpers import VARIANTS, make, parameter, state_bytes, train

# Without a signal, nothing averages out the noise of a second moment spread over four decades.
LIMITS = {"steady": 0.02, "wide, no signal": 0.09, **dict.fromkeys(OUTLIER_STREAMS, 0.10)}

OTHERS = sorted(VARIANTS.keys() - {"descent", "adam", "adamw"})


@pytest.mark.sampled(4)
@pytest.mark.parametrize("stream", STREAMS)
def test_adamw_stays_near_torch(stream):
    assert drift(optim.AdamW8bit, torch.optim.AdamW, stream) <= LIMITS.get(stream, 0.07)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(("variant", "stream"), list(product(OTHERS, ["wide", "1e4 always"])))
def test_every_optimizer_stays_near_its_32_bit_form(variant, stream):
    build = partial(make, variant, weight_decay=0)
    assert drift(build, partial(build, optim_bits=32), stream, steps=1000) <= 0.10


def test_an_idle_second_moment_decays_at_its_rate():
    param = parameter(4096)
    optimizer = optim.AdamW8bit([param])
    train(optimizer, 1000)
    before = optimizer.torch_state_dict()["state"][0]["exp_avg_sq"]
    for _ in range(2000):
        param.grad = 0.01 * torch.randn(4096) * (torch.arange(4096) % 2)
        optimizer.step()
    after = optimizer.torch_state_dict()["state"][0]["exp_avg_sq"]
    assert (after / before)[::2].mean() == pytest.approx(0.135, rel=0.03)


def test_rarely_hit_embedding_rows_take_no_wild_steps():
    def largest_step(cls):
        torch.manual_seed(0)
        table = torch.nn.Embedding(500, 64)
        optimizer = cls(table.parameters())
        largest = 0.0
        for _ in range(600):
            optimizer.zero_grad()
            rows = (torch.rand(4) ** 4 * 500).long()
            (table(rows) * torch.randn(4, 64)).sum().backward()
            before = table.weight.detach().clone()
            optimizer.step()
            largest = max(largest, (table.weight - before).abs().max().item())
        return largest

    assert largest_step(optim.AdamW8bit) <= 2 * largest_step(torch.optim.AdamW)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("stochastic", "movement"), [(True, 0.01), (False, 0.0)])
def test_small_steps_on_16_bit_weights_add_up(dtype, stochastic, movement):
    param = torch.nn.Parameter(torch.ones(4096, dtype=dtype))
    param.grad = torch.ones_like(param)
    optimizer = optim.AdamW8bit([param], lr=1e-5, weight_decay=0, stochastic_rounding=stochastic)
    for _ in range(1000):
        optimizer.step()
    assert 1 - param.float().mean().item() == pytest.approx(movement, rel=0.02)


@pytest.mark.parametrize("shape", [(4097,), (768, 768), (4096, 1), (512, 31), (128, 32), (99, 257)])
def test_adam_state_takes_at_most_2_1_bytes_per_weight(shape):
    param = parameter(*shape)
    optimizer = optim.AdamW8bit([param])
    train(optimizer, 1)
    assert state_bytes(optimizer) <= 2.1 * param.numel()


@pytest.mark.parametrize(
    "options", [{}, {"block_wise": False, "max_unorm": 0.1, "percentile_clipping": 5}], ids=str
)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_step_allocates_nothing_of_a_parameters_size(options, transposed):
    values = torch.randn(512, 512).bfloat16()
    param = torch.nn.Parameter(values.t() if transposed else values)
    optimizer = optim.AdamW8bit([param], **options)
    train(optimizer, 1)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert max(event.cpu_memory_usage for event in profile.events()) < 1024
