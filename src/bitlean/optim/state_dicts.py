"""Saved optimizer state: our own, torch's and bitsandbytes'. docs/formats.md gives the layout."""

import copy
import enum
import numbers
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from bitlean.numerics.state_slots import tensor_specs
from bitlean.optim import bitsandbytes_state
from bitlean.optim.algorithm import Algorithm, Settings
from bitlean.optim.options import EXECUTION_OPTIONS, KNOWN_OPTIONS, SHARED_DEFAULTS
from bitlean.optim.shards import gathered, sharded_like
from bitlean.optim.state import (
    FORMAT_VERSION,
    HISTORY,
    VERSION_KEY,
    State,
    as_floats,
    checked_tensor,
    conform,
    new_counter,
    slots_in,
    storage_of,
)

# Older releases of torch did not save these.
_OPTIONAL_IN_TORCH = EXECUTION_OPTIONS | {"maximize", "decoupled_weight_decay"}
_NEVER_LOADED = EXECUTION_OPTIONS | {"optim_bits", "params"}


class _Origin(enum.Enum):
    BITLEAN = "bitlean"
    TORCH = "torch"
    BITSANDBYTES = "bitsandbytes"


def for_torch(
    optimizer: torch.optim.Optimizer, packed: dict[str, Any], settings: dict[Tensor, Settings]
) -> dict[str, Any]:
    """Convert `packed`, which is the optimizer's own state dict."""
    groups, states = [], {}
    for group, saved in zip(optimizer.param_groups, packed["param_groups"], strict=True):
        groups.append({key: saved[key] for key in saved if key not in SHARED_DEFAULTS})
        if "decoupled_weight_decay" in saved:
            groups[-1]["decoupled_weight_decay"] = bool(saved["decoupled_weight_decay"])
        for param, index in zip(group["params"], saved["params"], strict=True):
            if state := optimizer.state.get(param):
                floats = as_floats(gathered(state), param, settings[param].rule.slots)
                states[index] = sharded_like(param, floats)
                states[index]["step"] = torch.tensor(float(state["step"]), dtype=torch.float32)
    return {"state": states, "param_groups": copy.deepcopy(groups)}


class SavedState:
    """A state dict, read against an optimizer without changing either. Misfits raise ValueError."""

    def __init__(
        self, state_dict: Mapping[str, Any], optimizer: torch.optim.Optimizer, algorithm: Algorithm
    ) -> None:
        states, saved_groups = state_dict.get("state"), state_dict.get("param_groups")
        if not (
            isinstance(states, Mapping)
            and isinstance(saved_groups, list | tuple)
            and all(isinstance(item, Mapping) for item in [*states.values(), *saved_groups])
        ):
            raise ValueError("it needs a dict under 'state' and a list under 'param_groups'")
        for group in saved_groups:
            keys = group.get("params")
            if not (isinstance(keys, list | tuple) and all(isinstance(k, Hashable) for k in keys)):
                raise ValueError("each of its groups needs a list of keys under 'params'")
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        saved_sizes = [len(group["params"]) for group in saved_groups]
        if saved_sizes != sizes:
            raise ValueError(f"its groups have {saved_sizes} parameters, the optimizer's {sizes}")
        for state in states.values():
            _check_version(state)

        self._algorithm = algorithm
        self._option_names = optimizer.defaults.keys()
        self._origin = _origin_of(list(states.values()), saved_groups[0])
        self._saved: dict[Tensor, tuple[Any, Mapping[str, Any]]] = {}
        self.groups: list[dict[str, Any]] = []
        for group, saved in zip(optimizer.param_groups, saved_groups, strict=True):
            options = self._options_of(saved)
            loaded = {key: options[key] for key in options if key not in _NEVER_LOADED}
            if foreign := (loaded.keys() & KNOWN_OPTIONS) - group.keys():
                raise ValueError(
                    f"it has another optimizer's options, {', '.join(sorted(foreign))}"
                )
            self.groups.append({**group, **copy.deepcopy(loaded)})
            for param, key in zip(group["params"], saved["params"], strict=True):
                self._saved[param] = key, states.get(key, {})

    def _options_of(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._origin is _Origin.BITSANDBYTES:
            return bitsandbytes_state.options_of(saved, self._algorithm)
        required = self._option_names - EXECUTION_OPTIONS
        if self._origin is _Origin.TORCH:
            if self._algorithm.torch_class is None:
                raise ValueError("it is from a torch optimizer, and torch has none of this kind")
            required -= SHARED_DEFAULTS.keys() | _OPTIONAL_IN_TORCH | self._algorithm.not_in_torch
        if missing := required - saved.keys():
            raise ValueError(f"its groups lack the options {', '.join(sorted(missing))}")
        return saved

    def state_of(self, param: Tensor, settings: Settings) -> State:
        """Return the parameter's state in new tensors, or nothing if it has never stepped."""
        key, saved = self._saved[param]
        saved = gathered({name: value for name, value in saved.items() if value is not None})
        if not saved:
            return {}
        try:
            if self._origin is _Origin.BITSANDBYTES:
                saved = bitsandbytes_state.as_floats(saved, param, settings)
            elif self._origin is _Origin.TORCH and "momentum_buffer" in saved:
                saved.setdefault("step", 1)  # torch's SGD and Muon do not count
            elif self._origin is _Origin.BITLEAN and VERSION_KEY not in saved:
                raise ValueError(f"it has no {VERSION_KEY!r}")
            return sharded_like(param, self._read(saved, param, settings))
        except ValueError as error:
            raise ValueError(f"for parameter {key}, {error}") from error

    def _read(self, saved: Mapping[str, Any], param: Tensor, settings: Settings) -> State:
        present = slots_in(saved, settings.rule.slots)
        slots = [slot for slot in settings.rule.slots if slot in present or not slot.optional]
        state: State = {
            "step": new_counter(_whole_number(saved, "step")),
            VERSION_KEY: new_counter(FORMAT_VERSION),
        }
        for spec in tensor_specs(slots, param.shape, storage_of(saved, slots)):
            state[spec.key] = _copy_to(checked_tensor(saved, spec), settings.state_device(param))
        if HISTORY.key in saved:
            state[HISTORY.key] = _copy_to(checked_tensor(saved, HISTORY), torch.device("cpu"))
        for slot in slots:
            if slot.root and slot.name in state and (state[slot.name] < 0).any():
                raise ValueError(f"the second moment {slot.name!r} has negative values")
        if self._origin is _Origin.BITLEAN:
            # It keeps the slots of options that are off for now. It is converted only at the next
            # step, as an override that keeps it at 32 bits may yet be set.
            return state | {key: copy.deepcopy(saved[key]) for key in saved if key not in state}
        conform(state, param, settings)
        return state


def _origin_of(states: list[Mapping[str, Any]], group: Mapping[str, Any]) -> _Origin:
    if any(VERSION_KEY in state for state in states) or SHARED_DEFAULTS.keys() <= group.keys():
        return _Origin.BITLEAN
    if any(states):
        is_bitsandbytes = any(map(bitsandbytes_state.recognises, states))
    else:
        is_bitsandbytes = "betas" in group and "amsgrad" not in group and "maximize" not in group
    return _Origin.BITSANDBYTES if is_bitsandbytes else _Origin.TORCH


def _check_version(state: Mapping[str, Any]) -> None:
    if VERSION_KEY in state and (version := _whole_number(state, VERSION_KEY)) != FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this bitlean reads version {FORMAT_VERSION}, so "
            "an upgrade may be needed"
        )


def _whole_number(state: Mapping[str, Any], key: str) -> int:
    value = state.get(key)
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 2**62 or value % 1:
        raise ValueError(f"{key!r} must be a whole number from 0 up, not {value!r}")
    return int(float(value))


def _copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, copy=True, memory_format=torch.contiguous_format)
