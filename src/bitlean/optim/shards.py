"""Parameters that are DTensors, as FSDP2 makes them, and their state.

State has the same keys, shapes and values as the whole parameter's would, so a checkpoint does not
depend on the number of ranks. Each tensor of it is sharded like the parameter, except for grids
whose blocks cross shards: every rank holds those whole.
"""

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitlean.backends.gloo import pause_at_exit
from bitlean.numerics.blocks import Storage, blocks_of
from bitlean.numerics.state_slots import tensor_specs
from bitlean.optim.algorithm import Settings
from bitlean.optim.state import HISTORY, State, conform


def _distributed() -> Any:
    """Importing it takes a second, and no DTensor exists before someone has."""
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(tensor: Any) -> bool:
    return bool(_distributed()) and isinstance(tensor, _distributed().DTensor)


def any_sharded(params: list[Tensor]) -> bool:
    return bool(_distributed()) and _distributed().DTensor in set(map(type, params))


def gathered(state: Mapping[str, Any]) -> State:
    """Return the state in whole, plain tensors. Every rank must call this."""
    # Sorted, since the order of a loaded state may differ from rank to rank.
    return {key: whole(state[key]) for key in sorted(state)}


def whole(value: Any) -> Any:
    return sendable(value).full_tensor().to(value.dtype) if is_sharded(value) else value


def sendable(value: Any) -> Any:
    """Neither gloo nor NCCL sends int16."""
    return value.int() if isinstance(value, Tensor) and value.dtype is torch.int16 else value


def sharded_like(param: Any, state: State) -> State:
    """Undo `gathered`, without communication."""
    if not is_sharded(param):
        return state
    if param.device.type == "cpu":
        pause_at_exit()
    return {
        key: own_shard(value, param) if _is_split(key, value, param) else value
        for key, value in state.items()
    }


def own_shard(tensor: Tensor, param: Any) -> Any:
    mesh, placements = param.device_mesh, param.placements
    shard = _distributed().distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    # A copy, or it would keep the whole tensor's memory.
    return shard.clone(memory_format=torch.contiguous_format)


def _is_split(key: str, value: Any, param: Tensor) -> bool:
    if not isinstance(value, Tensor) or key == HISTORY.key or not value.ndim:
        return False
    return value.ndim == 2 and _splits_rows(param) if key.endswith("_grids") else True


def _splits_rows(param: Any) -> bool:
    shard = _distributed().Shard
    return all(p.is_replicate() or (type(p) is shard and p.dim == 0) for p in param.placements)


def steps_alone(param: Tensor, settings: Settings) -> bool:
    """Whether a shard's step needs nothing from the others but their norms."""
    storage = settings.storage(param)
    has_own_blocks = storage is Storage.FLOAT or blocks_of(param.shape, storage).follow_rows
    return has_own_blocks and _splits_rows(param) and not settings.update(1).transform


class Shard(NamedTuple):
    """In plain tensors that share the DTensors' memory."""

    param: Tensor
    grad: Tensor
    state: State
    offset: int  # of its first element among the parameter's
    groups: tuple[Any, ...]  # of the ranks that hold the other shards


def shard_of(param: Any, state: State, settings: Settings) -> Shard:
    """For a parameter that `steps_alone`. Makes or converts its state if need be."""
    specs = tensor_specs(settings.rule.slots, param.shape, settings.storage(param))
    if not all(_fits(state.get(spec.key), spec, param) for spec in specs):
        conform(conformed := gathered(state), param, settings)
        state.clear()
        state.update(sharded_like(param, conformed))
    mesh, rows, first_row, groups = param.device_mesh, len(param) if param.ndim else 1, 0, []
    for dim, placement in enumerate(param.placements):
        if placement.is_shard():
            share = -(-rows // mesh.size(dim))
            before = min(rows, share * mesh.get_local_rank(dim))
            first_row, rows = first_row + before, min(share, rows - before)
            groups.append(mesh.get_group(dim))
    grad = param.grad
    if grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    local = {key: value.to_local() if is_sharded(value) else value for key, value in state.items()}
    offset = first_row * math.prod(param.shape[1:])
    return Shard(param.to_local(), grad.to_local(), local, offset, tuple(groups))


def _fits(tensor: Any, spec: Any, param: Any) -> bool:
    return (
        is_sharded(tensor)
        and (tensor.dtype, tensor.shape, tensor.placements) == (*spec[1:], param.placements)
        and tensor.device == param.device
        and tensor.to_local().is_contiguous()
    )
