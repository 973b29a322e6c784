"""The LoRA adapter of a fine-tune."""

import json
from pathlib import Path
from typing import Any

import peft
from safetensors.torch import load_file
from transformers import GenerationConfig

from bitlean.convert.selection import heads_of
from bitlean.convert.sites import sites_of
from bitlean.files.atomic import writing
from bitlean.files.new_folder import ADAPTER_FOLDER
from bitlean.training.new_head import pooling_modules
from bitlean.training.pretrained import Pretrained

_WITH_LABELS = ("SEQ_CLS", "TOKEN_CLS")
_WEIGHTS = "adapter_model.safetensors"


def with_adapter(pretrained: Pretrained, peft_type: str, rank: int) -> Any:
    """Every linear layer of the body gets one. What starts at random is trained whole."""
    model = pretrained.model
    whole = {key.rpartition(".")[0] for key in pretrained.fresh}
    heads = heads_of(model)
    if peft_type in _WITH_LABELS:
        whole |= {site.key.rpartition(".")[0] for site in sites_of(model) if site.module in heads}
    options: dict[str, Any] = {}
    if pretrained.added_rows:
        table, output = model.get_input_embeddings(), model.get_output_embeddings()
        whole |= {name for name, module in model.named_modules() if module in (table, output)}
        options["ensure_weight_tying"] = output is not None and output.weight is table.weight
    # PEFT wraps these two by itself, and cannot wrap their parts as well.
    whole = {name for name in whole if name.partition(".")[0] not in ("classifier", "score")}
    layers = [s for s in sites_of(model) if s.is_linear and s.name == "weight"]
    left_out = {*heads, *pooling_modules(model)}
    targets = [s for s in layers if s.module not in left_out and s.label not in whole]
    config = peft.LoraConfig(
        task_type=peft_type,
        r=rank,
        lora_alpha=2 * rank,
        target_modules=[site.label for site in targets],
        modules_to_save=sorted(whole) or None,
        fan_in_fan_out=all(site.transposed for site in targets),
        **options,
    )
    return peft.get_peft_model(model, config)


def save_weights(model: Any, folder: Path) -> None:
    with writing(folder / _WEIGHTS):
        model.save_pretrained(folder, save_embedding_layers=False)  # or PEFT would ask the hub
    (folder / "README.md").unlink(missing_ok=True)  # an empty form


def load_weights(model: Any, folder: Path) -> None:
    loading: Any = peft.set_peft_model_state_dict(model, load_file(folder / _WEIGHTS))
    if loading.unexpected_keys:
        raise ValueError(f"the model has no {loading.unexpected_keys[0]}")


def save_adapter(model: Any, pretrained: Pretrained, peft_type: str, target: Path) -> None:
    """PEFT keeps no config of the base, so what the fine-tune changed in it goes beside."""
    save_weights(model, folder := target / ADAPTER_FOLDER)
    if pretrained.added_rows:  # by this, AutoPeftModel knows to grow the table
        with writing(folder / "tokenizer.json"):
            pretrained.tokenizer.save_pretrained(folder)
    if peft_type in _WITH_LABELS:
        keys = ("id2label", "label2id", "pad_token_id", "problem_type")
        labels = {key: getattr(model.config, key) for key in keys}
        with writing(path := folder / "labels.json"):
            path.write_text(json.dumps(labels, indent=2) + "\n")
    elif peft_type == "CAUSAL_LM":
        with writing(target / "generation_config.json"):
            pretrained.model.generation_config.save_pretrained(target)


def load_adapter(base: Any, target: Path) -> Any:
    """The counterpart of `save_adapter`."""
    if (target / "generation_config.json").exists():
        base.generation_config = GenerationConfig.from_pretrained(target)
    return peft.PeftModel.from_pretrained(base, str(target / ADAPTER_FOLDER), torch_device="cpu")
