"""What sets one optimizer apart from the others."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bitlean.backends.step import Update
from bitlean.numerics.blocks import Storage
from bitlean.optim.options import Options


@dataclass(frozen=True)
class Algorithm:
    update: Callable[[Options, int], Update]
    """The rule and its scalars for a step, counted from 1. Raises for options that conflict.

    The step and the learning rate may be tensors, so it must not branch on them.
    """

    from_bitsandbytes: Callable[[Options], dict[str, Any]]
    """This algorithm's options for those of a bitsandbytes group, beyond lr and weight_decay."""

    bitsandbytes_state: tuple[tuple[str, ...], ...]
    """The slots in bitsandbytes' state1 and state2."""

    torch_class: Callable[..., torch.optim.Optimizer] | None = None
    not_in_torch: frozenset[str] = frozenset()  # options
    trust_ratio: bool = False
    initial_value: Callable[[Options], float] = lambda options: 0.0


class Settings:
    """An algorithm under checked options: all that parameters with those options share."""

    def __init__(
        self,
        algorithm: Algorithm,
        options: Options,
        device_lr: Tensor | None = None,
        grad_factor: float = 1.0,
    ) -> None:
        """`device_lr` beats the options' learning rate, where steps are counted on the device."""
        self.device_lr, self._grad_factor = device_lr, grad_factor
        self.algorithm = algorithm
        self.options = options
        self._updates: dict[int, Update] = {}
        self.rule = self.update(1).rule
        self.skip_zeros: bool = options["skip_zeros"]
        self.clips: bool = options["max_unorm"] > 0 or options["percentile_clipping"] < 100
        self.capturable = bool(options.get("capturable"))
        if self.capturable and options["is_paged"]:
            raise ValueError("paged state cannot be captured: leave out is_paged or capturable")
        self._min_8bit_size: int = max(options["min_8bit_size"], 1)
        self._large_storage = Storage.FLOAT
        if options["optim_bits"] == 8 and self.rule.slots:
            self._large_storage = Storage.BLOCKWISE if options["block_wise"] else Storage.TENSORWISE
        if options["optim_bits"] == 4:
            if not (self.rule.name == "adam" and options["block_wise"]):
                raise ValueError(
                    "only block-wise Adam, without amsgrad, has 4-bit state: use optim_bits=8"
                )
            self._large_storage = Storage.NIBBLE_PAIRS
        # All that decides a job, apart from its update's scalars.
        self.job_options: tuple[object, ...] = (
            self.rule,
            self._large_storage,
            self._min_8bit_size,
            self.skip_zeros,
            self.clips,
            options["is_paged"],
            self.update(1).transform is None,
        )

    def update(self, step: int) -> Update:
        if step not in self._updates:
            self._updates[step] = self._update(self.options, step)
        return self._updates[step]

    def update_on_device(self, steps: Any) -> Update:
        """For a tensor of float64 steps."""
        lr = self.options["lr"]
        if self.device_lr is not None:
            if self.device_lr.device != steps.device:
                raise ValueError(
                    f"with capturable=True, a tensor lr must be on {steps.device}: move it"
                )
            lr = self.device_lr.double().reshape(())
        return self._update({**self.options, "lr": lr}, steps)

    def _update(self, options: Options, step: int) -> Update:
        update = self.algorithm.update(options, step)
        factor = -self._grad_factor if options.get("maximize") else self._grad_factor
        return replace(
            update,
            grad_scale=update.grad_scale * factor,
            stochastic_rounding=bool(options["stochastic_rounding"]),
            step=step,
        )

    def is_paged(self, param: Tensor) -> bool:
        return bool(self.options["is_paged"]) and not param.is_cpu

    def state_device(self, param: Tensor) -> torch.device:
        return torch.device("cpu") if self.is_paged(param) else param.device

    def storage(self, param: Tensor) -> Storage:
        return self._large_storage if param.numel() >= self._min_8bit_size else Storage.FLOAT

    def for_shard_of(self, param: Tensor) -> "Settings":
        """A shard's state is held as the whole parameter's is, whatever its own size."""
        shard = copy.copy(self)
        shard._large_storage, shard._min_8bit_size = self.storage(param), 0
        shard.job_options = (*self.job_options, shard._large_storage)
        return shard


def average(old: Tensor, fresh: Tensor, weights: Sequence[float]) -> Tensor:
    return old * weights[0] + fresh * weights[1]


def weights_of(beta: float) -> tuple[float, float]:
    """Both weights of a moving average, so that 1 - beta is worked out before any rounding."""
    return beta, 1 - beta


def root(value: Any) -> Any:
    return value.sqrt() if isinstance(value, Tensor) else math.sqrt(value)


def up_to_one(value: Any) -> Any:
    return value.clamp(max=1) if isinstance(value, Tensor) else min(value, 1)
