"""Each family that the engine runs, at a toy size, with every parameter random."""

import torch
import transformers

from tests.tiny_models import WORDS, save_tiny_model

SIZES = {
    "vocab_size": 4 + len(WORDS),
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 620,
    "pad_token_id": 1,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
ENCODER = {"intermediate_size": 128}
DECODER = ENCODER | {"num_attention_heads": 4, "num_key_value_heads": 2}
WINDOWED = {"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = DECODER | WINDOWED | {"head_dim": 32, "query_pre_attn_scalar": 20, "num_key_value_heads": 1}
DEBERTA_V3 = {
    "relative_attention": True,
    "share_att_key": True,
    "position_buckets": 24,
    "norm_rel_ebd": "layer_norm",
    "pos_att_type": "p2c|c2p",
    "position_biased_input": False,
}
FAMILIES = {
    "bert": ENCODER,
    "roberta": ENCODER,
    "distilbert": {"hidden_dim": 128},
    "mpnet": ENCODER,
    "modernbert": ENCODER | {"local_attention": 16, "cls_token_id": 2, "sep_token_id": 3},
    "deberta-v2": ENCODER | DEBERTA_V3,
    "nomic_bert": ENCODER,
    "llama": DECODER,
    "qwen2": DECODER | WINDOWED | {"use_sliding_window": True},
    "qwen3": DECODER | {"head_dim": 32},
    "gemma3_text": GEMMA,
}
DECODERS = ("llama", "qwen2", "qwen3", "gemma3_text")


def random_model(family, head="", **settings):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | settings)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    for name, param in model.named_parameters():
        is_gain = param.ndim == 1 and name.endswith("weight") and family != "gemma3_text"
        param.data.normal_(float(is_gain), 0.12)
    return model


def save_family(folder, family, head="", **settings):
    model = random_model(family, head, **settings).requires_grad_(False)
    save_tiny_model(folder, model=model)
    return model


def padded(*lengths):
    """Token ids and their mask."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randint(4, 12, mask.shape).masked_fill(~mask, 1), mask.long()
