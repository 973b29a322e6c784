"""The options that all optimizers share, and the checks on every option's value."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, cast

from torch import Tensor

Options = Mapping[str, Any]


class OptionsBesideCapturable(TypedDict, total=False):
    optim_bits: int
    min_8bit_size: int
    block_wise: bool
    skip_zeros: bool
    percentile_clipping: int
    max_unorm: float
    stochastic_rounding: bool
    is_paged: bool
    gradient_release: bool
    args: None


class SharedOptions(OptionsBesideCapturable, total=False):
    """For optimizers that do not list `capturable` themselves."""

    capturable: bool


SHARED_DEFAULTS = {
    "optim_bits": 32,
    "min_8bit_size": 4096,
    "block_wise": True,
    "skip_zeros": False,
    "percentile_clipping": 100,
    "max_unorm": 0.0,
    "stochastic_rounding": True,
    "is_paged": False,
}
# How a step is run is the running optimizer's business, so these are never loaded from a state.
EXECUTION_OPTIONS = frozenset(["foreach", "fused", "capturable", "differentiable", "is_paged"])


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and abs(cast(float, value)) < 2**1000


def _are_betas(value: Any) -> bool:
    return isinstance(value, tuple) and all(_is_number(beta) and 0 <= beta < 1 for beta in value)


def _are_three_numbers(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 3 and all(map(_is_number, value))


_Check = tuple[Callable[[Any], bool], str]
_NON_NEGATIVE: _Check = (lambda value: _is_number(value) and value >= 0, "a number from 0 up")
_ANY_NUMBER: _Check = (_is_number, "a finite number")
_FLAG: _Check = (lambda value: value in (True, False), "True or False")
_STEPS: _Check = (lambda value: value is None or _NON_NEGATIVE[0](value), "None or a step count")
_CHECKS: dict[str, _Check] = {
    **dict.fromkeys(
        [
            "lr",
            "eps",
            "adam_eps",
            "weight_decay",
            "momentum",
            "alpha",
            "lr_decay",
            "initial_accumulator_value",
            "max_unorm",
            "min_8bit_size",
        ],
        _NON_NEGATIVE,
    ),
    **dict.fromkeys(
        [
            "amsgrad",
            "nesterov",
            "centered",
            "use_muon",
            "maximize",
            "bias_correction",
            "adam_w_mode",
            "block_wise",
            "skip_zeros",
            "stochastic_rounding",
            "is_paged",
            "capturable",
        ],
        _FLAG,
    ),
    "betas": (_are_betas, "a tuple of numbers from 0 up to, but not including, 1"),
    "ns_steps": (lambda value: value in range(100), "a whole number from 0 to 99"),
    "ns_coefficients": (_are_three_numbers, "a tuple of three numbers"),
    "adjust_lr_fn": (
        lambda value: value in (None, "original", "match_rms_adamw"),
        'None, "original" or "match_rms_adamw"',
    ),
    "dampening": _ANY_NUMBER,
    "t_alpha": _STEPS,
    "t_beta3": _STEPS,
    "optim_bits": (lambda value: value in (4, 8, 32), "8 or 32, or 4 for Adam"),
    "percentile_clipping": (lambda value: value in range(101), "a whole number from 0 to 100"),
    "differentiable": (lambda value: not value, "False, since autograd cannot follow the kernels"),
}
# A schedule may end a little below zero, as torch's LinearLR and OneCycleLR do.
_CHECKS_IN_A_RUN = _CHECKS | dict.fromkeys(["lr", "weight_decay"], _ANY_NUMBER)
KNOWN_OPTIONS = frozenset(_CHECKS)


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    if type(value) is int and 2**63 <= abs(value) < 2**1000:  # torch takes no such integer
        return float(value)
    return tuple(map(_plain, value)) if isinstance(value, tuple | list) else value


def checked(options: Options, in_a_run: bool = False) -> dict[str, Any]:
    """Return the options, less "params", with tensors as Python numbers. Raise for a bad value."""
    result = {name: value for name, value in options.items() if name != "params"}
    for name in result.keys() & _CHECKS.keys():
        value = result[name] = _plain(result[name])
        is_valid, wanted = (_CHECKS_IN_A_RUN if in_a_run else _CHECKS)[name]
        if not is_valid(value):
            raise ValueError(f"{name} must be {wanted}; got {options[name]!r}")
    return result


def betas_of(options: Options, count: int) -> tuple[float, ...]:
    betas: tuple[float, ...] = options["betas"]
    if len(betas) != count:
        raise ValueError(f"betas must hold {count} numbers; got {betas!r}")
    return betas
