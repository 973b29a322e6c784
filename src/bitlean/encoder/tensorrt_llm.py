"""Writing a float checkpoint in TensorRT-LLM's layout."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

import torch

from bitlean.convert.files import write_tensors
from bitlean.convert.hub import side_files
from bitlean.convert.new_folder import copy_files, new_model_folder
from bitlean.encoder.config import DTYPES, BERTConfig, is_bert
from bitlean.encoder.folders import ModelFolder, rank_file
from bitlean.encoder.mapping import Mapping
from bitlean.encoder.stored_names import rank_key
from bitlean.encoder.tokenizer import Tokenizer
from bitlean.models.config import TASKS
from bitlean.models.layout import entries_of
from bitlean.models.spec import ModelSpec
from bitlean.ops.linear import is_finite

# What Encoder needs beyond TensorRT-LLM's fields, which allows any others.
_CARRIED = (
    "id2label",
    "problem_type",
    "sentence_transformers",
    "sbert_ce_default_activation_function",
)


def export(source: ModelFolder, target: Path, ranks: int, dtype: str | None = None) -> None:
    spec = source.spec
    spec = replace(spec, head=None) if spec.head and spec.head.kind == "lm" else spec
    config = _exported_config(source, spec, ranks, dtype)
    with new_model_folder(target) as folder:
        for rank in range(ranks):
            tensors: dict[str, torch.Tensor] = {}
            for entry in entries_of(spec):
                whole = source.tensor(entry)
                assert whole is not None
                shard = entry.shard(whole, rank, ranks).to(DTYPES[config.dtype])
                if not is_finite(shard):
                    raise ValueError(
                        f"{rank_key(spec, entry)} is not finite in {config.dtype}: try float32"
                    )
                tensors[rank_key(spec, entry)] = shard
            write_tensors(folder / rank_file(rank), tensors)
        (folder / "config.json").write_text(json.dumps(config.to_dict(), indent=2), "utf-8")
        # transformers could not build a tokenizer from a vocabulary beside this config.
        if tokenizer := Tokenizer.find(source.path):
            tokenizer.save(folder)
        copy_files(side_files(source.path), source.path, folder)


def _exported_config(
    source: ModelFolder, spec: ModelSpec, ranks: int, dtype: str | None
) -> BERTConfig:
    config, head = source.config, spec.head and spec.head.kind
    if not is_bert(config):
        raise ValueError(
            f"this layout holds BERT and RoBERTa, not {config.architecture}: use --layout encoder"
        )
    if source.own_scheme:
        raise ValueError(f"{source.path} is quantized: export the float model that it came from")
    if head == "token":
        raise ValueError("TensorRT-LLM has no token classifier: use this model as it is")
    mapping = Mapping(world_size=ranks, tp_size=ranks)
    spec.shard(ranks)
    if config.intermediate_size != 4 * config.hidden_size:
        warnings.warn(
            "TensorRT-LLM builds an MLP of 4 times the hidden size, which this model's is not: "
            "only bitlean will load it",
            stacklevel=3,
        )
    ending = next((ending for ending, name in TASKS.items() if name == head), "Model")
    values = config.to_dict() | {
        name: source.values[name] for name in _CARRIED if name in source.values
    }
    values |= {
        "architecture": ("Roberta" if config.is_roberta else "Bert") + ending,
        "dtype": dtype or config.dtype,
        "mapping": mapping,
    }
    return BERTConfig.from_dict(values)
