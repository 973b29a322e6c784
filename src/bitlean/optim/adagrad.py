"""Adagrad (Duchi et al., 2011), as torch has it."""

from collections.abc import Sequence
from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from bitlean.backends.step import Rule, Update
from bitlean.numerics.rounding import exact_sqrt
from bitlean.numerics.state_codes import LogCode
from bitlean.numerics.state_slots import Slot
from bitlean.optim.algorithm import Algorithm
from bitlean.optim.base import FusedOptimizer
from bitlean.optim.options import Options, SharedOptions


def _adagrad(c: Sequence[float], grad: Tensor, state: list[Tensor]) -> Tensor:
    (eps,) = c
    state[0] = state[0] + grad * grad
    return grad / (exact_sqrt(state[0]) + eps)


_RULE = Rule("adagrad", (Slot("sum", LogCode(8), root=True),), _adagrad)


def _update(options: Options, step: int) -> Update:
    rate = options["lr"] / (1 + (step - 1) * options["lr_decay"])
    return Update(_RULE, rate, (options["eps"],), l2=options["weight_decay"])


ADAGRAD = Algorithm(
    _update,
    lambda group: {"eps": group["eps"], "lr_decay": 0, "initial_accumulator_value": 0},
    (("sum",),),
    torch.optim.Adagrad,
    initial_value=lambda options: options.get("initial_accumulator_value", 0.0),
)


class Adagrad(FusedOptimizer):
    """`torch.optim.Adagrad`."""

    _algorithm = ADAGRAD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, shared)


class Adagrad8bit(Adagrad):
    """`Adagrad` with 8-bit state."""

    _fixed_bits = 8


class Adagrad32bit(Adagrad):
    """`Adagrad` with 32-bit state."""

    _fixed_bits = 32
