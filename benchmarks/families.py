"""The newer families' models: two with real weights, and the shapes of three more."""

import json
import math

import numpy as np
import torch
import transformers
from ml_dtypes import bfloat16

from benchmarks.llama_cpp import FILES, small
from bitlean.checkpoints.safetensors_file import write_one_by_one
from bitlean.files.hub import SIDE_FILES, WEIGHT_FILES, model_folder

REAL = {
    "granite-4.0-350m": "ibm-granite/granite-4.0-350m",
    "SmolLM3-3B": "HuggingFaceTB/SmolLM3-3B",
}
_LFM2_ATTENDS = (2, 5, 8, 10, 12, 14)
SHAPES = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "LFM2-1.2B": {
        "model_type": "lfm2",
        "hidden_size": 2048,
        "num_hidden_layers": 16,
        "layer_types": ["full_attention" if i in _LFM2_ATTENDS else "conv" for i in range(16)],
    },
    # As many of its 48 as fit in 4 GB.
    "Qwen3-30B-A3B, 10 layers": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 10,
        "head_dim": 128,
        "norm_topk_prob": True,
    },
}


def chosen(arguments, names):
    return [name for name in names if not arguments.only or name.startswith(tuple(arguments.only))]


def file_name(name):
    return name.partition(",")[0]


def folder_of(name):
    if name in REAL:
        return model_folder(REAL[name], SIDE_FILES + WEIGHT_FILES)
    if not (folder := FILES / f"random-{file_name(name)}").exists():
        _save_random(transformers.AutoConfig.for_model(**SHAPES[name]), folder)
    return folder


def _save_random(config, folder):
    """A tensor at a time. Each is a run of the same random numbers, which is far quicker."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    random = np.random.default_rng(0)
    pool = (0.02 * random.standard_normal(2**24 + 1, np.float32)).astype(bfloat16)

    def read(name):
        values = np.resize(np.roll(pool, random.integers(len(pool))), math.prod(shapes[name]))
        is_gain = "norm" in name and (config.model_type != "qwen3_5_text" or "linear" in name)
        return values + bfloat16(1) if is_gain else values

    (unfinished := folder.with_name("unfinished")).mkdir(parents=True, exist_ok=True)
    tensors = {name: ("bfloat16", shape) for name, shape in shapes.items()}
    write_one_by_one(unfinished / "model.safetensors", tensors, read)
    values = config.to_dict() | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    (unfinished / "config.json").write_text(json.dumps(values))
    transformers.AutoTokenizer.from_pretrained(small()).save_pretrained(unfinished)
    unfinished.rename(folder)
