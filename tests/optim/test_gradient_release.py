import copy
import gc
import weakref

import pytest
import torch
import transformers
from torch import nn

from bitlean import optim
from bitlean.integrations.transformers import make_optimizer
from tests.helpers import assert_same, state_bytes
from tests.tiny_models import TiedModel, tiny_config


def backward(model, step=0):
    model(torch.tensor([1, 5, step % 12])).float().square().mean().backward()


@pytest.mark.parametrize("kind", [optim.AdamW8bit, optim.AdamW4bit, optim.LAMB8bit, optim.Muon8bit])
def test_it_gives_the_bits_of_ordinary_steps(kind):
    models = [model := TiedModel().bfloat16(), copy.deepcopy(model)]
    for model, release in zip(models, (True, False), strict=True):
        optimizer = kind(model.parameters(), gradient_release=release)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
        for step in range(4):
            backward(model, step)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    assert_same(*(model.state_dict() for model in models))


def test_no_two_gradients_exist_at_once_and_four_bytes_are_held():
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4))).bfloat16()
    seen, alive = [], []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda p: seen.append(weakref.ref(p.grad)))
        param.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(r() is not None for r in seen))
        )
    optimizer = optim.AdamW8bit(model.parameters(), gradient_release=True)
    model(torch.randn(2, 256).bfloat16()).sum().backward()
    optimizer.step()
    assert alive == [1] * 4
    assert all(param.grad is None for param in model.parameters())
    assert 2 + state_bytes(optimizer) / (4 * 256 * 256) < 4.02


@pytest.mark.parametrize(
    "misuse",
    [
        lambda model, _: backward(model),
        lambda model, optimizer: (optimizer.zero_grad(), backward(model)),
        lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1e9),
        lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 1.0),
        lambda _, optimizer: (
            (s := torch.GradScaler("cpu")).scale(torch.ones(1)),
            s.step(optimizer),
        ),
    ],
)
def test_what_needs_the_gradients_is_refused_and_moves_nothing(misuse):
    optimizer = optim.AdamW8bit((model := TiedModel()).parameters(), gradient_release=True)
    backward(model)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="leave out gradient_release"):
        misuse(model, optimizer)
    assert_same(model.state_dict(), before)


def test_it_ends_with_its_optimizer_and_follows_copies_and_loads():
    optimizer = optim.AdamW8bit((model := TiedModel()).parameters(), gradient_release=True)
    optimizer.load_state_dict(optimizer.state_dict())
    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    del optimizer
    gc.collect()
    for each in (model, twin):
        backward(each)
    assert model.body.weight.grad.any()
    assert len(twins_optimizer.state) == 3


def test_it_can_be_switched_off():
    optimizer = optim.AdamW8bit((model := TiedModel()).parameters(), gradient_release=True)
    optimizer.gradient_release = False
    backward(model)
    assert model.body.weight.grad.any()
    assert not optimizer.state


def test_later_groups_and_unfrozen_parameters_step_too():
    model = TiedModel()
    model.body.bias.requires_grad_(False)
    optimizer = optim.SGD(model.body.parameters(), gradient_release=True)
    optimizer.add_param_group({"params": [model.table.weight]})
    model.body.bias.requires_grad_(True)
    for stepped_early in (2, 3):
        before = [param.clone() for param in model.parameters()]
        backward(model)
        assert 3 - sum(map(torch.equal, before, model.parameters())) == stepped_early
        optimizer.step()
        optimizer.zero_grad()
        assert not any(map(torch.equal, before, model.parameters()))


def test_trainer(tmp_path):
    def trained(release, **options):
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_config(tiny_config())
        args = transformers.TrainingArguments(tmp_path, max_steps=3, use_cpu=True, **options)
        optimizer = make_optimizer(model, args, gradient_release=release)
        rows = [{"input_ids": [2, 4 + i % 2, 3], "labels": i % 2} for i in range(8)]
        transformers.Trainer(model, args, train_dataset=rows, optimizers=(optimizer, None)).train()
        return model.state_dict()

    assert_same(trained(True, max_grad_norm=0), trained(False, max_grad_norm=0))
    with pytest.raises(ValueError, match="gradient_accumulation_steps=1, max_grad_norm=0"):
        trained(True, gradient_accumulation_steps=2)
