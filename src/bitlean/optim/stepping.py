"""One step over an optimizer's parameters: from their settings and state to jobs."""

from collections.abc import Mapping
from itertools import chain, compress, count
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitlean.backends.step import ParamStep
from bitlean.backends.uploads import NOT_READY_FOR_CAPTURE, is_capturing
from bitlean.numerics.rounding import seed_at
from bitlean.ops.clipping import Clipping
from bitlean.ops.optimizer_step import check_operands, optimizer_step
from bitlean.ops.recorded_step import RecordedStep
from bitlean.optim import shards
from bitlean.optim.algorithm import Settings
from bitlean.optim.device_counts import Scaling, step_on_device
from bitlean.optim.state import (
    FORMAT_VERSION,
    VERSION_KEY,
    State,
    history_of,
    is_counter,
    new_counter,
    tensors_for_step,
)

_CPU = torch.device("cpu")
_UNSCALED = Scaling()


class _Batch(NamedTuple):
    """The parameters that have a gradient, in columns, which Python goes through fastest."""

    seeds: list[int]
    params: list[Tensor]
    grads: list[Tensor]
    settings: list[Settings]
    states: list[State]
    groups: list[tuple[Any, ...]]

    def where(self, wanted: list[bool]) -> "_Batch":
        return _Batch(*(list(compress(column, wanted)) for column in self))  # type: ignore[arg-type]

    def state_values(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self.states)))


class Stepper:
    """Steps parameters, and repeats the last step's preparation for as long as it holds."""

    def __init__(self) -> None:
        self._recorded: RecordedStep | None = None
        self._recorded_plan: object = None
        # Views of the step counters, which are read and written without torch's dispatcher.
        self._counters: list[Any] = []

    def step(
        self,
        params: list[Tensor],
        settings: list[Settings],
        states: Mapping[Tensor, State],
        first_seed: int = 0,
        scaling: Scaling = _UNSCALED,
    ) -> None:
        """A parameter's position seeds its rounding. `states` makes missing entries."""
        grads: list[Any] = [param.grad for param in params]
        active = [grad is not None for grad in grads]
        if not any(active):
            return
        params = list(compress(params, active))
        batch = _Batch(
            list(compress(count(first_seed), active)),
            params,
            list(compress(grads, active)),
            list(compress(settings, active)),
            [states[param] for param in params],
            [()] * len(params),
        )
        if shards.any_sharded(params):
            self._step_shards(batch, scaling)
        else:
            self._step(batch, scaling)

    def _step_shards(self, batch: _Batch, scaling: Scaling) -> None:
        local, to_gather = [], []
        for item in zip(*batch, strict=True):
            seed, param, _, settings, state, _ = item
            if not shards.is_sharded(param):
                local.append(item)
            elif settings.is_paged(param):
                raise NotImplementedError("sharded state cannot be paged: drop is_paged")
            elif shards.steps_alone(param, settings):
                _add_bookkeeping(state, param, settings)
                shard = shards.shard_of(param, state, settings)
                seed, settings = seed_at(seed, shard.offset), settings.for_shard_of(param)
                local.append((seed, shard.param, shard.grad, settings, shard.state, shard.groups))
            else:
                to_gather.append(item)
        if local:
            self._step(_Batch(*map(list, zip(*local, strict=True))), scaling)
        for seed, param, grad, settings, state, _ in to_gather:
            _step_gathered(seed, param, grad, settings, state, scaling)
        torch.autograd.graph.increment_version(batch.params)

    def _step(self, batch: _Batch, scaling: Scaling) -> None:
        captured = list(map(attrgetter("capturable"), batch.settings))
        if any(captured):
            own = batch.where(captured)
            step_on_device(*_jobs_of(own), own.settings, [s["step"] for s in own.states], scaling)
            batch = batch.where([not is_captured for is_captured in captured])
        is_sparse = list(map(attrgetter("is_sparse"), batch.grads))
        if any(is_sparse) and not all(is_sparse):
            # Their steps cannot be recorded, so they go apart. All are checked before any moves.
            _jobs_of(sparse := batch.where(is_sparse))
            self._step_on_host_counts(batch.where([not one for one in is_sparse]))
            Stepper()._step_on_host_counts(sparse)
        elif batch.params:
            self._step_on_host_counts(batch)

    def _step_on_host_counts(self, batch: _Batch) -> None:
        plan = batch.seeds, list(map(attrgetter("job_options"), batch.settings))
        if not (
            self._recorded
            and self._recorded_plan == plan
            and not is_capturing(batch.params[0].device)
            and self._recorded.holds_for(batch.params, batch.grads, batch.state_values())
        ):
            self._recorded = None
            jobs, clippings = _jobs_of(batch)
            self._counters = [state["step"].numpy().data for state in batch.states]
            if not clippings:
                self._recorded = RecordedStep.of(jobs, batch.state_values())
                self._recorded_plan = plan

        steps = [counter[()] + 1 for counter in self._counters]
        if self._recorded:
            updates = list(map(Settings.update, batch.settings, steps))
            self._recorded.run(updates, batch.params, batch.grads)
        else:
            optimizer_step(jobs, clippings)
        for counter, step in zip(self._counters, steps, strict=True):
            counter[()] = step


def _step_gathered(
    seed: int, param: Any, grad: Tensor, settings: Settings, state: State, scaling: Scaling
) -> None:
    """Every rank steps the whole parameter, and keeps its own shard."""
    whole, whole_state = shards.whole(param), shards.gathered(state)
    Stepper()._step(
        _Batch([seed], [whole], [shards.whole(grad)], [settings], [whole_state], [()]), scaling
    )
    param.to_local().copy_(shards.own_shard(whole, param).to_local())
    state.clear()
    state.update(shards.sharded_like(param, whole_state))


def _add_bookkeeping(state: State, param: Tensor, settings: Settings) -> None:
    device = param.device if settings.capturable else _CPU
    if not is_counter(counter := state.get("step", 0), device):
        state["step"] = new_counter(int(counter)).to(device)
    if VERSION_KEY not in state:
        state[VERSION_KEY] = new_counter(FORMAT_VERSION)
    if settings.options["percentile_clipping"] < 100:
        history_of(state, param)


def _jobs_of(batch: _Batch) -> tuple[list[ParamStep], dict[int, Clipping]]:
    jobs: list[ParamStep] = []
    clippings = {}
    for seed, param, grad, settings, state, groups in zip(*batch, strict=True):
        check_operands(param, grad)
        options = settings.options
        if options["is_paged"] and not (param.is_cpu or param.is_cuda):
            raise NotImplementedError(f"state cannot be paged for {param.device}: drop is_paged")
        if is_capturing(param.device) and not (settings.capturable and state):
            raise RuntimeError(NOT_READY_FOR_CAPTURE)
        storage = settings.storage(param)
        tensors = tensors_for_step(state, param, settings, storage)
        _add_bookkeeping(state, param, settings)
        if settings.clips:
            percentile = int(options["percentile_clipping"])
            history = history_of(state, param) if percentile < 100 else None
            stretch = settings.algorithm.trust_ratio
            clippings[len(jobs)] = Clipping(
                options["max_unorm"], stretch, percentile, history, groups
            )
        update = settings.update(1 if settings.capturable else int(state["step"]) + 1)
        gate = grad if settings.skip_zeros else None
        jobs.append(
            ParamStep(
                update, param, grad, gate, storage, tensors, seed, paged=settings.is_paged(param)
            )
        )
    return jobs, clippings
