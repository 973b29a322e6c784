"""Stochastic gradient descent with momentum, as torch has it."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from bitlean.backends.step import Rule, Update
from bitlean.numerics.state_codes import MinifloatCode
from bitlean.numerics.state_slots import Slot
from bitlean.ops.clipping import DESCENT
from bitlean.optim.algorithm import Algorithm, average, up_to_one
from bitlean.optim.base import FusedOptimizer
from bitlean.optim.options import Options, SharedOptions, betas_of

MOMENTUM_BUFFER = Slot("momentum_buffer", MinifloatCode(8), optional=True)


def _momentum(c: Sequence[float], grad: Tensor, state: list[Tensor]) -> Tensor:
    state[0] = average(state[0], grad, c)
    return state[0]


def _nesterov(c: Sequence[float], grad: Tensor, state: list[Tensor]) -> Tensor:
    return grad + _momentum(c, grad, state) * c[0]


MOMENTUM_RULE = Rule("momentum", (MOMENTUM_BUFFER,), _momentum)
NESTEROV_RULE = Rule("nesterov", (MOMENTUM_BUFFER,), _nesterov)


def _update(options: Options, step: int) -> Update:
    momentum, dampening = options["momentum"], options["dampening"]
    if options["nesterov"] and (not momentum or dampening):
        raise ValueError("nesterov=True needs a momentum above 0 and a dampening of 0")
    rule = NESTEROV_RULE if options["nesterov"] else MOMENTUM_RULE if momentum else DESCENT
    # The buffer starts as the first gradient, undamped.
    weights = (momentum, 1 - dampening * up_to_one(step - 1))
    return Update(rule, options["lr"], weights, l2=options["weight_decay"])


def _from_bitsandbytes(group: Options) -> dict[str, Any]:
    momentum, dampening = betas_of(group, 2)
    return {"momentum": momentum, "dampening": dampening, "nesterov": False}


MOMENTUM = Algorithm(_update, _from_bitsandbytes, (("momentum_buffer",),), torch.optim.SGD)


class SGD(FusedOptimizer):
    """`torch.optim.SGD`. Without momentum it has no state to quantize."""

    _algorithm = MOMENTUM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, shared)


class SGD8bit(SGD):
    """`SGD` with 8-bit state."""

    _fixed_bits = 8


class SGD32bit(SGD):
    """`SGD` with 32-bit state."""

    _fixed_bits = 32
