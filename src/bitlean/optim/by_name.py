"""bitsandbytes' two base classes, which choose their algorithm by name."""

from abc import ABCMeta
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from bitlean.optim.adagrad import ADAGRAD, Adagrad
from bitlean.optim.adam import ADAM, Adam
from bitlean.optim.ademamix import ADEMAMIX, AdEMAMix
from bitlean.optim.algorithm import Algorithm
from bitlean.optim.base import FusedOptimizer
from bitlean.optim.lamb import LAMB
from bitlean.optim.lars import LARS
from bitlean.optim.lion import LION, Lion
from bitlean.optim.options import Options, SharedOptions
from bitlean.optim.rmsprop import RMSPROP, RMSprop
from bitlean.optim.sgd import MOMENTUM, SGD


def _under_bitsandbytes_options(algorithm: Algorithm) -> Algorithm:
    def translated(options: Options) -> Options:
        return {**options, **algorithm.from_bitsandbytes(options)}

    return replace(
        algorithm,
        update=lambda options, step: algorithm.update(translated(options), step),
        from_bitsandbytes=dict,
        torch_class=None,
    )


# In bitsandbytes, "lamb" and "lars" are "adam" and "momentum", with max_unorm as a cap.
ALGORITHMS = {
    name: _under_bitsandbytes_options(algorithm)
    for name, algorithm in {
        "momentum": MOMENTUM,
        "lars": MOMENTUM,
        "rmsprop": RMSPROP,
        "adagrad": ADAGRAD,
        "lion": LION,
        "adam": ADAM,
        "lamb": ADAM,
        "ademamix": ADEMAMIX,
    }.items()
}


def algorithm_named(name: str, state_count: int | None = None) -> Algorithm:
    known = [
        key
        for key, algorithm in ALGORITHMS.items()
        if state_count in (None, len(algorithm.bitsandbytes_state))
    ]
    if name not in known:
        raise ValueError(f"optimizer_name must be one of {', '.join(known)}; got {name!r}")
    return ALGORITHMS[name]


class _NamedOptimizer(FusedOptimizer, metaclass=ABCMeta):
    _state_count: int
    optimizer_name: str

    def __init__(
        self, name: str, params: ParamsT, defaults: dict[str, Any], shared: SharedOptions
    ) -> None:
        self._algorithm = algorithm_named(name, self._state_count)
        self.optimizer_name = name
        super().__init__(params, defaults, shared)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "optimizer_name": self.optimizer_name}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        super().__setstate__(dict(state))
        self._algorithm = ALGORITHMS[self.optimizer_name]


class Optimizer1State(_NamedOptimizer):
    """One of "momentum", "lars", "rmsprop", "adagrad" and "lion", with bitsandbytes' arguments.

    `betas` is (momentum, dampening) for the first two, and (alpha, momentum) for "rmsprop".
    """

    _state_count = 1

    def __init__(
        self,
        optimizer_name: str,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.0),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        max_unorm: float = 0.0,
        skip_zeros: bool = False,
        is_paged: bool = False,
        *,
        stochastic_rounding: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(optimizer_name, params, defaults, _shared(locals()))


class Optimizer2State(_NamedOptimizer):
    """One of "adam", "lamb" and "ademamix", with bitsandbytes' arguments and decoupled decay."""

    _state_count = 2

    def __init__(
        self,
        optimizer_name: str,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, ...] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        max_unorm: float = 0.0,
        skip_zeros: bool = False,
        is_paged: bool = False,
        alpha: float = 0.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        *,
        stochastic_rounding: bool = True,
    ) -> None:
        defaults: dict[str, Any] = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        if optimizer_name == "ademamix":
            defaults |= {"alpha": alpha, "t_alpha": t_alpha, "t_beta3": t_beta3}
        elif alpha or t_alpha or t_beta3:
            raise ValueError("alpha, t_alpha and t_beta3 are for 'ademamix' only: leave them out")
        super().__init__(optimizer_name, params, defaults, _shared(locals()))


def _shared(arguments: Mapping[str, Any]) -> Any:
    return {name: arguments[name] for name in SharedOptions.__annotations__.keys() & arguments}


# As in bitsandbytes, isinstance tells how many moments an optimizer keeps.
for _class in (SGD, LARS, RMSprop, Adagrad, Lion):
    Optimizer1State.register(_class)
for _two_state_class in (Adam, LAMB, AdEMAMix):
    Optimizer2State.register(_two_state_class)
