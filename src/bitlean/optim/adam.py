"""Adam (Kingma and Ba, 2015), with AMSGrad and decoupled weight decay, as torch has them."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from bitlean.backends.step import Rule, Update
from bitlean.numerics.rounding import exact_sqrt
from bitlean.numerics.state_codes import LinearCode, LogCode
from bitlean.numerics.state_slots import Slot
from bitlean.optim.algorithm import Algorithm, average, root, weights_of
from bitlean.optim.base import FusedOptimizer
from bitlean.optim.options import Options, OptionsBesideCapturable, betas_of

# For beta1 ** 2 < beta2, m / sqrt(v) is bounded, so one outlier cannot crowd out its block.
FIRST_MOMENT = Slot("exp_avg", LinearCode(), divisor=1)
SECOND_MOMENT = Slot("exp_avg_sq", LogCode(8), root=True)
EPS_INDEX = 4  # among the coefficients, after the weights of both averages


def advance_moments(c: Sequence[float], grad: Tensor, state: list[Tensor]) -> None:
    state[0] = average(state[0], grad, c[0:2])
    state[1] = average(state[1], grad * grad, c[2:4])


def _adam(c: Sequence[float], grad: Tensor, state: list[Tensor]) -> Tensor:
    advance_moments(c, grad, state)
    return state[0] / (exact_sqrt(state[1]) + c[EPS_INDEX])


def _amsgrad(c: Sequence[float], grad: Tensor, state: list[Tensor]) -> Tensor:
    advance_moments(c, grad, state)
    state[2] = torch.maximum(state[2], state[1])
    return state[0] / (exact_sqrt(state[2]) + c[EPS_INDEX])


_ADAM_RULE = Rule("adam", (FIRST_MOMENT, SECOND_MOMENT), _adam)
# A running maximum keeps the peaks of the second moment's rounding noise, so that takes 16 bits.
_AMSGRAD_SLOTS = (
    FIRST_MOMENT,
    replace(SECOND_MOMENT, code=LogCode(16)),
    Slot("max_exp_avg_sq", LogCode(8), root=True),
)
_AMSGRAD_RULE = Rule("amsgrad", _AMSGRAD_SLOTS, _amsgrad)


@cache
def _warn_of_unbounded_ratio() -> None:
    warnings.warn(
        "with beta1 ** 2 above beta2, the steps of a weight whose gradient stops grow without "
        "bound, and in 8 bits they spoil its neighbours' too: raise beta2, or use 32-bit state",
        stacklevel=2,
    )


def corrected_update(rule: Rule, options: Options, betas: Sequence[float], step: float) -> Update:
    """Both bias corrections go into the gain and into eps."""
    beta1, beta2 = betas
    if beta1**2 > 1.01 * beta2 and options["optim_bits"] < 32:
        _warn_of_unbounded_ratio()
    root_correction = root(1 - beta2**step)
    gain = root_correction / (1 - beta1**step)
    coefficients = (*weights_of(beta1), *weights_of(beta2), options["eps"] * root_correction)
    return Update(rule, options["lr"] * gain, coefficients, gain)


def undecayed_update(options: Options, step: float) -> Update:
    rule = _AMSGRAD_RULE if options["amsgrad"] else _ADAM_RULE
    return corrected_update(rule, options, betas_of(options, 2), step)


def _update(options: Options, step: int) -> Update:
    update, decay = undecayed_update(options, step), options["weight_decay"]
    if options["decoupled_weight_decay"]:
        return replace(update, retention=1 - options["lr"] * decay)
    return replace(update, l2=decay)


def _from_bitsandbytes(group: Options) -> dict[str, Any]:
    kept = {"betas": group["betas"], "eps": group["eps"]}
    return {**kept, "amsgrad": False, "decoupled_weight_decay": True}


ADAM = Algorithm(_update, _from_bitsandbytes, (("exp_avg",), ("exp_avg_sq",)), torch.optim.Adam)


class Adam(FusedOptimizer):
    """`torch.optim.Adam`. Weight decay is an L2 penalty unless `decoupled_weight_decay=True`."""

    _algorithm = ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool | None = None,
        **shared: Unpack[OptionsBesideCapturable],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "foreach": foreach,
            "maximize": maximize,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults, shared)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if _may_expect_decoupled(param_group) and not any(
            map(_may_expect_decoupled, self.param_groups[:-1])
        ):
            warnings.warn(
                f"{type(self).__name__} applies weight_decay as an L2 penalty, as torch's Adam "
                "does; bitsandbytes' decays decoupled. Pass decoupled_weight_decay=True for that, "
                "or False to silence this.",
                stacklevel=5,
            )


def _may_expect_decoupled(group: Options) -> bool:
    undecided = group["decoupled_weight_decay"] is None
    return bool(undecided and group["weight_decay"] and group["optim_bits"] < 32)


class AdamW(Adam):
    """`torch.optim.AdamW`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **shared: Unpack[OptionsBesideCapturable],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            **shared,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # As in torch: loading Adam's state does not turn AdamW into Adam.
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


class Adam8bit(Adam):
    """`Adam` with 8-bit state."""

    _fixed_bits = 8


class Adam32bit(Adam):
    """`Adam` with 32-bit state."""

    _fixed_bits = 32


class AdamW4bit(AdamW):
    """`AdamW` with 4-bit state: one byte for each weight holds both moments."""

    _fixed_bits = 4


class AdamW8bit(AdamW):
    """`AdamW` with 8-bit state."""

    _fixed_bits = 8


class AdamW32bit(AdamW):
    """`AdamW` with 32-bit state."""

    _fixed_bits = 32
