"""Muon (Jordan et al., 2024), as torch has it, with AdamW for what is not a matrix."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from bitlean.backends.step import Update
from bitlean.optim.adam import ADAM
from bitlean.optim.algorithm import Algorithm, Settings
from bitlean.optim.base import FusedOptimizer
from bitlean.optim.options import Options, SharedOptions
from bitlean.optim.sgd import MOMENTUM_RULE, NESTEROV_RULE


def _orthogonalized(options: Options, direction: Tensor) -> Tensor:
    """Newton-Schulz steps bring all singular values near 1. The shape then scales the result."""
    (rows, columns), (a, b, c) = direction.shape, options["ns_coefficients"]
    # A CPU without bfloat16 instructions multiplies float32 many times as fast.
    has_bfloat16 = not direction.is_cpu or torch.cpu._is_avx512_bf16_supported()
    x = direction.T if rows > columns else direction
    x = (x / x.norm().clamp(min=options["eps"])).to(torch.bfloat16 if has_bfloat16 else x.dtype)
    with torch.autocast(x.device.type, enabled=False):
        for _ in range(int(options["ns_steps"])):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    scale = math.sqrt(max(1, rows / columns))
    if options["adjust_lr_fn"] == "match_rms_adamw":
        scale = 0.2 * math.sqrt(max(rows, columns))
    return (x.T if rows > columns else x).float() * scale


def _update(options: Options, step: int) -> Update:
    momentum, lr = options["momentum"], options["lr"]
    if momentum >= 1:
        raise ValueError(f"momentum must be below 1; got {momentum}")
    if options["max_unorm"] or options["skip_zeros"]:
        raise ValueError("Muon moves a matrix as a whole: leave out max_unorm and skip_zeros")
    _adam_update(options, step)  # raises for its own options
    # With the gradient scaled, SGD's sum is Muon's moving average.
    return Update(
        NESTEROV_RULE if options["nesterov"] else MOMENTUM_RULE,
        lr,
        (momentum, 1.0),
        grad_scale=1 - momentum,
        retention=1 - lr * options["weight_decay"],
        transform=partial(_orthogonalized, options),
    )


def _adam_update(options: Options, step: int) -> Update:
    adam = {"eps": options["adam_eps"], "amsgrad": False, "decoupled_weight_decay": True}
    return ADAM.update({**options, **adam}, step)


def _from_bitsandbytes(group: Options) -> NoReturn:
    raise ValueError("it is from bitsandbytes, which has no Muon")


_MUON = Algorithm(
    _update,
    _from_bitsandbytes,
    (),
    torch.optim.Muon,
    not_in_torch=frozenset(["betas", "adam_eps", "use_muon"]),
)
_ADAMW = replace(_MUON, update=_adam_update)


class Muon8bit(FusedOptimizer):
    """`torch.optim.Muon` with 8-bit momentum.

    Parameters that are not matrices, and groups with `use_muon=False`, take `AdamW8bit`'s rule with
    `betas` and `adam_eps`. Embedding tables and output heads belong in such a group.
    """

    _algorithm = _MUON
    _fixed_bits = 8

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        adam_eps: float = 1e-8,
        use_muon: bool = True,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "betas": betas,
            "adam_eps": adam_eps,
            "use_muon": use_muon,
        }
        super().__init__(params, defaults, shared)

    def _parameters_and_settings(
        self, groups: list[dict[str, Any]]
    ) -> tuple[list[Tensor], list[Settings]]:
        params, settings = super()._parameters_and_settings(groups)
        as_adam = {muon: Settings(_ADAMW, muon.options, muon.device_lr) for muon in set(settings)}
        return params, [
            muon if param.ndim == 2 and muon.options["use_muon"] else as_adam[muon]
            for param, muon in zip(params, settings, strict=True)
        ]
