"""Qwen2 is Llama with biases on Q, K and V. Qwen3 has a norm on each query and key instead."""

from dataclasses import replace

from bitlean.models.config import Config
from bitlean.models.llama import BLOCK, HEAD_NORMS, llama
from bitlean.models.spec import ModelSpec

DEFAULTS = {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}


def qwen2(config: Config) -> ModelSpec:
    return replace(_with_windows(Config(DEFAULTS | config.values)), biased=("qkv",))


def qwen3(config: Config) -> ModelSpec:
    spec = _with_windows(Config(DEFAULTS | {"head_dim": 128} | config.values | {"mlp_bias": False}))
    return replace(
        spec, blocks=tuple(replace(b, names={**BLOCK, **HEAD_NORMS}) for b in spec.blocks)
    )


def _with_windows(config: Config) -> ModelSpec:
    spec = llama(config)
    if not config.get("use_sliding_window") or config.values.get("sliding_window", 4096) is None:
        return spec
    full, first = spec.blocks[0], config.size("max_window_layers", 28, least=0)
    # A causal window counts the query's own token.
    local = replace(full, window=config.size("sliding_window", 4096) - full.is_causal)
    sliding = config.sliding_layers([index >= first for index in range(len(spec.blocks))])
    return replace(spec, blocks=tuple(local if slides else full for slides in sliding))
