"""Reading and writing safetensors files, with errors that name them."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from bitlean.convert.atomic import replacing, writing
from bitlean.formats.schemes import FORMAT_VERSION, NewerFormatError, check_version
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.nn.weight_state import companions, from_tensors, quantized_keys

_MAX_JSON_BYTES = 2**26


class CheckpointError(ValueError):
    """A model's file cannot be used."""


@contextmanager
def blaming(path: Path | str, subject: str = "") -> Iterator[None]:
    """Turn the complaints of a reader into an error that names the file."""
    where = f"{path}, {subject}" if subject else path
    try:
        yield
    except CheckpointError:
        raise
    except NewerFormatError as error:
        raise CheckpointError(f"cannot load {where}: {error}") from None
    except (SafetensorError, ValueError, RecursionError) as error:
        raise CheckpointError(
            f"cannot load {where}: {error}. The file is damaged or incomplete: "
            "fetch or write it again"
        ) from None


def read_json(path: Path, kind: type = dict) -> Any:
    with blaming(path):
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_JSON_BYTES >> 20} MiB")
        if not isinstance(content := json.loads(path.read_bytes()), kind):
            raise ValueError(f"it should hold a JSON {'object' if kind is dict else 'array'}")
        return content


def optional_json(path: Path) -> dict[str, Any]:
    return dict(read_json(path)) if path.is_file() else {}


def weight_files(folder: Path, own_name: str | None = None) -> list[Path]:
    """The file of that name if there is one, else those of a transformers checkpoint."""
    for name in filter(None, (own_name, "model.safetensors")):
        if (folder / name).is_file():
            return [folder / name]
    index = folder / "model.safetensors.index.json"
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
        raise FileNotFoundError(
            f"{folder} holds an adapter, and no whole model: "
            + f"give {folder.parent}, which has the merged model, or " * has_merged
            + "load it with PEFT, and save what bitlean.lora.merge returns"
        )


class Checkpoint:
    """The tensors of some files, mapped into memory, with each quantized weight as one tensor."""

    def __init__(self, paths: Iterable[Path | str]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.files: dict[str, Path | str] = {}
        self._aliases: dict[str, str] = {}
        for path in paths:
            with blaming(path):
                self._read(path)
        for key in quantized_keys(self.tensors):
            self._assemble(key)
        for alias, key in self._aliases.items():
            if key in self.tensors:
                self.tensors[alias], self.files[alias] = self.tensors[key], self.files[key]

    def _read(self, path: Path | str) -> None:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            record = json.loads(metadata["bitlean"]) if "bitlean" in metadata else None
            if record is not None:
                check_version(record.get("version") if isinstance(record, dict) else None)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if record is not None:
            checksums, aliases = record.get("crc32"), record.get("aliases")
            if not (isinstance(checksums, dict) and checksums.keys() == tensors.keys()):
                raise ValueError("its list of tensors is wrong")
            if not (isinstance(aliases, dict) and all(str(k) in tensors for k in aliases.values())):
                raise ValueError("its list of tied tensors is wrong")
            for key, tensor in tensors.items():
                if checksums[key] != _checksum(tensor):
                    raise ValueError(f"the checksum of {key} is wrong")
            self._aliases |= aliases
        self.tensors |= tensors
        self.files |= dict.fromkeys(tensors, path)

    def _assemble(self, key: str) -> None:
        path = next(self.files[name] for name in (key, *companions(key)) if name in self.files)
        with blaming(path, key):
            self.tensors[key] = from_tensors(self.tensors, key, torch.float32, transposed=False)
        for companion in companions(key):
            self.tensors.pop(companion, None)

    def is_quantized(self) -> bool:
        return any(isinstance(tensor, QuantizedWeight) for tensor in self.tensors.values())


class _Lazy(Mapping[str, Tensor]):
    def __init__(self, readers: dict[str, Callable[[], Tensor]]) -> None:
        self._readers = readers

    def __getitem__(self, key: str) -> Tensor:
        return self._readers[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


class LazyCheckpoint(Checkpoint):
    """Each tensor is made when it is asked for, and is not kept."""

    def __init__(
        self, readers: dict[str, Callable[[], Tensor]], path: Path, is_quantized: bool
    ) -> None:
        self.tensors = _Lazy(readers)  # type: ignore[assignment]
        self.files, self._is_quantized = dict.fromkeys(readers, path), is_quantized

    def is_quantized(self) -> bool:
        return self._is_quantized


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write with checksums, and tied tensors once. `path` stays as it was unless all goes well."""
    unique: dict[str, Tensor] = {}
    aliases, keys_by_view, storages = {}, dict[Any, str](), set()
    for key, tensor in tensors.items():
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if tensor.numel() and keys_by_view.setdefault(view, key) != key:
            aliases[key] = keys_by_view[view]
            continue
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        # safetensors refuses tensors that overlap.
        unique[key] = tensor.detach().to("cpu", copy=storage in storages).contiguous()
        storages.add(storage)
    checksums = {key: _checksum(tensor) for key, tensor in unique.items()}
    record = {"version": FORMAT_VERSION, "crc32": checksums, "aliases": aliases}

    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as written:
        written.touch()
        mode = written.stat().st_mode  # safetensors makes files that only their owner can read
        try:
            with writing(path):
                save_file(unique, written, {"format": "pt", "bitlean": json.dumps(record)})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        written.chmod(mode)
