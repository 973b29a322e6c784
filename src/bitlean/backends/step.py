"""What a backend is told about an optimizer step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from bitlean.numerics.blocks import Storage
from bitlean.numerics.state_slots import Slot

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

    Where steps are counted on the device, any number may be a tensor there: one value, or one for
    each `lane` of the jobs.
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
    unscale: float = 1.0  # undoes a GradScaler; it multiplies grad_scale
    skipped: bool = False
    transform: Callable[[Tensor], Tensor] | None = None


class ParamStep(NamedTuple):
    """One parameter's step."""

    update: Update
    param: Tensor
    grad: Tensor
    gate: Tensor | None  # laid out as grad: where it is zero, weight and state are left alone
    storage: Storage
    state: Sequence[Tensor]  # contiguous, as `tensor_specs` lists them
    seed: int
    lane: int = 0
    factors: Tensor | None = None  # of grad_scale and of rate, in float64 on the device
    paged: bool = False  # the state is in host memory

    def own(self, number: Tensor) -> Tensor:
        """Its share of one of the update's numbers that lies on the device."""
        return number[self.lane] if number.ndim else number


def on_host(job: ParamStep) -> ParamStep:
    """Return the job with plain numbers in its update. For a GPU's tensors, this waits."""
    update = job.update
    if isinstance(update.step, Tensor):

        def plain(value: Any) -> Any:
            if isinstance(value, Tensor):
                return job.own(value).item()
            return tuple(map(plain, value)) if isinstance(value, tuple) else value

        update = Update(**{name: plain(value) for name, value in vars(update).items()})
    elif job.factors is None:
        return job
    of_grad, of_rate = (1.0, 1.0) if job.factors is None else job.factors.tolist()
    grad_scale, rate = update.grad_scale * of_grad * update.unscale, update.rate * of_rate
    return job._replace(
        update=replace(update, grad_scale=grad_scale, rate=rate, unscale=1.0), factors=None
    )


def check_memory(job: ParamStep) -> None:
    for tensor in (job.param, job.grad, *job.state):
        # A view of freed memory has its offset for an address, which `addresses_of` lets pass.
        if not tensor.untyped_storage().nbytes():
            raise _no_memory(tensor)


def addresses_of(tensors: Sequence[Tensor]) -> list[int]:
    addresses = list(map(Tensor.data_ptr, tensors))
    if not all(addresses):
        raise _no_memory(tensors[addresses.index(0)])
    return addresses


def _no_memory(tensor: Tensor) -> RuntimeError:
    return RuntimeError(
        f"a tensor of shape {tuple(tensor.shape)} has no memory behind it: load or gather "
        "parameters, gradients and state before the step"
    )
