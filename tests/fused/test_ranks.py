"""Fused models under DDP and FSDP2, on two real processes."""

import copy
import warnings

import pytest
import torch
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import bitlean
from bitlean.backends.gloo import pause_at_exit
from tests.fused.steps import assert_near, batch, needs_kernels, trainable, with_lora
from tests.processes import run_ranks


def train(model, batches, wrap=lambda model: model):
    """Two steps, so that the second sees what the first has changed."""
    wrapped = wrap(model)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
    for _ in range(2):
        optimizer.zero_grad()
        for inputs in batches:
            (wrapped(**inputs, labels=inputs["input_ids"]).loss / len(batches)).backward()
        optimizer.step()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {
        name: grad.full_tensor() if isinstance(grad, DTensor) else grad
        for name, grad in grads.items()
    }


def shard(model):
    for module in model.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module)
    return fully_shard(model)


def run_rank():
    warnings.filterwarnings("error", "bitlean.fuse")
    distributed.init_process_group("gloo")
    pause_at_exit()
    full = trainable("qwen2", "ForCausalLM")
    qlora = with_lora(bitlean.quantize(copy.deepcopy(full), "nf4"))
    batches = [batch(20, 20), batch(9)]
    own = [batches[distributed.get_rank()]]
    for host, precision, limit in (
        (full, "fp32", 1e-4),
        (full, "int8", 0.1),
        (qlora, "int8", 0.1),
        (qlora, None, 1e-4),
    ):
        models = [copy.deepcopy(host) for _ in range(3)]
        for model in models * bool(precision):
            bitlean.fuse(model, precision)
        expected = train(models[0], batches)
        assert_near(
            train(models[1], own, torch.nn.parallel.DistributedDataParallel), expected, limit
        )
        assert_near(train(models[2], own, shard), expected, limit)

    name = "base_model.model.model.layers.0.mlp.up_proj.base_layer.weight"
    whole, part = qlora.get_parameter(name), models[2].get_parameter(name).to_local()
    assert 0.5 <= part.rows.nbytes / whole.stored_bytes < 0.52
    state = get_model_state_dict(models[2], options=StateDictOptions(full_state_dict=True))
    assert torch.equal(state[name], whole.dequantize())
    with pytest.raises(ValueError, match="ignored_params"):
        fully_shard(bitlean.quantize(torch.nn.Sequential(torch.nn.Linear(64, 65)), "int8"))
    distributed.destroy_process_group()


@needs_kernels
def test_ddp_and_fsdp2_give_the_gradients_of_one_process():
    codes, errors = run_ranks(2, __file__)
    assert not any(codes), errors[0] + errors[1]


if __name__ == "__main__":
    run_rank()
