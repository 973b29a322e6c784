"""Writing a float checkpoint in TensorRT-LLM's layout."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

from bitlean.checkpoints.encoder_folder import SavedEncoder, rank_file
from bitlean.checkpoints.opening import config_path
from bitlean.checkpoints.safetensors_file import write_arrays
from bitlean.checkpoints.source import Source
from bitlean.checkpoints.stored_names import rank_key
from bitlean.engine.floats import floats_of
from bitlean.files.hub import side_files
from bitlean.files.json_files import read_json
from bitlean.files.new_folder import copy_files, new_model_folder
from bitlean.formats.floats import Array, converted, is_finite
from bitlean.models.config import TASKS
from bitlean.models.layout import entries_of
from bitlean.models.spec import ModelSpec
from bitlean.tensorrt_llm.config import BERTConfig, config_of, is_bert
from bitlean.tensorrt_llm.mapping import Mapping
from bitlean.text.tokenizer import Tokenizer

# What Encoder needs beyond TensorRT-LLM's fields, which allows any others.
_CARRIED = (
    "id2label",
    "problem_type",
    "sentence_transformers",
    "sbert_ce_default_activation_function",
)


def export(source: Source, target: Path, ranks: int, dtype: str | None = None) -> None:
    spec = source.spec
    spec = replace(spec, head=None) if spec.head and spec.head.kind == "lm" else spec
    config = _exported_config(source, spec, ranks, dtype)
    with new_model_folder(target) as folder:
        for rank in range(ranks):
            tensors: dict[str, Array] = {}
            for entry in entries_of(spec):
                shard = converted(entry.shard(floats_of(source, entry), rank, ranks), config.dtype)
                if not is_finite(shard):
                    raise ValueError(
                        f"{rank_key(spec, entry)} is not finite in {config.dtype}: try float32"
                    )
                tensors[rank_key(spec, entry)] = shard
            write_arrays(folder / rank_file(rank), tensors)
        (folder / "config.json").write_text(json.dumps(config.to_dict(), indent=2), "utf-8")
        # transformers could not build a tokenizer from a vocabulary beside this config.
        if tokenizer := Tokenizer.find(source.path):
            tokenizer.save(folder)
        copy_files(side_files(source.path), source.path, folder)


def _exported_config(source: Source, spec: ModelSpec, ranks: int, dtype: str | None) -> BERTConfig:
    config, head = (
        config_of(read_json(config_path(source.path)), source.spec),
        spec.head and spec.head.kind,
    )
    if not is_bert(config):
        raise ValueError(
            f"this layout holds BERT and RoBERTa, not {config.architecture}: use --layout encoder"
        )
    if isinstance(source, SavedEncoder) and source.scheme:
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
        name: source.config[name] for name in _CARRIED if name in source.config
    }
    values |= {
        "architecture": ("Roberta" if config.is_roberta else "Bert") + ending,
        "dtype": dtype or config.dtype,
        "mapping": mapping,
    }
    return BERTConfig.from_dict(values)
