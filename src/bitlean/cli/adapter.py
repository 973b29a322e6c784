"""The LoRA adapter of a fine-tune."""

import json
from pathlib import Path
from typing import Any

import peft
from torch import nn

import bitlean
from bitlean.cli.pretrained import Task
from bitlean.convert.new_folder import ADAPTER_FOLDER
from bitlean.convert.selection import heads_of
from bitlean.convert.sites import sites_of


def with_adapter(task: Task, rank: int) -> Any:
    """Every linear layer of the body gets one. What starts at random is trained whole."""
    model = task.pretrained.model
    whole = {key.rpartition(".")[0] for key in task.pretrained.fresh}
    heads = heads_of(model)
    if task.peft_type == "SEQ_CLS":
        whole |= {site.key.rpartition(".")[0] for site in sites_of(model) if site.module in heads}
    # PEFT wraps these two by itself, and cannot wrap their parts as well.
    whole = {name for name in whole if name.partition(".")[0] not in ("classifier", "score")}
    layers = [s for s in sites_of(model) if s.is_linear and s.name == "weight"]
    targets = [s for s in layers if s.module not in heads and s.label not in whole]
    config = peft.LoraConfig(
        task_type=task.peft_type,
        r=rank,
        lora_alpha=2 * rank,
        target_modules=[site.label for site in targets],
        modules_to_save=sorted(whole) or None,
        fan_in_fan_out=all(site.transposed for site in targets),
    )
    return peft.get_peft_model(model, config)


def save_adapter(model: Any, target: Path, merge: bool) -> nn.Module | None:
    """Write the adapter into its folder. Return the merged model, if that is wanted."""
    model.save_pretrained(folder := target / ADAPTER_FOLDER, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty form
    if model.active_peft_config.task_type == "SEQ_CLS":  # PEFT keeps no config of the base
        labels = {
            key: getattr(model.config, key) for key in ("id2label", "label2id", "pad_token_id")
        }
        (folder / "labels.json").write_text(json.dumps(labels, indent=2) + "\n")
    return bitlean.lora.merge(model) if merge else None
