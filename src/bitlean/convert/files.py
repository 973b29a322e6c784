"""Safetensors files as torch's tensors, with errors that name them."""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from bitlean.checkpoints.safetensors_file import SafetensorsFile, record_of, write_file
from bitlean.errors import blaming
from bitlean.formats.stored_keys import companions, quantized_keys
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.nn.weight_state import from_tensors


class Checkpoint:
    """The tensors of some files, mapped into memory, with each quantized weight as one tensor."""

    def __init__(self, paths: Iterable[Path | str]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.files: dict[str, Path | str] = {}
        aliases: dict[str, str] = {}
        for path in paths:
            file = SafetensorsFile(Path(path), writable=True)
            self.tensors |= {key: _tensor(file, key) for key in file.stored}
            self.files |= dict.fromkeys(file.stored, path)
            aliases |= file.aliases
        for key in quantized_keys(self.tensors):
            self._assemble(key)
        for alias, key in aliases.items():
            if key in self.tensors:
                self.tensors[alias], self.files[alias] = self.tensors[key], self.files[key]

    def _assemble(self, key: str) -> None:
        path = next(self.files[name] for name in (key, *companions(key)) if name in self.files)
        with blaming(path, key):
            self.tensors[key] = from_tensors(self.tensors, key, torch.float32, transposed=False)
        for companion in companions(key):
            self.tensors.pop(companion, None)

    def is_quantized(self) -> bool:
        return any(isinstance(tensor, QuantizedWeight) for tensor in self.tensors.values())


def _tensor(file: SafetensorsFile, key: str) -> Tensor:
    name, shape, offset, size = file.stored[key]
    dtype = getattr(torch, name)
    if not size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    data = file.bytes_of(key)
    is_aligned = offset % dtype.itemsize == 0
    return torch.from_numpy(data if is_aligned else data.copy()).view(dtype).view(shape)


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
    record = record_of(checksums, aliases)
    write_file(path, lambda name, metadata: save_file(unique, name, metadata), record)
