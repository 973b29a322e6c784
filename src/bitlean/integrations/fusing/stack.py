"""A host's body with fused blocks. Its embeddings, final norm and pooler stay its own."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitlean.backends.choice import native_kernels
from bitlean.backends.reference import sublayers
from bitlean.fused.attention import Sequences
from bitlean.fused.workspace import Buffers, Workspace
from bitlean.integrations.fusing.blueprint import WatchedConfig, empty_twin
from bitlean.integrations.fusing.embeddings import embed
from bitlean.integrations.fusing.inputs import FOLLOWED, Tokens, pack
from bitlean.integrations.fusing.layer import Call, LayerForward, Parts, layer_path
from bitlean.integrations.fusing.modules import (
    check_unchanged,
    has_global_hooks,
    has_hooks,
    has_own_forward,
    is_sharded,
)
from bitlean.integrations.fusing.patching import Forward, Obstacle, tell
from bitlean.models.sublayers import Attention
from bitlean.native.library import Kernels, select_kernels
from bitlean.ops.linear import is_traced

_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
# Of those that hosts pass on unnamed, the ones that change what a body does.
_UNNAMED = (*_OUTPUTS, "is_causal", "cache", "past_key_values")
_PADDING_IS_READ = (
    "the loss reads the states of padding, which were zeros in the step that showed it. Mask them, "
    "and call fuse again"
)
_STEPS_ASIDE = ContextVar("steps_aside", default=False)
_READ = ContextVar[Tensor | None]("read", default=None)


@contextmanager
def reading_only(is_read: Tensor) -> Iterator[None]:
    """Within it, a body leaves zeros for the tokens of its batch that this mask leaves out."""
    token = _READ.set(is_read)
    try:
        yield
    finally:
        _READ.reset(token)


@contextmanager
def stepping_aside() -> Iterator[None]:
    """Within it, bodies run their own forward. Not every head passes arguments on to its body."""
    token = _STEPS_ASIDE.set(True)
    try:
        yield
    finally:
        _STEPS_ASIDE.reset(token)


class StackForward(Forward):
    def __init__(self, body: Any, is_int8: bool) -> None:
        self._kernels_for(body.device)
        if has_own_forward(body, is_called=True):
            raise Obstacle(f"{type(body).__name__} is not transformers' own class")
        self._config = WatchedConfig(body)
        self.spec, twin = self._config.spec, empty_twin(body)
        paths = [layer_path(self.spec, index) for index in range(len(self.spec.blocks))]
        try:
            layers = [body.get_submodule(path) for path in paths]
        except AttributeError as error:
            raise Obstacle(str(error)) from None
        super().__init__(body)
        self._layers = [
            LayerForward(layer, twin.get_submodule(paths[index]), self.spec, index)
            for index, layer in enumerate(layers)
        ]
        self._buffers, self._is_int8, self._told = Buffers(), is_int8, set[str]()
        self._is_padding_read = False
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
        """For a call with that input, or an Obstacle if no kernel may run on it."""
        if torch.compiler.is_compiling() or is_traced(input):
            raise Obstacle("it is being compiled or traced")
        return Workspace(self._kernels_for(input.device), self._buffers, self._is_int8)

    def tell_once(self, obstacle: Obstacle) -> None:
        if str(obstacle) not in self._told and not torch.compiler.is_compiling():
            self._told.add(str(obstacle))
            tell(obstacle)

    def __call__(self, *args: Any, **options: Any) -> Any:
        given = self.by_name(args, options)
        source = given.get("input_ids", given.get("inputs_embeds"))
        if not (self.is_on and isinstance(source, Tensor)):
            return self.host(*args, **options)
        if torch.compiler.is_compiling() or _STEPS_ASIDE.get():
            return self.host(*args, **options)
        try:
            work = self.workspace(source)
            self._check_arguments(given)
            layers, tokens = self._parts(), pack(self.spec, given, self._host_caches(given))
            if tokens.has_padding:
                self._check_padding(given["attention_mask"])
            positions, ropes = self._ropes(tokens)
            hidden = embed(self.module, self._module("words"), self._buffers, tokens, given)
            if (multiplier := getattr(self.module, "embedding_multiplier", 1)) != 1:
                hidden = hidden * multiplier
            inputs = self._layer_inputs(tokens, given, hidden)
        except Obstacle as obstacle:
            self.tell_once(obstacle)
        else:
            read = self._read_rows(tokens)
            rows = self._through_blocks(
                work, layers, tokens, positions, ropes, hidden, inputs, read
            )
            if read is not None:
                tokens = tokens._replace(places=tokens.places[read])
            return self._output(tokens, rows, given)
        return self.host(*args, **options)

    def _read_rows(self, tokens: Tokens) -> Tensor | None:
        """The packed rows that the last block has to work out, or None for all."""
        if (is_read := _READ.get()) is None or is_read.shape != tokens.shape:
            return None
        watched = [self._module("final_norm")] if "final_norm" in self.spec.names else []
        if has_hooks(self.module) or any(has_hooks(m) or has_own_forward(m) for m in watched):
            return None
        rows = is_read.flatten()[tokens.places].nonzero()[:, 0]
        return rows if 0 < len(rows) < len(tokens.places) else None

    def _host_caches(self, given: dict[str, Any]) -> bool:
        """Whether the body's own forward would make a key-value cache."""
        body = self.module
        is_training = body.training and torch.is_grad_enabled()
        if is_training and getattr(body, "gradient_checkpointing", False):
            return False
        return bool(given.get("use_cache", getattr(body.config, "use_cache", False)))

    def _check_padding(self, mask: Tensor) -> None:
        """Its states are zeros, so nothing may read them."""
        if self._is_padding_read:
            raise Obstacle(_PADDING_IS_READ)
        if getattr(self.module, "pooler", None) and not mask[:, 0].all():
            raise Obstacle("its pooler takes a token that attention_mask hides")
        if "final_norm" in self.spec.names:
            norm = self._module("final_norm")
            if has_hooks(norm) or has_own_forward(norm):
                raise Obstacle("its last norm has a hook or a forward that would see padding")

    def _note_gradient(self, tokens: Tokens, grad: Tensor) -> None:
        """Only its gradient shows what a loss from outside the model reads."""
        if (grad.flatten(0, 1).abs().amax(1).index_fill_(0, tokens.places, 0) > 0).any():
            self._is_padding_read = True
            self.tell_once(Obstacle(_PADDING_IS_READ))

    def _check_arguments(self, given: dict[str, Any]) -> None:
        body, config = self.module, self.module.config
        may_cache = self.spec.is_causal and not body.training and config.use_cache
        if self.spec.is_rms and given.get("use_cache", may_cache):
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
        self._config.check(self.module)
        if has_global_hooks():
            raise Obstacle("there is a hook on all modules")
        if has_own_forward(self.module, is_called=True) or self._earlier:
            raise Obstacle(f"a {type(self.module).__name__} has a forward of its own")
        if self.spec.relative and not self.spec.relative.is_disentangled:
            check_unchanged(self._module("distances"))
        owner, _, name = layer_path(self.spec, 0).removesuffix(".0").rpartition(".")
        if owner:
            check_unchanged(attrgetter(owner)(self.module))
        called = list(getattr(self.module.get_submodule(owner), name))
        if [getattr(m, "_checkpoint_wrapped_module", m) for m in called] != [
            f.module for f in self._layers
        ]:
            raise Obstacle("its layers have changed: call fuse again")
        if any(attention.source is not None for attention in self.spec.attentions):
            checkpoint = getattr(called[0], "_gradient_checkpointing_func", None)
            if getattr(checkpoint, "keywords", {}).get("use_reentrant"):
                raise Obstacle("shared keys get no gradient in checkpoints with use_reentrant")
        return [
            (module, forward.parts()) for module, forward in zip(called, self._layers, strict=True)
        ]

    def _ropes(self, tokens: Tokens) -> tuple[Tensor, list[Tensor | None]]:
        """Each token's row in the tables, and each block's table, from the host's own module."""
        positions, rows = tokens.positions.unique(return_inverse=True)
        mixers = (block.sublayers[0] for block in self.spec.blocks)
        turned = [mixer.turned if isinstance(mixer, Attention) else 0 for mixer in mixers]
        if not any(turned):
            return rows.int(), [None] * len(self._layers)
        check_unchanged(rotary := self.module.rotary_emb)
        kinds: list[tuple[str, ...]] = [()] * len(self._layers)
        if "layer_type" in inspect.signature(rotary.forward).parameters:
            kinds = [(kind,) for kind in self.module.config.layer_types]
        tables = {}
        for kind, size in {pair for pair in zip(kinds, turned, strict=True) if pair[1]}:
            cos, sin = rotary(positions.float(), positions[None], *kind)
            is_halved = self.module.config.model_type == "gpt_oss"  # others repeat each angle
            if cos.requires_grad or cos.shape[-1] != (size // 2 if is_halved else size):
                raise Obstacle("its rotary embeddings learn, or are not as wide as a head")
            tables[kind] = torch.cat([cos[0, :, : size // 2], sin[0, :, : size // 2]], 1).float()
        return rows.int(), [
            tables[kind] if size else None for kind, size in zip(kinds, turned, strict=True)
        ]

    def _layer_inputs(self, tokens: Tokens, given: dict[str, Any], hidden: Tensor) -> Tensor | None:
        """Gemma 4's, as [tokens, blocks, size], from the host's own modules."""
        if not self.spec.layer_input_size:
            return None
        if "input_ids" not in given:
            raise Obstacle("its layers' own inputs need input_ids")
        words = self.module.get_per_layer_inputs(tokens.of(given["input_ids"]), hidden[None])
        inputs: Tensor = self.module.project_per_layer_inputs(hidden[None], words)
        return inputs[0]

    def _through_blocks(
        self,
        work: Workspace,
        layers: list[tuple[nn.Module, Parts]],
        tokens: Tokens,
        positions: Tensor,
        ropes: list[Tensor | None],
        hidden: Tensor,
        layer_inputs: Tensor | None,
        read: Tensor | None,
    ) -> Tensor:
        dtype = hidden.dtype
        distances, buckets = self._distances(int(np.diff(tokens.starts).max()))
        more = [] if distances is None else [distances]
        shared: dict[int, tuple[Tensor, Tensor]] = {}
        for index, ((module, parts), forward) in enumerate(zip(layers, self._layers, strict=True)):
            block, rope = self.spec.blocks[index], ropes[index]
            # A rank is not to hold a whole copy of what it shards.
            may_keep = not (is_sharded(forward.module) or is_sharded(self.module))
            call = Call(work, Sequences(tokens.starts, positions, rope, buckets), parts, may_keep)
            if forward is self._layers[-1]:
                call.read = read
            if not block.is_plain:
                angles = {} if rope is None else {block.attention.rope: rope[positions]}
                call.tokens = sublayers.Tokens(
                    tokens.starts, tokens.positions, angles, None, shared
                )
            if layer_inputs is not None:
                more = [layer_inputs[:, index]]
            hidden = module(hidden, *more, bitlean_call=call)
        return hidden.to(dtype)

    def _output(self, tokens: Tokens, rows: Tensor, given: dict[str, Any]) -> Any:
        """What the host returns, from the rows of the last block."""
        from transformers import modeling_outputs

        body = self.module
        norm = self._module("final_norm") if "final_norm" in self.spec.names else nn.Identity()
        if tokens.has_padding:
            states = tokens.padded(norm(rows))
            if states.requires_grad:
                states.register_hook(partial(self._note_gradient, tokens))
        else:
            states = norm(tokens.padded(rows))
        output: Any
        if self.spec.is_rms:
            output = modeling_outputs.BaseModelOutputWithPast(last_hidden_state=states)
            output.router_logits = output.shared_kv_states = None  # which some heads pass on
        elif hasattr(body, "pooler"):
            pooled = body.pooler and body.pooler(states)
            output = modeling_outputs.BaseModelOutputWithPoolingAndCrossAttentions(states, pooled)
        else:
            output = modeling_outputs.BaseModelOutput(states)
        return output if given.get("return_dict", body.config.return_dict) else output.to_tuple()

    def _module(self, name: str) -> Any:
        return attrgetter(str(self.spec.names[name]))(self.module)

    def _distances(self, longest: int) -> tuple[Tensor | None, Tensor | None]:
        """For the distances that occur: each head's bias, or the table's rows and buckets."""
        if not (relative := self.spec.relative):
            return None, None
        buckets = torch.tensor(
            relative.buckets[relative.reach - longest + 1 : relative.reach + longest], device="cpu"
        )
        if not relative.is_disentangled:
            return self._module("distances")(buckets).T, None
        first, last = int(buckets.min()), int(buckets.max())
        rows = self._module("distance_norm")(self._module("distances").weight)
        return rows[first : last + 1], (buckets - first).int()
