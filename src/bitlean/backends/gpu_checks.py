"""A device's kernels against the reference, on tiny inputs. Each check raises if they differ."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bitlean.backends.matrix import Matrix
from bitlean.backends.reference import optimizer_step as reference
from bitlean.backends.step import ParamStep, Rule, Update
from bitlean.numerics import state_slots
from bitlean.numerics.blocks import Storage
from bitlean.numerics.schemes import format_for

_MANY_ROWS = 80


def _random(dtype: torch.dtype, *shape: int) -> Tensor:
    """The program's own random numbers must not depend on whether a check ran."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def _require_near(name: str, actual: Tensor, expected: Tensor, limit: float) -> None:
    error = float((actual.cpu().double() - expected.double()).norm() / expected.double().norm())
    if not error <= limit:
        raise ArithmeticError(f"{name} is off by {error:.2%}")


def check_step(
    backend: Any,
    device: torch.device,
    rule: Rule,
    coefficients: int,
    storage: Storage,
    dtype: torch.dtype,
) -> None:
    update = Update(rule, 0.5, ((0.5, 0.25) * 4)[:coefficients], retention=0.75)
    results = []
    for runner, place in ((reference, torch.device("cpu")), (backend, device)):
        jobs = []
        for seed, shape in enumerate([(3, 272), (301,)]):
            param, grad = _random(dtype, 2, *shape).to(place, copy=True)
            zeros = [torch.zeros(shape) for _ in rule.slots]
            state = [t.to(place, copy=True) for t in state_slots.encode(rule.slots, zeros, storage)]
            jobs.append(ParamStep(update, param, grad, None, storage, state, seed))
        if not backend.accepts(jobs[0]):
            return
        for step in (1, 2):
            runner.step([job._replace(update=replace(update, step=step)) for job in jobs])
        results.append([job.param for job in jobs])
    for expected, actual in zip(*results, strict=True):
        _require_near(f"a step of {rule.name}", actual, expected, 1e-3)


def check_products(
    backend: Any, device: torch.device, scheme: str, signs: bool, dtype: torch.dtype
) -> None:
    format = replace(format_for(scheme, 48, 256), signs=signs)
    parts = format.quantize(_random(dtype, 48, 256))
    matrix = Matrix.whole(format, {name: part.to(device) for name, part in parts.items()})
    weight, bias = format.decode(parts, torch.arange(48)), _random(dtype, 48)
    bound = backend.bound_linear(matrix)
    for rows in (1, 1, 20, _MANY_ROWS):  # a second call is launched in another way
        input, grad = _random(dtype, rows, 256), _random(dtype, rows, 48)
        operands = input.to(device), bias.to(device)
        if (output := bound(*operands)) is None:
            output = backend.linear(operands[0], matrix, operands[1])
        _require_near(f"a product in {scheme}", output, input.float() @ weight.T + bias, 0.04)
    for backward in (backend.linear_backward, backend.rounded_backward):
        _require_near(
            f"a gradient in {scheme}",
            backward(grad.to(device), matrix),
            grad.float() @ weight,
            0.03,
        )


def check_attention(backend: Any, device: torch.device, dtype: torch.dtype, head_size: int) -> None:
    qkv, starts = _random(dtype, 8, 3, 2, head_size), torch.tensor([0, 3, 8], dtype=torch.int32)
    actual = backend.varlen_attn(*qkv.to(device).unbind(1), *[starts.to(device)] * 2, 5, 5)
    by_head = (rows.float().permute(1, 2, 0, 3) for rows in qkv.split([3, 5]))
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = torch.cat([attend(*rows).transpose(0, 1) for rows in by_head])
    _require_near("packed attention", actual, expected, 0.02)
