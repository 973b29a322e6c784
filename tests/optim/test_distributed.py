"""Real gloo processes run this file as a program."""

import copy
import sys
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import bitlean
from bitlean import optim
from bitlean.backends.gloo import pause_at_exit
from bitlean.optim.shards import gathered, whole
from tests.helpers import assert_same, use_threads
from tests.processes import run_ranks

EXACT = {
    "adamw8": optim.AdamW8bit,
    "adamw4": optim.AdamW4bit,
    "muon": optim.Muon8bit,
    "one grid": lambda params: optim.Lion8bit(params, block_wise=False),
}
CLIPPING = [
    lambda params: optim.LAMB32bit(params, lr=0.01),
    lambda params: optim.SGD(params, lr=0.1, momentum=0.9, percentile_clipping=5),
]


def build(dtype=torch.float32):
    """Uneven rows, a long bias, a narrow matrix, and one that leaves a rank without rows."""
    torch.manual_seed(0)
    sizes = [(300, 130), (130, 7), (7, 4100), (4100, 1)]
    return nn.Sequential(*(nn.Linear(*size) for size in sizes)).to(dtype)


def shard(model, **options):
    return fully_shard(
        model, mesh=init_device_mesh("cpu", (distributed.get_world_size(),)), **options
    )


def train(model, optimizer, steps):
    """On given gradients: those of a backward pass would depend on how ranks sum them."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in model.parameters():
            grad = (torch.randn(param.shape, generator=generator) * (1 + step)).to(param.dtype)
            if isinstance(param, DTensor):
                grad = distribute_tensor(
                    grad, param.device_mesh, param.placements, src_data_rank=None
                )
            param.grad = grad
        optimizer.step()
    return [whole(p.detach()) for p in model.parameters()], [
        gathered(optimizer.state[p]) for p in model.parameters()
    ]


def unsharded(make, steps, dtype=torch.float32):
    return train(model := build(dtype), make(model.parameters()), steps)


def assert_replicas_agree(tensors):
    mine = [tensor.detach() for tensor in tensors]
    distributed.all_gather_object(everyones := [None] * distributed.get_world_size(), mine)
    assert_same(*everyones)


def check_ddp():
    model = DistributedDataParallel(build(torch.bfloat16))
    optimizer = optim.AdamW8bit(model.parameters())
    torch.manual_seed(distributed.get_rank())
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(5, 300).bfloat16()).square().mean().backward()
        optimizer.step()
    assert_replicas_agree([*model.parameters(), *optimizer.state[model.module[0].weight].values()])

    before, _optimizer = (
        copy.deepcopy(model.state_dict()),
        optim.SGD(model.parameters(), gradient_release=True),
    )
    with pytest.raises(RuntimeError, match="fully_shard"):
        model(torch.randn(5, 300).bfloat16()).sum().backward()
    assert_same(model.state_dict(), before)


def check_frozen_layers():
    for wrap in (DistributedDataParallel, lambda m: shard(m, ignored_params={m[0].weight})):
        model = bitlean.quantize(build(), "nf4", skip=["1", "2", "3"])
        codes = model[0].weight.codes.clone()
        wrapped = wrap(model)
        wrapped(torch.randn(5, 300)).sum().backward()
        optim.AdamW8bit(model.parameters()).step()
        assert_same(model[0].weight.codes, codes)


def check_fsdp_backward():
    def trained(sharded, release=False):
        torch.manual_seed(0)
        model = bitlean.quantize(
            nn.Sequential(nn.Linear(200, 195), nn.Linear(195, 2)), trainable=True
        )
        optimizer = optim.AdamW8bit(
            (shard(model) if sharded else model).parameters(), gradient_release=release
        )
        for _ in range(3):
            model(torch.randn(5, 200)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [whole(param.detach()) for param in model.parameters()]

    expected = trained(False)  # both ranks have the same batch, so their mean is exact
    assert_same(trained(True), expected)
    assert_same(trained(True, release=True), expected)


def check_shards():
    model = shard(build(torch.bfloat16))
    weights, _ = train(model, optimizer := optim.AdamW8bit(model.parameters()), range(3))
    assert_same(weights[0], unsharded(optim.AdamW8bit, range(3), torch.bfloat16)[0][0])
    state = optimizer.state[model[0].weight]
    assert state["exp_avg_codes"].to_local().shape == (65, 300)
    assert state["exp_avg_grids"].to_local().shape == (65, 2)
    theirs = torch.optim.AdamW(model.parameters())
    theirs.load_state_dict(optimizer.torch_state_dict())
    theirs.step()
    optimizer.load_state_dict(theirs.state_dict())
    optimizer.step()

    for make in CLIPPING:
        actual = train(model := shard(build()), make(model.parameters()), range(3))
        torch.testing.assert_close(actual, unsharded(make, range(3)))
    model = shard(build(), shard_placement_fn=lambda p: Shard(1) if p.shape == (130, 300) else None)
    actual = train(model, optim.AdamW8bit(model.parameters()), range(3))
    assert_same(actual, unsharded(optim.AdamW8bit, range(3)))


def save(folder):
    for check in (check_ddp, check_frozen_layers, check_fsdp_backward, check_shards):
        check()
    for name, make in EXACT.items():
        optimizer = make((model := shard(build())).parameters())
        assert_same(train(model, optimizer, range(3)), unsharded(make, range(3)))
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        options = StateDictOptions(full_state_dict=True)
        assert (
            get_state_dict(model, optimizer, options=options)[1]["state"]["0.weight"]["step"] == 3
        )
        dcp.save(state, checkpoint_id=f"{folder}/{name}")


def resume(folder, wrap=shard):
    for name, make in EXACT.items():
        optimizer = make((model := wrap(build())).parameters())
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=f"{folder}/{name}")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        assert_same(train(model, optimizer, range(3, 5)), unsharded(make, range(5)))


@pytest.mark.sampled(2)
def test_two_ranks_train_as_one_and_their_checkpoint_resumes_on_one_and_three(tmp_path):
    for count, stage in ((2, "save"), (3, "resume")):
        codes, errors = run_ranks(count, __file__, stage, tmp_path)
        assert not any(codes), errors[0] + errors[1]
    with warnings.catch_warnings(), use_threads(1):
        warnings.filterwarnings("ignore", "torch.distributed is")
        resume(tmp_path, wrap=lambda model: model)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    pause_at_exit()
    {"save": save, "resume": resume}[sys.argv[1]](sys.argv[2])
    distributed.barrier()
    distributed.destroy_process_group()
