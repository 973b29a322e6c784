"""Lion (Chen et al., 2023; arXiv 2302.06675)."""

from collections.abc import Sequence
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from bitlean.backends.step import Rule, Update
from bitlean.numerics.state_codes import MinifloatCode
from bitlean.numerics.state_slots import Slot
from bitlean.optim.algorithm import Algorithm, average, weights_of
from bitlean.optim.base import FusedOptimizer
from bitlean.optim.options import Options, SharedOptions, betas_of


def _lion(c: Sequence[float], grad: Tensor, state: list[Tensor]) -> Tensor:
    blend = average(state[0], grad, c[0:2])
    state[0] = average(state[0], grad, c[2:4])
    # The sign alone would hide a gradient that is not finite.
    return blend.sign() + blend * 0


_RULE = Rule("lion", (Slot("exp_avg", MinifloatCode(8)),), _lion)


def _update(options: Options, step: int) -> Update:
    beta1, beta2 = betas_of(options, 2)
    lr, coefficients = options["lr"], (*weights_of(beta1), *weights_of(beta2))
    return Update(_RULE, lr, coefficients, retention=1 - lr * options["weight_decay"])


LION = Algorithm(_update, lambda group: {"betas": group["betas"]}, (("exp_avg",),))


class Lion(FusedOptimizer):
    """Steps by the sign of a blend of momentum and gradient, with decoupled weight decay."""

    _algorithm = LION

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, shared)


class Lion8bit(Lion):
    """`Lion` with 8-bit state."""

    _fixed_bits = 8


class Lion32bit(Lion):
    """`Lion` with 32-bit state."""

    _fixed_bits = 32
