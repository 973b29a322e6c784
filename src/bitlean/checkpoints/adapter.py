"""A LoRA adapter of PEFT: merged into each weight as that is read, or kept beside it."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bitlean.checkpoints.decoding import as_array
from bitlean.checkpoints.source import Source, keys_for
from bitlean.checkpoints.tensors import LazyTensor, Tensors, read_safetensors
from bitlean.errors import CheckpointError, naming
from bitlean.files.json_files import read_json
from bitlean.files.mapping import Identity
from bitlean.formats.floats import Floats, is_finite
from bitlean.models.layout import entries_of
from bitlean.models.spec import Vocabulary
from bitlean.native.abi import MAX_RANK

CONFIG_FILE, _WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_MERGE_FIRST = "merge it with PEFT and bitlean.lora.merge, and save the model"
# Any other key that is set is refused: PEFT keeps gaining kinds of LoRA that merge otherwise.
KNOWN_SETTINGS = {
    # Followed, here or by whoever opens the base.
    *("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"),
    *("modules_to_save", "ensure_weight_tying", "base_model_name_or_path", "revision"),
    # The names and the shapes of the tensors say the same.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "bias", "task_type", "fan_in_fan_out"),
    # These only matter in training, or beside a key that is refused.
    *("lora_dropout", "inference_mode", "peft_version", "auto_mapping", "runtime_config"),
    *("eva_config", "megatron_core", "qalora_group_size"),
}
# The other ways to start change the base as well.
_PLAIN_STARTS = (None, True, False, "gaussian", "orthogonal", "eva")


class LowRank(NamedTuple):
    """The outputs of a module from `first_row` on gain input @ down.T @ up.T."""

    first_row: int
    down: Floats
    up: Floats  # with the scale


Adapter = dict[str, list[LowRank]]  # by the names of models/layout.py


def _read(folder: Path) -> tuple[dict[str, Any], Tensors]:
    settings = read_json(folder / CONFIG_FILE)
    _check_is_plain(settings, folder)
    if not (path := folder / _WEIGHTS_FILE).is_file():
        raise FileNotFoundError(f"{folder} has no {path.name}, and pickled weights are not read")
    own = {
        key.removeprefix("base_model.model.").replace(".base_layer", ""): tensor
        for key, tensor in read_safetensors([path]).items()
        # With bias="all", PEFT saves a replaced module's bias under these names too.
        if not re.search(r"\.(modules_to_save|original_module)\.", key)
    }
    return settings, own


def unmerged(base: Source, folder: Path) -> Adapter:
    """For an engine whose sequences each choose their own."""
    (settings, own), adapter = _read(folder), Adapter()
    with naming(folder / CONFIG_FILE):
        for entry in entries_of(base.spec):
            if entry.module.role not in ("linear", "exact") or entry.kind != "weight":
                continue
            for choice in keys_for(base.spec, entry):
                first = 0
                for keys, shape in zip(choice, entry.piece_shapes(len(choice)), strict=True):
                    for *pair, scale in _factors(own, keys, shape, settings):
                        down, up = map(_floats, pair)
                        part = LowRank(first, down, up * np.float32(scale))
                        adapter.setdefault(entry.module.name, []).append(part)
                    first += shape[0]
    parts = [part for some in adapter.values() for part in some]
    if not all(is_finite(part.down) and is_finite(part.up) for part in parts):
        raise CheckpointError(f"{folder} has NaN or infinity: train or fetch it again")
    if own or any(len(part.down) > MAX_RANK for part in parts):
        cause = f"it has {min(own)}" if own else f"its rank is over {MAX_RANK}"
        raise NotImplementedError(
            f"{folder} cannot run beside its base, since {cause}: load it as a model of its own"
        )
    return adapter


def with_adapter(base: Source, folder: Path) -> Source:
    identity = Identity.of(folder / CONFIG_FILE)
    settings, own = _read(folder)
    files = [*base.files(), identity, *{tensor.file for tensor in own.values()}]
    with naming(folder / CONFIG_FILE):
        source = replace(base, tensors=dict(base.tensors), other_files=files)
        _replace_tables(source, own, settings)
        for entry in entries_of(source.spec):
            for keys in (keys for choice in keys_for(source.spec, entry) for keys in choice):
                _adapt(source.tensors, own, keys, settings)
    # A bare model's pooler is never run.
    if left := [key for key in own if source.spec.head or "pooler." not in key]:
        raise NotImplementedError(
            f"the base of {folder} has no place for {min(left)}: {_MERGE_FIRST}"
        )
    return source


def _check_is_plain(settings: dict[str, Any], folder: Path) -> None:
    others = [key for key, value in settings.items() if value and key not in KNOWN_SETTINGS]
    if settings.get("init_lora_weights") not in _PLAIN_STARTS:
        others.insert(0, "init_lora_weights")
    if settings.get("peft_type") != "LORA":
        others.insert(0, str(settings.get("peft_type")))
    if others:
        raise NotImplementedError(
            f"{folder} is no plain LoRA adapter ({others[0]}): {_MERGE_FIRST}"
        )


def _replace_tables(source: Source, own: Tensors, settings: dict[str, Any]) -> None:
    """The adapter may have a table of words of its own, which may have grown."""
    words, *_ = entries_of(source.spec)
    keys = keys_for(source.spec, words)[0][0]
    (original,), key = source.find(words), next((key for key in keys if key in own), None)
    if key and own[key].shape[1:] == original.shape[1:] and own[key].shape != original.shape:
        source.config = source.config | {"vocab_size": own[key].shape[0]}
        source.spec = replace(source.spec, vocabulary=own[key].shape[0])
    last = source.spec.head.steps[-1] if source.spec.head else None
    if not (isinstance(last, Vocabulary) and last.is_tied):
        return
    # PEFT trains a copy of what is in modules_to_save, so a tied head keeps the base's table.
    is_copy = any(
        f"{key}".endswith(f"{name}.weight") for name in settings.get("modules_to_save") or ()
    )
    table = (
        original
        if key is None or (is_copy and not settings.get("ensure_weight_tying"))
        else own[key]
    )
    source.tensors[f"{last.name}.weight"] = (
        source.tensors.get(f"{last.name}.weight", table) if table is original else table
    )


def _adapt(tensors: Tensors, own: Tensors, keys: list[str], settings: dict[str, Any]) -> None:
    """Move what `own` has for one weight into `tensors`. Each may have it under any of `keys`."""
    key = next((key for key in keys if key in tensors), keys[0])
    for theirs in keys:
        if theirs in own:
            tensors[key] = own.pop(theirs)
    if key in tensors:
        for down, up, scale in _factors(own, keys, (weight := tensors[key]).shape, settings):
            merge = partial(_merged, weight, down, up, scale)
            tensors[key] = LazyTensor(merge, weight.shape, "float32", weight.file)


def _factors(
    own: Tensors, keys: list[str], shape: tuple[int, ...], settings: dict[str, Any]
) -> Iterator[tuple[LazyTensor, LazyTensor, float]]:
    """Take those of a weight out of `own`: down, up and their scale."""
    for module in (k.removesuffix(".weight") for k in keys if k.endswith(".weight")):
        factors = [f"{module}.lora_{name}.weight" for name in "AB"]
        if not all(name in own for name in factors):
            continue
        down, up = map(own.pop, factors)
        rank = down.shape[0] if len(down.shape) == 2 else 0
        if not rank or (up.shape, down.shape[1:]) != ((shape[0], rank), shape[1:]):
            raise CheckpointError(
                f"{up.file.path} does not fit {module} of its base: check the base's name"
            )
        yield down, up, _scale(module, rank, settings)


def _scale(module: str, rank: int, settings: dict[str, Any]) -> float:
    alphas = (settings.get("alpha_pattern") or {}).items()
    matching = (alpha for name, alpha in alphas if re.match(rf"(.*\.)?({name})$", module))
    alpha = float(next(matching, settings["lora_alpha"]))
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _floats(tensor: LazyTensor) -> Floats:
    return as_array(tensor.read()).astype(np.float32)


def _merged(weight: LazyTensor, down: LazyTensor, up: LazyTensor, scale: float) -> Floats:
    merged: Floats = (_floats(up) * np.float32(scale)) @ _floats(down)
    merged += as_array(weight.read()).astype(np.float32, copy=False)
    return merged
