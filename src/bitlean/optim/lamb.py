"""LAMB (You et al., 2020; arXiv 1904.00962)."""

import math
from dataclasses import replace
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from bitlean.backends.step import Update
from bitlean.optim.adam import ADAM, undecayed_update
from bitlean.optim.algorithm import Algorithm
from bitlean.optim.base import FusedOptimizer
from bitlean.optim.options import Options, SharedOptions


def _update(options: Options, step: int) -> Update:
    # After infinitely many steps both bias corrections are 1.
    update = undecayed_update(options, step if options["bias_correction"] else math.inf)
    if options["adam_w_mode"]:
        return replace(update, direction_decay=options["weight_decay"] / update.gain)
    return replace(update, l2=options["weight_decay"])


def _from_bitsandbytes(group: Options) -> dict[str, Any]:
    return {"betas": group["betas"], "eps": group["eps"], "amsgrad": False}


class LAMB(FusedOptimizer):
    """Adam's direction plus weight decay, scaled to the length max_unorm * |parameter|.

    `max_unorm` is 1 by default, as in the paper; 0 turns the scaling off. `adam_w_mode=False` makes
    the decay an L2 penalty.
    """

    _algorithm = Algorithm(_update, _from_bitsandbytes, ADAM.bitsandbytes_state, trust_ratio=True)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "adam_w_mode": adam_w_mode,
            "max_unorm": 1.0,
        }
        super().__init__(params, defaults, shared)


class LAMB8bit(LAMB):
    """`LAMB` with 8-bit state."""

    _fixed_bits = 8


class LAMB32bit(LAMB):
    """`LAMB` with 32-bit state."""

    _fixed_bits = 32
