"""Single optimizer updates on the caller's own tensors, with the signatures of bitsandbytes 0.44.

`optimizer_name` is "adam", "lamb", "ademamix", "momentum", "lars", "rmsprop", "adagrad" or "lion".
Each reads the scalars that its rule has: `beta1` is the momentum, or RMSprop's alpha. For
"ademamix", `state1` stacks the fast and the slow average. The 8-bit state here is bitsandbytes'
format, which is less exact and far slower than that of `bitlean.optim`.
"""

import bitlean.needs_torch  # noqa: F401  # isort: skip

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bitlean.backends.step import ParamStep
from bitlean.numerics import dynamic_map
from bitlean.numerics.blocks import Storage
from bitlean.numerics.dynamic_map import create_dynamic_map
from bitlean.numerics.state_codes import zero_unstorable
from bitlean.ops.clipping import Clipping
from bitlean.ops.optimizer_step import check_operands, optimizer_step
from bitlean.optim.algorithm import Settings
from bitlean.optim.by_name import algorithm_named
from bitlean.optim.options import SHARED_DEFAULTS, checked

__all__ = [
    "create_dynamic_map",
    "optimizer_update_8bit",
    "optimizer_update_8bit_blockwise",
    "optimizer_update_32bit",
]

_BETA_COUNTS = {"adam": 2, "lamb": 2, "lion": 2, "ademamix": 3}


@torch.no_grad()
def optimizer_update_32bit(
    optimizer_name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    beta1: float,
    eps: float,
    step: int,
    lr: float,
    state2: Tensor | None = None,
    beta2: float = 0.0,
    beta3: float = 0.0,
    alpha: float = 0.0,
    weight_decay: float = 0.0,
    gnorm_scale: float = 1.0,
    unorm_vec: Tensor | None = None,
    max_unorm: float = 0.0,
    skip_zeros: bool = False,
) -> None:
    """Update `p` and its float32 state in place.

    With `max_unorm` above 0, `unorm_vec` receives the squared norm of the uncapped update.
    """
    algorithm = algorithm_named(optimizer_name)
    betas = (beta1, beta2, beta3)[: _BETA_COUNTS.get(optimizer_name, 1)]
    options = {
        **SHARED_DEFAULTS,
        "lr": lr,
        "eps": eps,
        "weight_decay": weight_decay,
        "max_unorm": max_unorm,
        "alpha": alpha,
        "t_alpha": None,
        "t_beta3": None,
        "betas": betas if len(betas) > 1 else (beta1, 0.0),
    }
    if step < 1:
        raise ValueError(f"step counts from 1; got {step}")
    check_operands(p, g)
    _check_states(optimizer_name, p, [state1, state2], torch.float32)
    if unorm_vec is not None and unorm_vec.numel() != 1:
        raise ValueError(f"unorm_vec must have one element, not {unorm_vec.numel()}")
    update = Settings(algorithm, checked(options, in_a_run=True)).update(int(step))
    update = replace(update, grad_scale=float(gnorm_scale))

    by_name: dict[str, Tensor] = {}
    for names, state in zip(algorithm.bitsandbytes_state, (state1, state2), strict=False):
        assert state is not None
        by_name.update(zip(names, state if len(names) > 1 else [state], strict=True))
    states = [by_name[slot.name] for slot in update.rule.slots]
    dense = [state.contiguous() for state in states]
    job = ParamStep(update, p, g, g if skip_zeros else None, Storage.FLOAT, dense, seed=0)
    squared_norms = optimizer_step([job], {0: Clipping(max_unorm)})
    for state, values in zip(states, dense, strict=True):
        state.copy_(values)
    if unorm_vec is not None and squared_norms:
        unorm_vec.copy_(squared_norms[0])


@torch.no_grad()
def optimizer_update_8bit(
    optimizer_name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    state2: Tensor | None,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    lr: float,
    qmap1: Tensor,
    qmap2: Tensor | None,
    max1: Tensor,
    max2: Tensor | None,
    new_max1: Tensor,
    new_max2: Tensor | None,
    weight_decay: float = 0.0,
    gnorm_scale: float = 1.0,
    unorm_vec: Tensor | None = None,
    max_unorm: float = 0.0,
) -> None:
    """Update `p` and its uint8 state, which has one scale per tensor, in place.

    The state is read by `max1` and `max2` and written by `new_max1` and `new_max2`: swap each pair
    before the next call.
    """
    if optimizer_name == "ademamix":
        raise ValueError("'ademamix' needs beta3 and alpha: use optimizer_update_8bit_blockwise")
    _update_codes(
        optimizer_name,
        g,
        p,
        [(state1, qmap1, max1, new_max1), (state2, qmap2, max2, new_max2)],
        beta1=beta1,
        beta2=beta2,
        eps=eps,
        step=step,
        lr=lr,
        weight_decay=weight_decay,
        gnorm_scale=gnorm_scale,
        unorm_vec=unorm_vec,
        max_unorm=max_unorm,
    )


@torch.no_grad()
def optimizer_update_8bit_blockwise(
    optimizer_name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    state2: Tensor | None,
    beta1: float,
    beta2: float,
    beta3: float,
    alpha: float,
    eps: float,
    step: int,
    lr: float,
    qmap1: Tensor,
    qmap2: Tensor | None,
    absmax1: Tensor,
    absmax2: Tensor | None,
    weight_decay: float = 0.0,
    gnorm_scale: float = 1.0,
    skip_zeros: bool = False,
) -> None:
    """Update `p`, its uint8 state and the scales, one per 256 or 2048 elements, in place."""
    _update_codes(
        optimizer_name,
        g,
        p,
        [(state1, qmap1, absmax1, absmax1), (state2, qmap2, absmax2, absmax2)],
        beta1=beta1,
        beta2=beta2,
        beta3=beta3,
        alpha=alpha,
        eps=eps,
        step=step,
        lr=lr,
        weight_decay=weight_decay,
        gnorm_scale=gnorm_scale,
        skip_zeros=skip_zeros,
    )


def _check_states(
    name: str, p: Tensor, states: Sequence[Tensor | None], dtype: torch.dtype
) -> None:
    for number, names in enumerate(algorithm_named(name).bitsandbytes_state, start=1):
        state = states[number - 1]
        shape = p.shape if len(names) == 1 else (len(names), *p.shape)
        if state is None or (state.dtype, state.shape, state.device) != (dtype, shape, p.device):
            raise ValueError(
                f"for {name!r}, state{number} must be a {dtype} tensor of shape {tuple(shape)} on "
                f"{p.device}"
            )


def _update_codes(
    name: str,
    g: Tensor,
    p: Tensor,
    quantized: Sequence[Sequence[Tensor | None]],
    skip_zeros: bool = False,
    **scalars: Any,
) -> None:
    """Decode, update in 32 bits, encode. Each state comes as codes, table, scales, new scales."""
    _check_states(name, p, [tensors[0] for tensors in quantized], torch.uint8)
    floats: list[Any] = [None, None]
    parts = []
    for index, names in enumerate(algorithm_named(name).bitsandbytes_state):
        codes, table, scales, new_scales = quantized[index]
        if codes is None or table is None or scales is None or new_scales is None:
            raise ValueError(f"for {name!r}, state{index + 1} needs its qmap and its scales")
        if new_scales.shape != scales.shape or scales.numel() % len(names):
            raise ValueError(f"the scales of state{index + 1} do not fit it")
        floats[index] = torch.empty(codes.shape, dtype=torch.float32, device=p.device)
        stacked = [floats[index], codes, scales, new_scales]
        if len(names) == 1:
            stacked = [tensor[None] for tensor in stacked]
        else:
            stacked[2:] = [tensor.view(len(names), -1) for tensor in stacked[2:]]
        parts += [(table, *part) for part in zip(*stacked, strict=True)]

    for table, values, codes, scales, _ in parts:
        values.copy_(dynamic_map.decode(codes, table, scales))
    optimizer_update_32bit(
        name, g, p, floats[0], state2=floats[1], skip_zeros=skip_zeros, **scalars
    )
    for table, values, codes, scales, new_scales in parts:
        values = zero_unstorable(values)
        block_size = dynamic_map.block_size_of(codes, scales)
        maxima = dynamic_map.block_maxima(values, block_size)
        if skip_zeros:
            # Each move of a scale rounds the skipped values again, so theirs only ever grow.
            holds_skipped = dynamic_map.block_maxima(values * (g.to_dense() == 0), block_size) > 0
            maxima = torch.where(holds_skipped, maxima.maximum(scales.flatten()), maxima)
        codes.copy_(dynamic_map.encode(values, table, maxima))
        new_scales.copy_(maxima.view(new_scales.shape))
