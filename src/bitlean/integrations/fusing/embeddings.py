"""The input of the first block, from the host's own embeddings."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from bitlean.fused.embedding import LookUp
from bitlean.fused.workspace import Buffers
from bitlean.integrations.fusing.inputs import Tokens
from bitlean.integrations.fusing.modules import has_hooks, has_own_forward
from bitlean.integrations.fusing.patching import Obstacle

# They only ask for a gradient.
_CHECKPOINTING_HOOKS = ("transformers.modeling_utils", "peft.peft_model", "peft.utils.other")


def embed(body: Any, table: Any, buffers: Buffers, tokens: Tokens, given: dict[str, Any]) -> Tensor:
    """A row for each token. Padding is left out early only where nothing could tell."""
    around = getattr(body, "embeddings", None)
    if all(map(_takes_each_token_alone, (around or table).modules())):
        return _of_tokens(table, around, buffers, tokens, given)[0]
    whole = _of_batch(body, table, around, given)
    if whole.shape != (*tokens.shape, body.config.hidden_size):
        raise Obstacle(f"its embeddings give a shape of {tuple(whole.shape)}")
    return tokens.of(whole)[0]


def _takes_each_token_alone(module: nn.Module) -> bool:
    if has_hooks(module, harmless=_CHECKPOINTING_HOOKS) or has_own_forward(module):
        return False
    if isinstance(module, nn.Embedding):
        return not (module.max_norm or module.scale_grad_by_freq)
    return True


def _is_plain(table: Any) -> bool:
    is_floats = type(table) is nn.Embedding and type(table.weight) is nn.Parameter
    return is_floats and not (table.sparse or has_hooks(table, harmless=()))


def _of_tokens(
    table: Any, around: Any, buffers: Buffers, tokens: Tokens, given: dict[str, Any]
) -> Tensor:
    words: Tensor
    if "input_ids" not in given:
        words = tokens.of(given["inputs_embeds"])
    elif _is_plain(table):
        words = LookUp.apply(
            buffers, table.weight, tokens.of(given["input_ids"]), table.padding_idx
        )
    else:
        words = table(tokens.of(given["input_ids"]))
    if around is None:
        return words
    positions = tokens.positions[None]
    types = torch.zeros_like(positions)
    if "token_type_ids" in given:
        types = tokens.of(given["token_type_ids"])
    return _call(
        around, input_ids=None, inputs_embeds=words, position_ids=positions, token_type_ids=types
    )


def _of_batch(body: Any, table: Any, around: Any, given: dict[str, Any]) -> Tensor:
    """As the host calls them, so that a hook sees what it sees without `fuse`."""
    ids, words, positions = map(given.get, ("input_ids", "inputs_embeds", "position_ids"))
    rows: Tensor
    if around is None:
        rows = table(ids) if words is None else words
    elif body.config.model_type == "distilbert":
        rows = around(ids, words, positions)
    else:
        rows = _call(
            around,
            input_ids=ids,
            inputs_embeds=words,
            position_ids=positions,
            token_type_ids=given.get("token_type_ids"),
            mask=given.get("attention_mask"),
        )
    return rows


def _call(around: nn.Module, **inputs: Tensor | None) -> Tensor:
    """With those of the inputs that it takes."""
    taken = inspect.signature(type(around).forward).parameters
    rows: Tensor = around(**{name: value for name, value in inputs.items() if name in taken})
    return rows
