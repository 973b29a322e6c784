"""One parameter's state: creating it, checking it, and moving it between storages."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from bitlean.backends.pinned import pinned
from bitlean.backends.step import Rule
from bitlean.numerics import state_slots
from bitlean.numerics.blocks import Storage
from bitlean.numerics.state_slots import NIBBLE_PAIRS_KEY, Slot, TensorSpec, tensor_specs
from bitlean.ops.clipping import HISTORY_LENGTH
from bitlean.ops.step_dispatch import sums_device
from bitlean.optim.algorithm import Settings

State = dict[str, Any]

FORMAT_VERSION = 1
# Per parameter, and not only when saved: torch's distributed checkpointing drops other top-level
# keys, and looks up those of the live state.
VERSION_KEY = "format_version"
HISTORY = TensorSpec("grad_norm_history", torch.float32, (HISTORY_LENGTH,))


def new_counter(value: int) -> Tensor:
    return torch.tensor(value, dtype=torch.int64, device="cpu")


def is_counter(value: Any, device: torch.device) -> bool:
    return (
        isinstance(value, Tensor)
        and value.device == device
        and value.dtype is torch.int64
        and not value.ndim
    )


def is_on_host(state: State) -> bool:
    return any(isinstance(v, Tensor) and v.is_cpu and v.ndim for v in state.values())


def history_of(state: State, param: Tensor) -> Tensor:
    """The recent gradient norms that percentile clipping goes by."""
    if HISTORY.key not in state:
        state[HISTORY.key] = torch.zeros(HISTORY.shape, device=sums_device(param))
    history: Tensor = state[HISTORY.key].to(sums_device(param), HISTORY.dtype)
    state[HISTORY.key] = history
    return history


@lru_cache(maxsize=4096)
def _specs(rule: Rule, shape: torch.Size, storage: Storage) -> list[TensorSpec]:
    return tensor_specs(rule.slots, shape, storage)


def tensors_for_step(
    state: State, param: Tensor, settings: Settings, storage: Storage
) -> list[Tensor]:
    """Return state tensors that a kernel can safely take, making or converting them if need be."""
    device, is_pinned = settings.state_device(param), settings.is_paged(param) and param.is_cuda
    tensors = []
    for key, dtype, shape in _specs(settings.rule, param.shape, storage):
        tensor = state.get(key)
        if (
            tensor is None
            or tensor.dtype is not dtype
            or tensor.shape != shape
            or tensor.device != device
            or not tensor.is_contiguous()
            or (is_pinned and tensor.numel() and not tensor.is_pinned())
        ):
            return conform(state, param, settings)
        tensors.append(tensor)
    return tensors


def conform(state: State, param: Tensor, settings: Settings) -> list[Tensor]:
    """Bring the state to the storage and the device that the settings ask for."""
    slots, storage = settings.rule.slots, settings.storage(param)
    device, is_pinned = settings.state_device(param), settings.is_paged(param) and param.is_cuda
    if param.is_cuda and is_on_host(state):
        torch.cuda.synchronize(param.device)  # it may still be on its way back
    specs = tensor_specs(slots, param.shape, storage)
    present = slots_in(state, slots)
    old_storage = storage_of(state, present)
    old_specs = tensor_specs(present, param.shape, old_storage)
    old = [checked_tensor(state, spec).to(device) for spec in old_specs]
    initial_value = settings.algorithm.initial_value(settings.options)

    if old_specs == specs:
        tensors = old
    elif not present and not initial_value:
        tensors = [torch.zeros(s.shape, dtype=s.dtype, device=device) for s in specs]
    else:
        known = dict(zip(present, _natural_values(present, old, old_storage), strict=True))
        initial = torch.full(param.shape, initial_value, dtype=torch.float32, device=device)
        natural = [known[slot] if slot in known else initial.clone() for slot in slots]
        tensors = state_slots.encode(slots, state_slots.to_stored(slots, natural, storage), storage)

    tensors = [pinned(t) if is_pinned else t.contiguous() for t in tensors]
    for key in {spec.key for spec in old_specs}:
        del state[key]
    state.update((s.key, tensor) for s, tensor in zip(specs, tensors, strict=True))
    return [state[spec.key] for spec in specs]


def as_floats(state: State, param: Tensor, slots: Sequence[Slot]) -> dict[str, Tensor]:
    """Return each slot's values as the rule means them, in new float32 tensors."""
    slots = slots_in(state, slots)
    storage = storage_of(state, slots)
    tensors = [checked_tensor(state, spec) for spec in tensor_specs(slots, param.shape, storage)]
    values = _natural_values(slots, [tensor.clone() for tensor in tensors], storage)
    return {slot.name: value for slot, value in zip(slots, values, strict=True)}


def _natural_values(slots: Sequence[Slot], tensors: list[Tensor], storage: Storage) -> list[Tensor]:
    return state_slots.to_natural(slots, state_slots.decode(slots, tensors, storage), storage)


def slots_in(state: Mapping[str, Any], slots: Sequence[Slot]) -> list[Slot]:
    """An option that was only just switched on has no state yet."""
    return [slot for slot in slots if not state.keys().isdisjoint(_keys_of(slot))]


def _keys_of(slot: Slot) -> tuple[str, ...]:
    return slot.name, f"{slot.name}_codes", f"{slot.name}_grids"


def storage_of(state: Mapping[str, Any], slots: Sequence[Slot]) -> Storage:
    if NIBBLE_PAIRS_KEY in state:
        if not state_slots.fits_nibbles(slots):
            raise ValueError(
                "the optimizer state has 4 bits, which only Adam without amsgrad reads"
            )
        return Storage.NIBBLE_PAIRS
    if not slots or f"{slots[0].name}_codes" not in state:
        return Storage.FLOAT
    grids = state.get(f"{slots[0].name}_grids")
    return Storage.TENSORWISE if getattr(grids, "ndim", None) == 0 else Storage.BLOCKWISE


def checked_tensor(state: Mapping[str, Any], spec: TensorSpec) -> Tensor:
    """Return the state's tensor for `spec`. Any float is cast to float32, and int32 to int16."""
    tensor = state.get(spec.key)
    if not isinstance(tensor, Tensor):
        raise ValueError(f"the optimizer state has no tensor {spec.key!r}, only {sorted(state)}")
    castable = spec.dtype.is_floating_point and tensor.is_floating_point()
    castable |= (spec.dtype, tensor.dtype) == (torch.int16, torch.int32)
    if tensor.shape != spec.shape or not (castable or tensor.dtype is spec.dtype):
        raise ValueError(
            f"the optimizer state's {spec.key!r} is {tensor.dtype} of shape {tuple(tensor.shape)}, "
            f"where the parameter and its options need {spec.dtype} of shape {tuple(spec.shape)}"
        )
    return tensor.detach().to_dense().to(spec.dtype)
