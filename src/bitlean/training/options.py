"""The settings of a fine-tune, and which of them go together."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bitlean.backends.gpu import checked_device
from bitlean.data.columns import ColumnNames
from bitlean.data.given import Reading
from bitlean.errors import UserError
from bitlean.formats.schemes import SCHEMES
from bitlean.training import processes


class Range(NamedTuple):
    kind: type
    holds: Callable[[Any], bool]
    wanted: str

    def checked(self, value: Any) -> Any:
        is_number = isinstance(value, Integral if self.kind is int else Real)
        if not (is_number and type(value) is not bool and abs(value) < math.inf):
            raise ValueError
        if not self.holds(value):
            raise ValueError
        return self.kind(value)


_POSITIVE = Range(float, lambda value: value > 0, "a number above 0")
_NON_NEGATIVE = Range(float, lambda value: value >= 0, "a number from 0 up")
_COUNT = Range(int, lambda value: value > 0, "a whole number above 0")
RANGES = {
    **dict.fromkeys(("epochs", "lr"), _POSITIVE),
    **dict.fromkeys(("weight_decay", "save_every"), _NON_NEGATIVE),
    **dict.fromkeys(("batch_size", "max_length"), _COUNT),
    "holdout": Range(float, lambda value: 0 <= value < 1, "from 0 up to, but not including, 1"),
    "lora": Range(int, lambda value: 0 < value <= 4096, "a whole number from 1 to 4096"),
    "seed": Range(int, lambda value: 0 <= value < 2**32, "a whole number from 0 to 4294967295"),
}
TRAINED_TASKS = (
    *("classification", "multi-label", "regression", "tagging", "embedding", "reranking"),
    "causal-lm",
)
CHOICES = {
    "task": TRAINED_TASKS,
    "precision": ("int8", "bf16", "fp32"),
    "optimizer": ("adamw8bit", "torch"),
    "class_weights": ("balanced",),
    "quant": tuple(SCHEMES),
}
_NEVER_NONE = ("weight_decay", "save_every", "seed", "optimizer")
# Those that decide the result, and so must not change when a run resumes.
SETTINGS = (
    *("model", "epochs", "batch_size", "lr", "weight_decay", "max_length", "seed", "optimizer"),
    *("task", "precision", "lora", "quant", "class_weights"),
)


def check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    if value not in (choices := list(choices)):
        raise UserError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def model_name(model: Any) -> str:
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"the model must be a hub name or a folder, not a {type(model).__name__}: write it to "
            "one with save_pretrained"
        )
    return str(os.fspath(model))


def best_device() -> torch.device:
    return checked_device(torch.accelerator.current_accelerator(check_available=True) or "cpu")


@dataclass
class Options:
    """Those of `bitlean.finetune`. FineTune fills in the defaults that depend on data and model."""

    model: Any
    data: Any
    output: Any
    task: Any
    epochs: Any
    eval: Any
    holdout: Any
    text_column: str | None
    text_pair_column: str | None
    label_column: str | None
    encoding: str | None
    skip_bad_rows: bool
    batch_size: Any
    lr: Any
    weight_decay: float
    max_length: int | None
    class_weights: str | None
    seed: int
    precision: str | None
    optimizer: str
    lora: int | None
    quant: str | None
    adapter_only: bool
    device: Any
    save_every: float
    resume: bool
    overwrite: bool

    def __post_init__(self) -> None:
        self.model, self.output = model_name(self.model), Path(self.output).expanduser()
        self._check_values()
        self.device = best_device() if self.device is None else checked_device(self.device)
        self._check_combination()

    def inherit(self, earlier: dict[str, Any]) -> None:
        """A run that goes on keeps what was derived for it, whatever today's rules would give."""
        for name in ("task", "precision", "epochs", "batch_size", "lr"):
            if getattr(self, name) is None:
                setattr(self, name, earlier.get(name))
        self._check_values()

    def _check_values(self) -> None:
        for name, value in vars(self).items():
            if value is None and name not in _NEVER_NONE:
                continue
            if name in CHOICES:
                check_choice(name, value, CHOICES[name])
            if name in RANGES:
                try:
                    setattr(self, name, RANGES[name].checked(value))
                except (ValueError, OverflowError):
                    wanted = RANGES[name].wanted
                    raise UserError(f"{name} must be {wanted}, not {value!r}") from None

    def _check_combination(self) -> None:
        if self.resume and self.overwrite:
            raise UserError("a run either goes on or starts again: give --resume or --overwrite")
        if self.eval is not None and self.epochs is not None and self.holdout:
            raise UserError("with --eval and --epochs nothing is held out: leave out --holdout")
        if self.lora and Path(self.model).resolve() == self.output.resolve():
            raise UserError("an adapter needs its base model as it is: give another output folder")
        if processes.count() > 1 and self.device.index:
            raise UserError(
                "torchrun gives each process a GPU: choose them with CUDA_VISIBLE_DEVICES"
            )
        for name in ("quant", "adapter_only"):
            if getattr(self, name) and not self.lora:
                raise UserError(
                    f"--{name.replace('_', '-')} needs an adapter: add --lora RANK, as in 16"
                )

    def reading(self, legacy: bool) -> Reading:
        named = ColumnNames(self.text_column, self.text_pair_column, self.label_column)
        return Reading(named, self.encoding, self.skip_bad_rows, legacy)
