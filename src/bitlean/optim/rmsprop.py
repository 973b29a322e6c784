"""RMSprop, as torch has it."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from bitlean.backends.step import Rule, Update
from bitlean.numerics.rounding import exact_sqrt
from bitlean.numerics.state_codes import LogCode, MinifloatCode
from bitlean.numerics.state_slots import Slot
from bitlean.optim.algorithm import Algorithm, average, weights_of
from bitlean.optim.base import FusedOptimizer
from bitlean.optim.options import Options, OptionsBesideCapturable, betas_of
from bitlean.optim.sgd import MOMENTUM_BUFFER

_SQUARE_AVERAGE = Slot("square_avg", LogCode(8), root=True)
# The variance is a difference of near equals. As a ratio of at most 1 the mean cannot make it
# negative, and 16 bits keep it from drowning in rounding noise.
_GRAD_AVERAGE = Slot("grad_avg", MinifloatCode(16), divisor=0, optional=True)


@cache
def _rule(centered: bool, has_momentum: bool) -> Rule:
    def direction(c: Sequence[float], grad: Tensor, state: list[Tensor]) -> Tensor:
        eps, momentum = c[2:]
        variance = state[0] = average(state[0], grad * grad, c)
        if centered:
            state[1] = average(state[1], grad, c)
            variance = (variance - state[1] * state[1]).clamp(min=0)
        scaled = grad / (exact_sqrt(variance) + eps)
        if has_momentum:
            scaled = state[-1] = state[-1] * momentum + scaled
        return scaled

    name, slots = "rmsprop", [_SQUARE_AVERAGE]
    if centered:
        name += "_centered"
        slots.append(_GRAD_AVERAGE)
    if has_momentum:
        name += "_momentum"
        slots.append(MOMENTUM_BUFFER)
    return Rule(name, tuple(slots), direction)


def _update(options: Options, step: int) -> Update:
    if options["alpha"] > 1:
        raise ValueError(f"alpha must be from 0 to 1; got {options['alpha']}")
    rule = _rule(bool(options["centered"]), bool(options["momentum"]))
    coefficients = (*weights_of(options["alpha"]), options["eps"], options["momentum"])
    return Update(rule, options["lr"], coefficients, l2=options["weight_decay"])


def _from_bitsandbytes(group: Options) -> dict[str, Any]:
    alpha, momentum = betas_of(group, 2)
    return {"alpha": alpha, "momentum": momentum, "eps": group["eps"], "centered": False}


RMSPROP = Algorithm(_update, _from_bitsandbytes, (("square_avg",),), torch.optim.RMSprop)


class RMSprop(FusedOptimizer):
    """`torch.optim.RMSprop`."""

    _algorithm = RMSPROP

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **shared: Unpack[OptionsBesideCapturable],
    ) -> None:
        defaults = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "centered": centered,
            "capturable": capturable,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults, shared)


class RMSprop8bit(RMSprop):
    """`RMSprop` with 8-bit state."""

    _fixed_bits = 8


class RMSprop32bit(RMSprop):
    """`RMSprop` with 32-bit state."""

    _fixed_bits = 32
