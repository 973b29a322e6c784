"""A host's body with fused blocks. Its embeddings, final norm and pooler stay its own."""

import inspect
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitlean.backends.choice import native_kernels
from bitlean.engine.interface import RopeTable
from bitlean.fused.attention import Sequences
from bitlean.fused.embedding import LookUp
from bitlean.fused.workspace import Buffers, Workspace
from bitlean.integrations.fusing.inputs import FOLLOWED, Tokens, pack
from bitlean.integrations.fusing.layer import Call, LayerForward, Parts, layer_path
from bitlean.integrations.fusing.modules import check_unchanged, has_hooks, is_sharded
from bitlean.integrations.fusing.patching import Forward, Obstacle, tell
from bitlean.models import spec_of
from bitlean.native.library import Kernels, select_kernels
from bitlean.ops.linear import is_traced

_OUTPUTS = ("output_attentions", "output_hidden_states")
# Of those that hosts pass on unnamed, the ones that change what a body does.
_UNNAMED = (*_OUTPUTS, "is_causal", "cache", "past_key_values")


def _config_values(body: Any) -> dict[str, Any]:
    """As config.json has them."""
    values: dict[str, Any] = body.config.to_dict() | {"architectures": None, "auto_map": None}
    if values.get("use_bidirectional_attention"):
        # Loading turns the window into a radius, and older transformers never turns it back.
        for layer in body.layers:
            if bound := layer.self_attn.sliding_window:
                values["sliding_window"] = 2 * (bound - 1)
    return values


class StackForward(Forward):
    def __init__(self, body: Any, is_int8: bool) -> None:
        self._kernels_for(body.device)
        if not type(body).__module__.startswith(("transformers.", "torch.")):
            raise Obstacle(f"{type(body).__name__} is not transformers' own class")
        try:
            self._spec = spec = spec_of(_config_values(body))
            layers = [body.get_submodule(layer_path(spec, i)) for i in range(len(spec.blocks))]
        except (NotImplementedError, ValueError, AttributeError) as error:
            raise Obstacle(str(error).partition(": run ")[0]) from None
        super().__init__(body)
        self._layers = [LayerForward(layer, spec, index) for index, layer in enumerate(layers)]
        self._ropes = {block.rope: RopeTable(block.rope) for block in spec.blocks if block.rope}
        self._buffers, self._is_int8, self._told = Buffers(), is_int8, set[str]()
        self._parts()

    @staticmethod
    def _kernels_for(device: torch.device) -> Kernels:
        if kernels := native_kernels(device):
            return kernels
        raise Obstacle(
            select_kernels().reason
            if device.type == "cpu"
            else f"the model is on {device}, and the native block runs on a CPU"
        )

    def workspace(self, input: Tensor) -> Workspace:
        if torch.compiler.is_compiling() or is_traced(input):
            raise Obstacle("it is being compiled or traced")
        return Workspace(self._kernels_for(input.device), self._buffers, self._is_int8)

    def tell_once(self, obstacle: Obstacle) -> None:
        if str(obstacle) not in self._told and not torch.compiler.is_compiling():
            self._told.add(str(obstacle))
            tell(obstacle)

    def __call__(self, *args: Any, bitlean_fused: bool = True, **options: Any) -> Any:
        given = self.by_name(args, options)
        source = given.get("input_ids", given.get("inputs_embeds"))
        if self.is_on and bitlean_fused and isinstance(source, Tensor):
            try:
                work = self.workspace(source)
                self._check_arguments(given)
                layers, tokens = self._parts(), pack(self._spec, given)
            except Obstacle as obstacle:
                self.tell_once(obstacle)
            else:
                return self._run(work, layers, tokens, given)
        return self.host(*args, **options)

    def _check_arguments(self, given: dict[str, Any]) -> None:
        body, config = self.module, self.module.config
        may_cache = self._spec.blocks[0].is_causal and not body.training and config.use_cache
        if self._spec.is_rms and given.get("use_cache", may_cache):
            raise Obstacle(
                "a key-value cache is wanted, as in generate (use_cache=False does without)"
            )
        for name, value in (
            {name: getattr(config, name, False) for name in _OUTPUTS} | given
        ).items():
            is_heeded = name in _UNNAMED or name in self.__signature__.parameters
            if is_heeded and name not in FOLLOWED and (value is not False or name == "is_causal"):
                raise Obstacle(f"{name} is given")

    def _parts(self) -> list[tuple[nn.Module, Parts]]:
        """What to call for each layer, which may be a wrapper of torch's, and the layer's parts."""
        owner, _, name = layer_path(self._spec, 0).removesuffix(".0").rpartition(".")
        if owner:
            check_unchanged(attrgetter(owner)(self.module))
        called = list(getattr(self.module.get_submodule(owner), name))
        if [getattr(m, "_checkpoint_wrapped_module", m) for m in called] != [
            f.module for f in self._layers
        ]:
            raise Obstacle("its layers have changed: call fuse again")
        return [
            (module, forward.parts()) for module, forward in zip(called, self._layers, strict=True)
        ]

    def _run(
        self,
        work: Workspace,
        layers: list[tuple[nn.Module, Parts]],
        tokens: Tokens,
        given: dict[str, Any],
    ) -> Any:
        from transformers import modeling_outputs

        body, names = self.module, self._spec.names
        hidden = self._embed(tokens, given)[0]
        dtype, positions = hidden.dtype, tokens.positions.numpy().astype(np.int32)
        distances, buckets = self._distances(int(np.diff(tokens.starts).max()))
        ropes = {rope: table.covering(positions) for rope, table in self._ropes.items()}
        sequences = Sequences(tokens.starts, positions, ropes, buckets)
        for (module, parts), forward in zip(layers, self._layers, strict=True):
            # A rank is not to hold a whole copy of what it shards.
            call = Call(
                work, sequences, parts, not (is_sharded(forward.module) or is_sharded(body))
            )
            hidden = module(hidden, *([] if distances is None else [distances]), bitlean_call=call)
        hidden = hidden.to(dtype)
        if "final_norm" in names:
            hidden = self._module("final_norm")(hidden[None])[0]

        states = tokens.padded(hidden)
        output: Any
        if self._spec.is_rms:
            output = modeling_outputs.BaseModelOutputWithPast(last_hidden_state=states)
        elif hasattr(body, "pooler"):
            pooled = body.pooler and body.pooler(states)
            output = modeling_outputs.BaseModelOutputWithPoolingAndCrossAttentions(states, pooled)
        else:
            output = modeling_outputs.BaseModelOutput(states)
        return output if given.get("return_dict", body.config.return_dict) else output.to_tuple()

    def _module(self, name: str) -> Any:
        return attrgetter(str(self._spec.names[name]))(self.module)

    def _embed(self, tokens: Tokens, given: dict[str, Any]) -> Tensor:
        table, around = self._module("words"), getattr(self.module, "embeddings", None)
        name = "input_ids" if "input_ids" in given else "inputs_embeds"
        value = tokens.of(given[name])
        is_plain = (
            type(table) is nn.Embedding
            and type(table.weight) is nn.Parameter
            and "forward" not in vars(table)
        )
        is_plain = is_plain and not (
            has_hooks(table, ()) or table.sparse or table.max_norm or table.scale_grad_by_freq
        )
        if name == "input_ids" and is_plain:
            name, value = (
                "inputs_embeds",
                LookUp.apply(self._buffers, table.weight, value, table.padding_idx),
            )
        if around is None:
            words: Tensor = table(value) if name == "input_ids" else value
            return words
        types = (
            tokens.of(given["token_type_ids"])
            if "token_type_ids" in given
            else torch.zeros_like(tokens.positions[None])
        )
        inputs = {
            "input_ids": None,
            name: value,
            "position_ids": tokens.positions[None],
            "token_type_ids": types,
        }
        taken = inspect.signature(type(around).forward).parameters
        rows: Tensor = around(**{key: value for key, value in inputs.items() if key in taken})
        return rows

    def _distances(self, longest: int) -> tuple[Tensor | None, Tensor | None]:
        """For the distances that occur: each head's bias, or the table's rows and buckets."""
        if not (relative := self._spec.relative):
            return None, None
        buckets = torch.tensor(
            relative.buckets[relative.reach - longest + 1 : relative.reach + longest], device="cpu"
        )
        if not relative.is_disentangled:
            return self._module("distances")(buckets).T, None
        first, last = int(buckets.min()), int(buckets.max())
        rows = self._module("distances").weight[first : last + 1]
        return self._module("distance_norm")(rows), (buckets - first).int()
