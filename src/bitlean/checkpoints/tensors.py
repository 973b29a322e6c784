"""A checkpoint's tensors by their keys, each read only when it is asked for."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from bitlean.checkpoints.safetensors_file import SafetensorsFile
from bitlean.errors import CheckpointError, blaming
from bitlean.files.json_files import optional_json, read_json
from bitlean.files.mapping import Identity
from bitlean.formats.floats import FLOAT_DTYPES
from bitlean.formats.quantized import Weight, from_arrays
from bitlean.formats.schemes import layout_from_record
from bitlean.formats.stored_keys import companions, quantized_keys, read_record
from bitlean.torch_edge import torch_side


class MissingTensorError(CheckpointError):
    """Or it has another shape than the config calls for."""


class LazyTensor(NamedTuple):
    """Reading it gives an array, which may be a view of its file, or a quantized matrix."""

    read: Callable[[], Weight]
    shape: tuple[int, ...]
    kind: str  # a dtype's name, or a scheme's
    file: Identity
    is_quantized: bool = False


Tensors = dict[str, LazyTensor]


def find_tensor(tensors: Tensors, keys: list[str], shape: tuple[int, ...]) -> LazyTensor:
    """The first of `keys` that is there, which must be floats of that shape or stand for them."""
    key = next((key for key in keys if key in tensors), None)
    if key is None:
        file = next((tensor.file.path for tensor in tensors.values()), "the checkpoint")
        problem = f"{file} lacks {keys[0]}, which config.json calls for"
    elif (found := tensors[key]).shape == shape and (
        found.is_quantized or found.kind in FLOAT_DTYPES
    ):
        return found
    else:
        problem = (
            f"{found.file.path} has {key} as {found.shape} of {found.kind}, "
            f"where config.json calls for {shape} floats"
        )
    raise MissingTensorError(f"{problem}: fetch or export the model again")


def read_safetensors(paths: Iterable[Path]) -> Tensors:
    """The parts of a quantized weight, which may lie in two files, become one tensor."""
    tensors: Tensors = {}
    aliases: dict[str, str] = {}
    for file in map(SafetensorsFile, paths):
        aliases |= file.aliases
        for key, (dtype, shape, *_) in file.stored.items():
            tensors[key] = LazyTensor(partial(file.array, key), shape, dtype, file.mapped.identity)
    for key in quantized_keys(tensors):
        parts = {name: tensors.pop(name) for name in (key, *companions(key)) if name in tensors}
        tensors[key] = _assembled(key, parts)
    return tensors | {alias: tensors[key] for alias, key in aliases.items() if key in tensors}


def _assembled(key: str, parts: Tensors) -> LazyTensor:
    file = next(iter(parts.values())).file

    def read() -> Weight:
        arrays: dict[str, Any] = {name: part.read() for name, part in parts.items()}
        with blaming(file.path, key):
            if f"{key}_layout" in arrays:
                return from_arrays(key, arrays)
            weight: Weight = torch_side("a model of bitsandbytes").from_bitsandbytes(key, arrays)
            return weight

    if f"{key}_layout" not in parts:  # bitsandbytes' shape is known only once it is read
        whole: Any = read()
        return LazyTensor(read, whole.shape, whole.layout.scheme, file, is_quantized=True)
    with blaming(file.path, key):
        data: Any = parts[f"{key}_layout"].read()
        record = read_record(data)
        record.pop("transposed", None)
        layout = layout_from_record(record)
    return LazyTensor(read, (layout.rows, layout.columns), layout.scheme, file, is_quantized=True)


def weight_files(folder: Path, own_name: str | None = None) -> list[Path]:
    """The file of that name if there is one, else those of a transformers checkpoint."""
    if own_name and (folder / own_name).is_file():
        return [folder / own_name]
    chosen = optional_json(folder / "config.json").get("transformers_weights")
    if chosen and not (Path(str(chosen)).name == chosen and (folder / chosen).is_file()):
        raise CheckpointError(
            f"the transformers_weights of {folder / 'config.json'}, {chosen!r}, is no file beside "
            "it: mend it, or fetch the model again"
        )
    if (path := folder / (chosen or "model.safetensors")).is_file() and path.suffix != ".json":
        return [path]
    index = folder / (chosen or "model.safetensors.index.json")
    if not index.is_file():
        _check_is_no_adapter(folder)
        raise FileNotFoundError(
            f"{folder} has no {f'{own_name} or ' if own_name else ''}model.safetensors: check the "
            "path. Pickled weights (.bin, .pt) are not read; save them as safetensors"
        )
    shards = read_json(index).get("weight_map")
    with blaming(index):
        names: list[Any] = list(shards.values()) if isinstance(shards, dict) else [None]
        if not all(isinstance(name, str) and Path(name).name == name for name in names):
            raise ValueError("its weight_map should name files of the same folder")
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise ValueError(f"its shard {missing[0]} is missing")
    return [folder / name for name in sorted(set(names))]


def _check_is_no_adapter(folder: Path) -> None:
    if any((folder / sub / "adapter_config.json").is_file() for sub in ("", "adapter")):
        has_merged = folder.name == "adapter" and (folder.parent / "config.json").is_file()
        remedy = "load it with PEFT, and save what bitlean.lora.merge returns"
        if has_merged:
            remedy = f"give {folder.parent}, which has the merged model, or {remedy}"
        raise FileNotFoundError(f"{folder} holds an adapter, and no whole model: {remedy}")
