"""Stepping each parameter as soon as its gradient is complete, and freeing that gradient."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from bitlean.optim.algorithm import Settings
from bitlean.optim.shards import is_sharded
from bitlean.optim.state import State
from bitlean.optim.stepping import Stepper


def _refuse(what: str, remedy: str) -> NoReturn:
    raise RuntimeError(
        "with gradient_release, each parameter steps during backward and its gradient is freed, "
        f"so {what}. {remedy}, or leave out gradient_release"
    )


class _Released(Tensor):
    """Stands in for a gradient until `step`. Were that None, clipping would silently do nothing."""

    def __new__(cls, like: Tensor) -> Self:
        released: Self = Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=like.device
        )
        return released

    def __repr__(self) -> str:  # type: ignore[override]
        return "<released gradient>"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _refuse(
            "gradients cannot be accumulated, clipped by their global norm, unscaled or read",
            "Call step() after each backward, clip with percentile_clipping, set "
            "gradient_release = False on an optimizer that is no longer used",
        )


class GradientRelease:
    """The hooks of one optimizer. They end with it."""

    def __init__(
        self, plan: Callable[[], tuple[list[Tensor], list[Settings], Mapping[Tensor, State]]]
    ) -> None:
        """`plan` is a method of the optimizer, which gives what `Stepper.step` takes."""
        self._plan = weakref.WeakMethod(plan)
        self.guards_gradients = True
        self._steppers: dict[int, Stepper] = {}
        self._stepped: dict[int, Tensor] = {}
        # Settings hold from a backward pass's first gradient until `finish`.
        self._settings: dict[int, tuple[int, Settings]] = {}
        self._states: Mapping[Tensor, State] = {}

    def watch(self, params: list[Tensor]) -> None:
        method = weakref.WeakMethod(self._step)

        def hook(param: Tensor) -> None:
            if step := method():
                step(param)

        for param in params:
            if param.requires_grad and id(param) not in self._steppers:
                self._steppers[id(param)] = Stepper()
                weakref.finalize(self, param.register_post_accumulate_grad_hook(hook).remove)

    @_disable_dynamo
    def _step(self, param: Tensor) -> None:
        if param.grad is None:
            return
        if id(param) in self._stepped:
            _refuse("a second backward cannot add to the first", "Call step() after each backward")
        if type(param.grad) is _Released:
            _refuse(
                "two optimizers cannot share a parameter",
                "Set gradient_release = False on the older",
            )
        if torch.is_grad_enabled():
            _refuse("create_graph=True has no gradient to keep", "Use torch.autograd.grad")
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if distributed and torch.distributed.get_world_size() > 1 and not is_sharded(param):
            _refuse("it cannot be averaged over replicas first", "Use FSDP2's fully_shard")
        if not self._stepped and (plan := self._plan()):
            params, settings, self._states = plan()
            self._settings = dict(zip(map(id, params), enumerate(settings), strict=True))
        if id(param) in self._settings:
            seed, own_settings = self._settings[id(param)]
            self._steppers[id(param)].step([param], [own_settings], self._states, seed)
            self._stepped[id(param)] = param
            param.grad = _Released(param.grad) if self.guards_gradients else None

    def finish(self) -> None:
        """End the iteration."""
        for param in self._stepped.values():
            param.grad = None
        self._stepped.clear()
