"""SmolLM3: Llama without RoPE in every fourth layer."""

from dataclasses import replace

from bitlean.models import llama
from bitlean.models.config import Config
from bitlean.models.spec import ModelSpec

DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}


def smollm3(config: Config) -> ModelSpec:
    spec = llama.llama(config := Config(DEFAULTS | config.values), theta=2e6)
    count, period = len(spec.blocks), config.size("no_rope_layer_interval", 4)
    # Despite its name, that list has a 1 for each layer with RoPE.
    turns = config.get("no_rope_layers", [(index + 1) % period for index in range(count)])[:count]
    if len(turns) < count:
        raise ValueError(f"no_rope_layers has {len(turns)} entries for {count} layers")
    turned, unturned = spec.blocks[0], spec.blocks[0].with_attention(rope=None)
    spec = replace(spec, blocks=tuple(turned if has_rope else unturned for has_rope in turns))
    usual = [bool(config.get("use_sliding_window")) and not has_rope for has_rope in turns]
    window = config.size("sliding_window", spec.positions)
    return llama.with_windows(spec, window, config.sliding_layers(usual))
