"""What a GGUF file calls a model's tensors, and in which order it has their rows."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from bitlean.formats.floats import Array
from bitlean.models.layout import Entry, entries_of
from bitlean.models.spec import BlockSpec, ModelSpec
from bitlean.models.sublayers import DeltaNet, Experts

# Of each piece, before the entry's kind.
_NAMES = {
    "words": "token_embd",
    "final_norm": "output_norm",
    "lm_head": "output",
    "layer_words": "per_layer_token_embd",
    "layer_projection": "per_layer_model_proj",
    "layer_norm": "per_layer_proj_norm",
    **dict.fromkeys(("attention_input", "convolution_input", "delta_input"), "attn_norm"),
    "qkv": "attn_q attn_k attn_v",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "sinks": "attn_sinks",
    "out": "attn_output",
    "attention_output": "post_attention_norm",
    "convolution_in": "shortconv.in_proj",
    "taps": "shortconv.conv",
    "convolution_out": "shortconv.out_proj",
    "mlp_input": "ffn_norm",
    "up": "ffn_gate ffn_up",
    "down": "ffn_down",
    "mlp_output": "post_ffw_norm",
    "router": "ffn_gate_inp",
    **{f"experts_{name}": f"ffn_{name}_exps" for name in ("gate", "up", "down")},
    "shared_gate": "ffn_gate_inp_shexp",
    "shared_output": "post_ffw_norm_1",
    "experts_input": "pre_ffw_norm_2",
    "experts_output": "post_ffw_norm_2",
    "layer_gate": "inp_gate",
    "layer_out": "proj",
    "layer_output": "post_norm",
    "block_scale": "layer_output_scale",
    "delta_in": "attn_qkv attn_gate",
    "delta_gates": "ssm_beta ssm_alpha",
    "delta_norm": "ssm_norm",
    "delta_out": "ssm_out",
}
_WHOLE_NAMES = {
    "choice_bias": "exp_probs_b.bias",
    "router_gain": "ffn_gate_inp.scale",
    "expert_scales": "ffn_down_exps.scale",
    "decay_logs": "ssm_a",
    "step_bias": "ssm_dt.bias",
}
_QWEN35 = {"mlp_input": "post_attention_norm", "taps": "ssm_conv1d"}
_OWN_NAMES = {
    "phi3": {"qkv": "attn_qkv", "up": "ffn_up"},
    "lfm2": {"final_norm": "token_embd_norm"},
    "lfm2moe": {"final_norm": "token_embd_norm"},
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "gpt-oss": {"mlp_input": "post_attention_norm"},
}
_SHARED_MLP = {"up": "ffn_gate_shexp ffn_up_shexp", "down": "ffn_down_shexp"}
# In these, RoPE turns neighbours.
_INTERLEAVING = ("llama", "granite", "granitemoe", "smollm3", "mistral3")


class Piece(NamedTuple):
    """One tensor of the file: some rows of an entry."""

    name: str
    entry: Entry
    rows: slice
    shape: tuple[int, ...]  # in the file
    order: Array | None = None  # for each of the file's rows, its number among `rows`
    head_order: Array | None = None  # the same for equal runs of columns

    @property
    def is_negated_exponential(self) -> bool:
        return self.entry.module.name.endswith("decay_logs")


def pieces_of(spec: ModelSpec, architecture: str) -> Iterator[list[Piece]]:
    """Those of each entry."""
    for entry in entries_of(spec):
        *path, module = entry.module.name.split(".")
        names = _NAMES | _OWN_NAMES.get(architecture, {})
        if not path:
            yield [Piece(f"{names[module]}.{entry.kind}", entry, slice(None), entry.shape)]
            continue
        block = spec.blocks[int(path[1])]
        if isinstance(block.sublayers[1], Experts) and architecture != "gemma4":
            names |= _SHARED_MLP
        if module in _WHOLE_NAMES:
            own = [_WHOLE_NAMES[module]]
        else:
            own = [f"{name}.{entry.kind}" for name in names[module].split()]
        shapes = entry.piece_shapes(len(own))  # which are fewer where a block lacks keys or values
        ends = accumulate(shape[0] for shape in shapes)
        yield [
            _arranged(
                Piece(f"blk.{path[1]}.{name}", entry, slice(end - shape[0], end), shape),
                block,
                architecture,
            )
            for name, shape, end in zip(own, shapes, ends, strict=False)
        ]


def _arranged(piece: Piece, block: BlockSpec, architecture: str) -> Piece:
    (rows, *others), module = piece.shape, piece.entry.module
    mixer, experts = block.sublayers[:2]
    if module.role == "experts" and isinstance(experts, Experts):
        return piece._replace(shape=(experts.count, rows // experts.count, *others))
    if module.name.endswith("shared_gate"):
        return piece._replace(shape=tuple(others))
    if module.role == "taps" and others:
        piece = piece._replace(shape=(rows, others[-1]))
    if architecture in _INTERLEAVING and piece.name.split(".")[2] in ("attn_q", "attn_k"):
        halves = np.arange(rows).reshape(-1, 2, block.attention.head_size // 2)
        return piece._replace(order=halves.swapaxes(1, 2).ravel())
    if isinstance(mixer, DeltaNet) and mixer.value_heads > mixer.key_heads:
        return _with_value_heads_in_turn(piece, mixer)
    return piece


def _with_value_heads_in_turn(piece: Piece, net: DeltaNet) -> Piece:
    """In a file, value head h has key head h % key_heads."""
    heads = np.arange(net.value_heads).reshape(net.key_heads, -1).T.ravel()
    name, rows = piece.entry.module.name.rpartition(".")[2], piece.shape[0]
    if name == "delta_out":
        return piece._replace(head_order=heads)
    if name in ("delta_gates", "decay_logs", "step_bias"):
        return piece._replace(order=heads)
    if name not in ("delta_in", "taps"):
        return piece
    first = rows - net.qkv_sizes[2]  # any queries and keys come before
    values = np.arange(first, rows).reshape(net.value_heads, -1)[heads].ravel()
    return piece._replace(order=np.concatenate([np.arange(first), values]))
