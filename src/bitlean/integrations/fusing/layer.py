"""One of a host's layers as a fused block. It is still called, for FSDP and for checkpointing."""

from collections import defaultdict
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bitlean.formats.layouts import GROUP
from bitlean.fused.attention import Sequences
from bitlean.fused.block import BlockPlan, run_block
from bitlean.fused.linear import Adapter, LinearPlan
from bitlean.fused.panels import Panels, PanelStore
from bitlean.fused.workspace import Workspace
from bitlean.integrations.fusing.blueprint import Blueprint
from bitlean.integrations.fusing.modules import (
    HostLinear,
    check_parameter,
    check_unchanged,
    dropout_of,
    floats,
    host_linear,
    is_sharded,
)
from bitlean.integrations.fusing.patching import Forward, Obstacle
from bitlean.models.layout import block_modules
from bitlean.models.spec import ModelSpec
from bitlean.native.training_abi import Dropout

_DISTANCE_DROPOUT = "attention.self.pos_dropout"


class Parts(NamedTuple):
    """A layer's modules, as they are for one call: adapters come and go."""

    linears: dict[str, list[HostLinear]]
    norms: dict[str, Any]
    dropouts: dict[str, float]


class Call:
    """What a layer needs beside its input. Hosts that look into arguments leave it alone."""

    def __init__(self, work: Workspace, sequences: Sequences, parts: Parts, may_keep: bool) -> None:
        self.work, self.sequences, self.parts, self.may_keep = work, sequences, parts, may_keep
        self.read: Tensor | None = None  # as in BlockPlan


def layer_path(spec: ModelSpec, index: int) -> str:
    """The layer's name within its body."""
    name = spec.blocks[index].names["down"]
    return str(name).partition("{}")[0] + str(index)


class LayerForward(Forward):
    def __init__(self, layer: nn.Module, twin: nn.Module, spec: ModelSpec, index: int) -> None:
        """`twin` is the layer as the config builds it."""
        if "forward" in vars(layer):
            raise Obstacle(f"a {type(layer).__name__} has a forward of its own")
        super().__init__(layer)
        self._spec, self._block = spec, spec.blocks[index]
        self._stores: dict[str, PanelStore] = defaultdict(PanelStore)
        start = len(layer_path(spec, index)) + 1
        self._modules = {
            module.name.rpartition(".")[2]: (module, [name[start:] for name in module.sources[0]])
            for module in block_modules(spec, index)
        }
        followed = [*self._block.dropouts.values(), _DISTANCE_DROPOUT]
        for module, paths in self._modules.values():
            if module.role == "linear":
                followed += paths
        self._blueprint = Blueprint.of(twin, followed)

    def parts(self) -> Parts:
        """Raises an Obstacle for anything that the native block would not do as the layer does."""
        layer, parts, sharded = self.module, Parts({}, {}, {}), is_sharded(self.module)
        for module in layer.modules():
            check_unchanged(module, is_called=module is layer)
        if vars(layer).get("forward") is not self:  # a wrapper around it would see packed rows
            raise Obstacle(f"a {type(layer).__name__} has a forward of its own")
        self._blueprint.check(layer)
        try:
            for name, (wanted, paths) in self._modules.items():
                found, shapes = (
                    [attrgetter(path)(layer) for path in paths],
                    wanted.entries()[0].piece_shapes(len(paths)),
                )
                if wanted.role == "linear":
                    parts.linears[name] = list(
                        map(partial(host_linear, may_be_sharded=sharded), found, shapes)
                    )
                    continue
                (parts.norms[name],) = found
                for entry in wanted.entries():
                    check_parameter(found[0], entry.kind, wanted.shape, sharded)
            for place, path in self._block.dropouts.items():
                parts.dropouts[place] = dropout_of(attrgetter(path)(layer), layer)
        except AttributeError as error:
            raise Obstacle(str(error)) from None
        return parts

    def __call__(self, *args: Any, bitlean_call: Call | None = None, **options: Any) -> Any:
        if bitlean_call is None:
            return self.host(*args, **options)
        layer, run = self.module, partial(self._run, bitlean_call)
        # Older releases of transformers checkpoint in the layer's __call__.
        is_ours = type(layer).__call__ is nn.Module.__call__
        if (
            is_ours
            and layer.training
            and torch.is_grad_enabled()
            and getattr(layer, "gradient_checkpointing", False)
        ):
            return layer._gradient_checkpointing_func(run, *args)
        return run(*args)

    def _run(self, call: Call, hidden: Tensor, distances: Tensor | None = None) -> Tensor:
        """Parameters are read here, where FSDP has gathered them."""
        tensors, parts = {}, call.parts
        for name, norm in parts.norms.items():
            gain = floats(norm.weight)
            tensors[f"{name}.gain"] = (
                gain + self._spec.norm_offset if self._spec.norm_offset else gain
            )
            if getattr(norm, "bias", None) is not None:
                tensors[f"{name}.bias"] = floats(norm.bias)
        linears = {name: self._plan_linear(name, call, tensors) for name in parts.linears}
        if distances is not None and call.sequences.buckets is None:
            tensors["distance_bias"] = floats(distances).contiguous()
        elif distances is not None:
            tensors["factors"] = self._factors(distances)
        dropouts = {place: _seeded(probability) for place, probability in parts.dropouts.items()}
        plan = BlockPlan(
            call.work, self._spec, self._block, call.sequences, linears, dropouts, call.read
        )
        return run_block(plan, floats(hidden).contiguous(), tensors)

    def _plan_linear(self, name: str, call: Call, tensors: dict[str, Tensor]) -> LinearPlan:
        """It adds the weights, biases and adapters to `tensors`."""
        hosts, adapters = call.parts.linears[name], []
        for part, host in enumerate(hosts):
            tensors[f"{name}.{part}"] = host.base.weight
            for index, (down, up, scale, dropout) in enumerate(host.adapters):
                adapter = Adapter(f"{name}.{part}.{index}", part, scale, _seeded(dropout))
                tensors |= {
                    f"{adapter.name}.A": floats(down.weight),
                    f"{adapter.name}.B": floats(up.weight),
                }
                adapters.append(adapter)
        if any(host.base.bias is not None for host in hosts):
            biases = (
                torch.zeros(len(h.base.weight)) if h.base.bias is None else floats(h.base.bias)
                for h in hosts
            )
            tensors[f"{name}.bias"] = torch.cat(list(biases))
        inputs = self._modules[name][0].shape[1]
        panels = Panels(self._stores[name] if call.may_keep else None)
        return LinearPlan(name, len(hosts), inputs, adapters, panels)

    def _factors(self, distances: Tensor) -> Tensor:
        """DeBERTa's, from the layer's own projections: there are few rows."""
        query, key, _ = (attrgetter(path)(self.module) for path in self._modules["qkv"][1])
        rows = self.module.get_submodule(_DISTANCE_DROPOUT)(distances)
        factors = floats(torch.stack([query(rows), key(rows)])).mT.unflatten(
            1, (self._block.heads, -1)
        )
        return nn.functional.pad(factors, (0, -len(rows) % GROUP)).contiguous()


def _seeded(probability: float) -> Dropout:
    """From torch's generator, so that seeds, checkpointing and resuming hold."""
    return Dropout(probability, int(torch.randint(2**62, (), device="cpu")) if probability else 0)
