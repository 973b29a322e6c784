"""Refusing a config that claims more than its files hold, before transformers allocates it."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers

from bitlean.checkpoints.tensors import weight_files
from bitlean.errors import UserError
from bitlean.files.json_files import read_json

# Python makes an object for each of these, even on the meta device.
_MAX_COUNTS = {r"layers?$|blocks$": 2**10, r"experts$": 2**12, r"labels$": 2**20}
_ROOM_FOR_HEADS = 2**27  # values that start at random, or that a model works out for itself


def check_sizes(folder: Path) -> None:
    held = sum(file.stat().st_size for file in weight_files(folder))
    path = folder / "config.json"
    _check_counts(path, read_json(path))
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if type(config) not in transformers.MODEL_MAPPING:
        return
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    claimed = sum(tensor.numel() for tensor in chain(model.parameters(), model.buffers()))
    if claimed > 2 * held + _ROOM_FOR_HEADS:  # no scheme has under 4 bits
        raise UserError(
            f"{path} describes {claimed:,} values, and the weights have only {held:,} bytes: mend "
            "it, or fetch the model again"
        )


def _check_counts(path: Path, values: dict[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, dict):
            _check_counts(path, value)
        for pattern, limit in _MAX_COUNTS.items():
            if type(value) is int and value > limit and re.search(pattern, key):
                raise UserError(
                    f"{path} gives {key} as {value:,}, over the limit of {limit:,}: mend it"
                )
