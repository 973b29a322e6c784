"""SmolLM2-135M, as each contender loads it."""

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from bitlean.integrations.transformers import BitleanConfig

MODEL = "HuggingFaceTB/SmolLM2-135M"
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def load(config=None, dtype=torch.float32):
    options = {"quantization_config": config} if config else {}
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, **options)


def with_torchao():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_  # which takes memory

    model = load(dtype=torch.bfloat16)
    quantize_(model.model, Int8WeightOnlyConfig())
    return model


CONTENDERS = {
    "bitlean int8": lambda: load(BitleanConfig("int8")),
    "bitlean nf4": lambda: load(BitleanConfig("nf4")),
    "bitlean int8-weight": lambda: load(BitleanConfig("int8-weight")),
    "bitlean fp8": lambda: load(BitleanConfig("fp8")),
    "bitlean int8, with head and table": lambda: load(BitleanConfig(heads=True, embeddings=True)),
    "bitlean int8, bf16": lambda: load(BitleanConfig("int8"), torch.bfloat16),
    "bitlean nf4, bf16": lambda: load(BitleanConfig("nf4"), torch.bfloat16),
    "torch fp32": load,
    "torch bf16": lambda: load(dtype=torch.bfloat16),
    "bitsandbytes int8": lambda: load(BitsAndBytesConfig(load_in_8bit=True)),
    "bitsandbytes int8, no threshold": lambda: load(
        BitsAndBytesConfig(True, llm_int8_threshold=0.0)
    ),
    "bitsandbytes nf4": lambda: load(BitsAndBytesConfig(**NF4)),
    "torchao int8 weights, bf16": with_torchao,
}
