"""LARS, in the form of You et al., 2020 (arXiv 1904.00962, algorithm 1)."""

from dataclasses import replace
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from bitlean.optim.base import FusedOptimizer
from bitlean.optim.options import SharedOptions
from bitlean.optim.sgd import MOMENTUM


class LARS(FusedOptimizer):
    """Momentum SGD whose every step has the length lr * max_unorm * |parameter|.

    `max_unorm` (default 0.02) is the trust coefficient; 0 turns the scaling off.
    """

    _algorithm = replace(MOMENTUM, torch_class=None, trust_ratio=True)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.1,
        momentum: float = 0.9,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "max_unorm": 0.02,
        }
        super().__init__(params, defaults, shared)


class LARS8bit(LARS):
    """`LARS` with 8-bit state."""

    _fixed_bits = 8


class LARS32bit(LARS):
    """`LARS` with 32-bit state."""

    _fixed_bits = 32
