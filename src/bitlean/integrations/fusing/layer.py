"""One of a host's layers as a fused block. It is still called, for FSDP and for checkpointing."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bitlean.backends.reference.sublayers import Tokens
from bitlean.formats.layouts import GROUP
from bitlean.fused.attention import Sequences
from bitlean.fused.block import BlockPlan, run_block
from bitlean.fused.composed import ComposedBlock
from bitlean.fused.linear import Adapter, LinearPlan
from bitlean.fused.panels import Panels, PanelStore
from bitlean.fused.workspace import Workspace
from bitlean.integrations.fusing.blueprint import Blueprint
from bitlean.integrations.fusing.modules import (
    HostLinear,
    check_parameter,
    check_tensor,
    check_unchanged,
    dropout_of,
    floats,
    host_linear,
    is_sharded,
)
from bitlean.integrations.fusing.patching import Forward, Obstacle
from bitlean.models.layout import Module, block_modules
from bitlean.models.spec import ModelSpec
from bitlean.native.training_abi import Dropout
from bitlean.nn.experts import FrozenExperts

_DISTANCE_DROPOUT = "attention.self.pos_dropout"


class Parts(NamedTuple):
    """A layer's modules, as they are for one call: adapters come and go."""

    linears: dict[str, list[HostLinear]]
    others: dict[
        str, list[Any]
    ]  # for a "vector" the module that holds it, and for "experts" theirs
    dropouts: dict[str, float]


class Call:
    """What a layer needs beside its input. Hosts that look into arguments leave it alone."""

    def __init__(self, work: Workspace, sequences: Sequences, parts: Parts, may_keep: bool) -> None:
        self.work, self.sequences, self.parts, self.may_keep = work, sequences, parts, may_keep
        self.read: Tensor | None = None  # as in BlockPlan
        self.tokens: Tokens | None = None  # for a block that is not plain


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
        self._spec, self._block, self._index = spec, spec.blocks[index], index
        self._stores: dict[str, PanelStore] = defaultdict(PanelStore)
        start = len(layer_path(spec, index)) + 1
        self._modules = {
            module.name.rpartition(".")[2]: (module, [name[start:] for name in module.sources[0]])
            for module in block_modules(spec, index)
        }
        followed = [*self._block.dropouts.values(), _DISTANCE_DROPOUT]
        for module, paths in self._modules.values():
            if module.role == "experts":
                followed.append(paths[0].rpartition(".")[0])
            elif isinstance(attrgetter(paths[0])(twin), nn.Linear):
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
                if wanted.role != "linear":
                    parts.others[name] = [self._checked(wanted, path, sharded) for path in paths]
                    continue
                shapes = wanted.entries()[0].piece_shapes(len(paths))
                parts.linears[name] = [
                    host_linear(attrgetter(path)(layer), shape, sharded)
                    for path, shape in zip(paths, shapes, strict=True)
                ]
            for place, path in self._block.dropouts.items():
                parts.dropouts[place] = dropout_of(attrgetter(path)(layer), layer)
        except AttributeError as error:
            raise Obstacle(str(error)) from None
        return parts

    def _checked(self, wanted: Module, path: str, is_sharded: bool) -> Any:
        """What `Parts.others` has of it."""
        if wanted.role in ("vector", "experts"):
            parent, _, name = path.rpartition(".")
            holder = self.module.get_submodule(parent)
            if wanted.role == "vector":
                check_tensor(holder, name, getattr(holder, name), wanted.shape, is_sharded)
            return holder
        module = attrgetter(path)(self.module)
        if not hasattr(module, "in_features"):  # or else it is called
            for entry in wanted.entries():
                check_parameter(module, entry.kind, entry.shape, is_sharded)
        return module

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

    def _run(self, call: Call, hidden: Tensor, more: Tensor | None = None) -> Tensor:
        """`more` is for relative terms, or the block's own input. Parameters are read here, where
        FSDP has gathered them."""
        tensors, parts = self._floats(call.parts), call.parts
        distances = more if self._spec.relative else None
        linears = {name: self._plan_linear(name, call, tensors) for name in parts.linears}
        if distances is not None and call.sequences.buckets is None:
            tensors["distance_bias"] = floats(distances).contiguous()
        elif distances is not None:
            tensors["factors"] = self._factors(distances)
        dropouts = {place: _seeded(probability) for place, probability in parts.dropouts.items()}
        plan = BlockPlan(
            call.work,
            self._spec,
            self._block.sublayers,
            call.sequences,
            linears,
            dropouts,
            call.read,
        )
        if call.tokens is None:
            return run_block(plan, floats(hidden).contiguous(), tensors)
        tokens = call.tokens._replace(layer_inputs=None if more is None else floats(more))
        block = ComposedBlock(plan, self._index, tokens, tensors, self._callables(call))
        return block.run(floats(hidden).contiguous())

    def _floats(self, parts: Parts) -> dict[str, Tensor]:
        """The tensors of norms, convolutions and vectors."""
        tensors = {}
        for name, (module, *_) in parts.others.items():
            wanted, paths = self._modules[name]
            if wanted.role == "vector":
                tensors[f"{name}.gain"] = floats(getattr(module, paths[0].rpartition(".")[2]))
            elif wanted.role not in ("exact", "experts"):
                gain, offset = floats(module.weight), self._spec.norm_offset
                tensors[f"{name}.gain"] = (
                    gain + offset if offset and wanted.role == "norm" else gain
                )
                if getattr(module, "bias", None) is not None:
                    tensors[f"{name}.bias"] = floats(module.bias)
        return tensors

    def _callables(self, call: Call) -> dict[str, Callable[..., Tensor]]:
        callables: dict[str, Callable[..., Tensor]] = {}
        for name, modules in call.parts.others.items():
            if (role := self._modules[name][0].role) == "exact":
                callables[name] = partial(_exact_linear, modules)
            elif role == "experts":
                callables["experts"] = partial(_mixed, modules[0], call.work.is_int8)
        return callables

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
            1, (self._block.attention.heads, -1)
        )
        return nn.functional.pad(factors, (0, -len(rows) % GROUP)).contiguous()


def _exact_linear(modules: list[Any], rows: Tensor) -> Tensor:
    """A router has a weight, and a forward that does more."""
    outputs = []
    for module in modules:
        own = rows.to(module.weight.dtype)
        is_linear, bias = hasattr(module, "in_features"), getattr(module, "bias", None)
        outputs.append(module(own) if is_linear else nn.functional.linear(own, module.weight, bias))
    return floats(torch.cat(outputs, 1))


def _mixed(experts: Any, in_int8: bool, rows: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Experts in float stay the host's own, and may train."""
    if isinstance(experts, FrozenExperts):
        return floats(experts(rows, chosen, weights, in_int8))
    dtype = next(experts.parameters()).dtype
    return floats(experts(rows.to(dtype), chosen, weights.to(dtype)))


def _seeded(probability: float) -> Dropout:
    """From torch's generator, so that seeds, checkpointing and resuming hold."""
    return Dropout(probability, int(torch.randint(2**62, (), device="cpu")) if probability else 0)
