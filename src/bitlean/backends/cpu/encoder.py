"""The encoder on the native kernels: one call for a whole forward pass."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitlean.backends.cpu.library import DTYPES, OUT_OF_MEMORY, Library, check_status
from bitlean.backends.cpu.linear import ROWS
from bitlean.backends.cpu.panels import PackedWeight
from bitlean.backends.encoder import (
    ACTIVATIONS,
    EMBEDDING_NORM,
    LINEARS,
    NORMS,
    POOLINGS,
    TABLES,
    Architecture,
    Batch,
    Floats,
    Weight,
)

_SumOverRanks = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(ctypes.c_float), ctypes.c_int64)
_BATCH = struct.Struct("4PqPqqP")  # as in api.h


class NativeEngine:
    """Empties `weights` as it packs them, so that memory never holds both."""

    def __init__(
        self,
        architecture: Architecture,
        weights: dict[str, Weight],
        library: Library,
        instruction_set: str,
    ) -> None:
        self._architecture, self._library, self._instruction_set = (
            architecture,
            library,
            instruction_set,
        )
        self._panel_width = library.functions.bitlean_panel_width(self._runtime())
        self._floats: dict[str, Tensor] = {}
        self._packed: dict[str, PackedWeight] = {}
        while weights:
            name, weight = weights.popitem()
            if isinstance(weight, Tensor) and (weight.ndim == 1 or name.startswith(TABLES)):
                dtype = (
                    weight.dtype if weight.ndim > 1 and weight.dtype in DTYPES else torch.float32
                )
                self._floats[name] = weight.to(dtype, copy=True).contiguous()
            else:
                self._packed[name] = PackedWeight(weight, self._panel_width)

        self._failure: BaseException | None = None
        self._callback = _SumOverRanks(self._sum) if architecture.sum_over_ranks else None
        layers = b"".join(map(self._describe_layer, range(architecture.layers)))
        self._layers = ctypes.create_string_buffer(layers)
        self._description = self._describe()
        # A call takes one and puts it back, so calls from several threads never share.
        self._workspaces: list[NDArray[np.uint8]] = []

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Encoder cannot be pickled or copied: load it in each process")

    def _address(self, name: str) -> bytes:
        return struct.pack("P", self._floats[name].data_ptr())

    def _describe_norm(self, name: str) -> bytes:
        return self._address(f"{name}.weight") + self._address(f"{name}.bias")

    def _describe_layer(self, index: int) -> bytes:
        names = [f"layers.{index}.{name}" for name in LINEARS]
        linears = [
            self._packed[f"{n}.weight"].description + self._address(f"{n}.bias") for n in names
        ]
        return b"".join(linears + [self._describe_norm(f"layers.{index}.{n}") for n in NORMS])

    def _describe(self) -> bytes:
        hidden, heads, head_size, layers, activation, epsilon, rank, _ = self._architecture
        tables = [self._floats[f"{name}.weight"] for name in TABLES]
        callback = ctypes.cast(self._callback, ctypes.c_void_p).value if self._callback else 0
        return b"".join(
            [
                struct.pack(
                    "4qd", hidden, heads, head_size, ACTIVATIONS.index(activation), epsilon
                ),
                *(ROWS.pack(table.data_ptr(), DTYPES[table.dtype], len(table)) for table in tables),
                self._describe_norm(EMBEDDING_NORM),
                struct.pack("PqqP", ctypes.addressof(self._layers), layers, rank, callback),
            ]
        )

    def _runtime(self) -> bytes:
        return self._library.runtime(self._instruction_set, torch.get_num_threads())

    def _sum(self, values: Any, count: int) -> int:
        assert self._architecture.sum_over_ranks
        try:
            self._architecture.sum_over_ranks(
                torch.from_numpy(np.ctypeslib.as_array(values, (count,)))
            )
        except BaseException as error:  # none can cross native code, so `run` raises it
            self._failure = error
            return 1
        return 0

    def run(self, batch: Batch, poolings: tuple[str, ...] = (), unpooled: int = 0) -> Floats:
        count, hidden = len(batch.starts) - 1, self._architecture.hidden
        shape = (count, len(poolings) * hidden) if poolings else (len(batch.words), hidden)
        output = np.empty(shape, np.float32)
        numbers = np.array([POOLINGS.index(name) for name in poolings], np.int32)
        arrays = [array.ctypes.data for array in batch]
        packed = _BATCH.pack(
            *arrays, count, numbers.ctypes.data, len(numbers), unpooled, output.ctypes.data
        )
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = np.empty(0, np.uint8)
        runtime, size = self._runtime(), ctypes.c_int64(len(workspace))

        def encode() -> Any:
            return self._library.functions.bitlean_encode(
                runtime, self._description, packed, workspace.ctypes.data, ctypes.byref(size)
            )

        if (status := encode()) == OUT_OF_MEMORY:
            workspace = np.empty(size.value, np.uint8)
            status = encode()
        self._workspaces.append(workspace)
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        check_status(status)
        return output

    def float_layer(self, weight: Tensor, bias: Tensor | None) -> Callable[[Floats], Floats]:
        packed, (outputs, inputs) = PackedWeight(weight, self._panel_width), weight.shape
        offsets = np.zeros(outputs, np.float32) if bias is None else bias.float().numpy().copy()

        def apply(rows: Floats) -> Floats:
            rows = np.ascontiguousarray(rows, np.float32).reshape(len(rows), inputs)
            output = np.empty((len(rows), outputs), np.float32)
            input = ROWS.pack(rows.ctypes.data, DTYPES[torch.float32], len(rows))
            check_status(
                self._library.functions.bitlean_linear(
                    self._runtime(),
                    packed.description,
                    input,
                    offsets.ctypes.data,
                    output.ctypes.data,
                )
            )
            return output

        return apply

    def weights(self) -> dict[str, Weight]:
        return {**self._floats, **{name: weight.unpack() for name, weight in self._packed.items()}}
