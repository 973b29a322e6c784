"""Reading the state that bitsandbytes' optimizers save, without bitsandbytes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bitlean.numerics import dynamic_map
from bitlean.optim.algorithm import Algorithm, Settings
from bitlean.optim.options import checked
from bitlean.optim.state import HISTORY, State

# From 0.49.2 on, the tensors sit in a dict under this key.
_NESTED = "__bnb_optimizer_quant_state__"
_OPTIONS = frozenset(["lr", "weight_decay", "betas", "eps"])
_TRANSLATED = frozenset(["betas", "eps", "alpha", "t_alpha", "t_beta3"])


def recognises(state: Mapping[str, Any]) -> bool:
    return _NESTED in state or "state1" in state


def options_of(group: Mapping[str, Any], algorithm: Algorithm) -> dict[str, Any]:
    if missing := _OPTIONS - group.keys():
        raise ValueError(f"its groups lack the options {', '.join(sorted(missing))}")
    kept = {key: value for key, value in group.items() if key not in _TRANSLATED}
    return {**kept, **algorithm.from_bitsandbytes(checked(group, in_a_run=True))}


def as_floats(saved: Mapping[str, Any], param: Tensor, settings: Settings) -> State:
    """Return one parameter's state under our names, in 32 bits."""
    saved = {**saved, **saved.get(_NESTED, {})}
    expected = settings.algorithm.bitsandbytes_state
    found = sum(f"state{number}" in saved for number in (1, 2))
    if found != len(expected):
        raise ValueError(f"bitsandbytes saved {found} state tensors, not {len(expected)}")

    # Slots that bitsandbytes does not keep, such as RMSprop's momentum, start afresh.
    state: State = {slot.name: torch.zeros(()).expand(param.shape) for slot in settings.rule.slots}
    for number, names in enumerate(expected, start=1):
        stacked = saved.get(f"state{number}")
        shape = param.shape if len(names) == 1 else (len(names), *param.shape)
        if not isinstance(stacked, Tensor) or stacked.shape != shape:
            raise ValueError(f"'state{number}' is not a tensor of shape {tuple(shape)}")
        parts = stacked.reshape(len(names), *param.shape)
        if not stacked.is_floating_point():
            parts = _decoded(saved, number, parts)
        state.update(zip(names, parts, strict=True))

    state["step"] = saved.get("step")
    if isinstance(squared_norms := saved.get("gnorm_vec"), Tensor):
        state[HISTORY.key] = squared_norms.sqrt()
    return state


def _decoded(saved: Mapping[str, Any], number: int, parts: Tensor) -> Tensor:
    table = saved.get(f"qmap{number}")
    absmax = saved.get(f"absmax{number}", saved.get(f"max{number}"))
    if not isinstance(table, Tensor) or not isinstance(absmax, Tensor):
        raise ValueError(f"8-bit 'state{number}' comes without its table or its scales")
    if absmax.numel() % len(parts):
        raise ValueError(f"'absmax{number}' does not fit 'state{number}'")
    pairs = zip(parts, absmax.reshape(len(parts), -1), strict=True)
    return torch.stack([dynamic_map.decode(codes, table, scales) for codes, scales in pairs])
