"""What a backend is told about an optimizer step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from bitlean.formats.blocks import Storage
from bitlean.formats.state_slots import Slot

Direction = Callable[[Sequence[float], Tensor, list[Tensor]], Tensor]


@dataclass(frozen=True, eq=False)
class Rule:
    """An element-wise update rule.

    `direction(coefficients, grad, state)` replaces the items of `state`, one per slot, and returns
    the direction to move against. A backend that has a kernel called `name` runs that instead.
    """

    name: str
    slots: tuple[Slot, ...]
    direction: Direction


@dataclass(frozen=True, eq=False)
class Update:
    """The scalars of one step. Around the rule, a backend computes:

    grad = grad * grad_scale + weight * l2
    direction = rule.direction(coefficients, grad, state) + weight * direction_decay
    weight = weight * retention - direction * rate

    A rule may leave a constant factor of its direction to `rate`, which spares a multiplication.
    It then states that factor as `gain`, for those who go by the direction's norm.

    A `transform` maps the whole direction to another before the weight moves. No backend sees one:
    ops/optimizer_step.py splits such a job in two.
    """

    rule: Rule
    rate: float
    coefficients: tuple[float, ...] = ()
    gain: float = 1.0
    grad_scale: float = 1.0
    l2: float = 0.0
    direction_decay: float = 0.0
    retention: float = 1.0
    stochastic_rounding: bool = True
    step: int = 1
    transform: Callable[[Tensor], Tensor] | None = None


class Job(NamedTuple):
    """One parameter's step."""

    update: Update
    param: Tensor
    grad: Tensor
    gate: Tensor | None  # laid out as grad: where it is zero, weight and state are left alone
    storage: Storage
    state: Sequence[Tensor]  # contiguous, as `tensor_specs` lists them
    seed: int


class SquaredNorms(NamedTuple):
    """Sums of squares. Squares that are not finite are left out."""

    param: float
    direction: float
