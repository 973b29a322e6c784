"""AdEMAMix (Pagliardini et al., 2024; arXiv 2409.03137)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from bitlean.backends.step import Rule, Update
from bitlean.numerics.rounding import exact_sqrt
from bitlean.numerics.state_codes import MinifloatCode
from bitlean.numerics.state_slots import Slot
from bitlean.optim.adam import (
    EPS_INDEX,
    FIRST_MOMENT,
    SECOND_MOMENT,
    advance_moments,
    corrected_update,
)
from bitlean.optim.algorithm import Algorithm, average, up_to_one, weights_of
from bitlean.optim.base import FusedOptimizer
from bitlean.optim.options import Options, SharedOptions, betas_of

# It gathers rounding errors over some 10,000 steps. So it takes 16 bits, and is not stored as a
# ratio, through which it would gather the second moment's errors too.
_SLOW_AVERAGE = Slot("exp_avg_slow", MinifloatCode(16))


def _ademamix(c: Sequence[float], grad: Tensor, state: list[Tensor]) -> Tensor:
    advance_moments(c, grad, state)
    state[2] = average(state[2], grad, c[5:7])
    eps, slow_share = c[EPS_INDEX], c[7]
    return (state[0] + state[2] * slow_share) / (exact_sqrt(state[1]) + eps)


_RULE = Rule("ademamix", (FIRST_MOMENT, SECOND_MOMENT, _SLOW_AVERAGE), _ademamix)


def _half_life(beta: float) -> float:
    return math.log(0.5) / math.log(beta) if beta else 0.0


def _update(options: Options, step: int) -> Update:
    beta1, beta2, beta3 = betas_of(options, 3)
    lr, alpha = options["lr"], options["alpha"]
    if options["t_alpha"]:
        alpha = alpha * up_to_one(step / options["t_alpha"])
    if options["t_beta3"] and beta3 > beta1:
        progress = up_to_one(step / options["t_beta3"])
        beta3 = 0.5 ** (1 / ((1 - progress) * _half_life(beta1) + progress * _half_life(beta3)))
    update = corrected_update(_RULE, options, (beta1, beta2), step)
    # The gain corrects the fast average's bias, and the slow one is to have no such correction.
    coefficients = (*update.coefficients, *weights_of(beta3), alpha * (1 - beta1**step))
    return replace(update, coefficients=coefficients, retention=1 - lr * options["weight_decay"])


def _from_bitsandbytes(group: Options) -> dict[str, Any]:
    names = ("betas", "eps", "alpha", "t_alpha", "t_beta3")
    return {name: group[name] for name in names if name in group}


ADEMAMIX = Algorithm(_update, _from_bitsandbytes, (("exp_avg", "exp_avg_slow"), ("exp_avg_sq",)))


class AdEMAMix(FusedOptimizer):
    """AdamW plus `alpha` times a slow average of the gradients.

    Over the first `t_alpha` steps alpha rises linearly from 0, and over the first `t_beta3` the
    slow average's half-life rises linearly from the fast one's.
    """

    _algorithm = ADEMAMIX

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "alpha": alpha,
            "t_alpha": t_alpha,
            "t_beta3": t_beta3,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults, shared)


class AdEMAMix8bit(AdEMAMix):
    """`AdEMAMix` with 8-bit state."""

    _fixed_bits = 8


class AdEMAMix32bit(AdEMAMix):
    """`AdEMAMix` with 32-bit state."""

    _fixed_bits = 32
