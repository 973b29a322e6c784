"""A block's experts as three matrices, in whichever way a checkpoint has them.

Each matrix has all experts' rows, one expert after another, under the name that its family gives.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from bitlean.checkpoints.decoding import as_array
from bitlean.checkpoints.gguf.blocks import MXFP4, from_blocks
from bitlean.checkpoints.tensors import LazyTensor, MissingTensorError, Tensors, find_tensor
from bitlean.formats.floats import Array
from bitlean.formats.quantized import Quantized, Weight, stacked
from bitlean.models.layout import Entry, block_modules
from bitlean.models.spec import ModelSpec
from bitlean.models.sublayers import Experts

# For a joined tensor: what transformers calls it, and Granite's checkpoints.
_JOINED = {
    True: ("down_proj", "output_linear.weight"),
    False: ("gate_up_proj", "input_linear.weight"),
}


def with_stacked_experts(spec: ModelSpec, tensors: Tensors) -> Tensors:
    found = dict(tensors)
    for index, block in enumerate(spec.blocks):
        if not isinstance(experts := block.sublayers[1], Experts):
            continue
        for module in block_modules(spec, index):
            for entry in module.entries() if module.role == "experts" else ():
                key = entry.key_of(f"{spec.prefixes[0]}.{module.sources[0][0]}")
                if key not in tensors:
                    found[key] = _Stacker(spec, tensors, experts, entry).stacked()
    return found


class _Stacker:
    def __init__(self, spec: ModelSpec, tensors: Tensors, experts: Experts, entry: Entry) -> None:
        self._spec, self._tensors, self._experts, self._entry = spec, tensors, experts, entry
        self._parent, _, self._piece = entry.module.sources[0][0].rpartition(".")
        self._is_down = entry.module.name.endswith("down")
        self._one = (entry.shape[0] // experts.count, *entry.shape[1:])  # an expert's shape
        self._rows = slice(None)  # of the joined tensor, in which gate and up are together
        if not self._is_down:
            half, inner = int(entry.module.name.endswith("up")), experts.inner
            apart = slice(half * inner, (half + 1) * inner)
            self._rows = slice(half, None, 2) if experts.clamp else apart

    def stacked(self) -> LazyTensor:
        count, (ours, granites) = self._experts.count, _JOINED[self._is_down]
        if self._has(f"{self._parent}.0.{self._piece}.{self._entry.kind}"):
            return self._from_each()
        name, shape = (
            f"{self._parent}.{ours}",
            (count, self._one[0] * (1 if self._is_down else 2), *self._one[1:]),
        )
        if self._entry.kind == "bias":
            return self._from_joined(self._find([f"{name}_bias"], shape), False)
        if self._has(f"{name}_blocks"):
            return self._from_mxfp4(name, shape)
        if self._experts.clamp:
            return self._from_joined(self._find([name], (count, shape[2], shape[1])), True)
        names = [name, f"{self._parent.rpartition('.')[0]}.{granites}"]
        return self._from_joined(self._find(names, shape), False)

    def _keys(self, names: list[str]) -> list[str]:
        return [f"{prefix}.{name}" for prefix in self._spec.prefixes for name in names] + names

    def _has(self, name: str) -> bool:
        return any(key in self._tensors for key in self._keys([name]))

    def _find(self, names: list[str], shape: tuple[int, ...]) -> LazyTensor:
        return find_tensor(self._tensors, self._keys(names), shape)

    def _lazy(self, like: LazyTensor, read: Callable[[], Weight]) -> LazyTensor:
        return like._replace(read=read, shape=self._entry.shape)

    def _from_each(self) -> LazyTensor:
        names = (
            f"{self._parent}.{i}.{self._piece}.{self._entry.kind}"
            for i in range(self._experts.count)
        )
        pieces = [self._find([name], self._one) for name in names]
        if len({piece.kind for piece in pieces}) > 1:
            like = pieces[0]._replace(kind="float32", is_quantized=False)
            return self._lazy(like, partial(_joined_floats, pieces))

        def read() -> Weight:
            weights = [piece.read() for piece in pieces]
            if matrices := [weight for weight in weights if isinstance(weight, Quantized)]:
                return stacked(matrices) or _joined_floats(pieces)
            return np.concatenate([as_array(weight) for weight in weights])

        return self._lazy(pieces[0], read)

    def _from_joined(self, joined: LazyTensor, is_transposed: bool) -> LazyTensor:
        def read() -> Array:
            floats = as_array(joined.read())
            floats = floats.swapaxes(1, 2) if is_transposed else floats
            return np.ascontiguousarray(floats[:, self._rows]).reshape(self._entry.shape)

        return self._lazy(joined, read)

    def _from_mxfp4(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        """gpt-oss's blocks are GGUF's, but with neighbours in each byte, and their scales apart."""
        groups = (*shape[:2], shape[2] // MXFP4.weights)
        blocks, scales = (
            self._bytes(f"{name}_blocks", (*groups, 16)),
            self._bytes(f"{name}_scales", groups),
        )

        def read() -> Quantized:
            pairs, exponents = (as_array(part.read())[:, self._rows] for part in (blocks, scales))
            first, second = pairs[..., :8], pairs[..., 8:]
            moved = np.empty((*exponents.shape, MXFP4.size), np.uint8)
            moved[..., 0] = exponents
            moved[..., 1::2], moved[..., 2::2] = first & 15 | second << 4, first >> 4 | second & 240
            matrix = from_blocks(MXFP4, moved.reshape(self._entry.shape[0], -1))
            matrix.check()
            return matrix

        return self._lazy(blocks._replace(kind=MXFP4.kind, is_quantized=True), read)

    def _bytes(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        found = next(
            (self._tensors[key] for key in self._keys([name]) if key in self._tensors), None
        )
        if (
            not found
            or (found.kind, found.shape) != ("uint8", shape)
            or self._one[1] % MXFP4.weights
        ):
            raise MissingTensorError(
                f"config.json calls for {name} as {shape} bytes: fetch the model again"
            )
        return found


def _joined_floats(pieces: list[LazyTensor]) -> Array:
    return np.concatenate([as_array(piece.read()) for piece in pieces], dtype=np.float32)


def as_in_transformers(spec: ModelSpec, tensors: Tensors, index: int) -> Tensors:
    """The other way: a block's stacked experts as the floats that transformers' module holds."""
    experts, joined = spec.blocks[index].sublayers[1], {}
    assert isinstance(experts, Experts)
    gate, up, down = (m for m in block_modules(spec, index) if m.role == "experts")
    parent = f"{spec.prefixes[0]}.{gate.sources[0][0].rpartition('.')[0]}"
    for name, modules in (("gate_up_proj", (gate, up)), ("down_proj", (down,))):
        for entries in zip(*(module.entries() for module in modules), strict=True):
            pieces = [
                tensors[e.key_of(f"{spec.prefixes[0]}.{e.module.sources[0][0]}")] for e in entries
            ]
            (rows, *columns), like = entries[0].shape, pieces[0]
            sides = len(pieces) * rows // experts.count, *columns
            shape = (experts.count, *(sides[::-1] if experts.clamp else sides))
            key = f"{parent}.{name}" if columns else f"{parent}.{name}_bias"
            kind = "float32" if like.is_quantized else like.kind
            joined[key] = LazyTensor(partial(_joined, experts, pieces), shape, kind, like.file)
    return joined


def _joined(experts: Experts, pieces: list[LazyTensor]) -> Array:
    each = [as_array(p.read()).reshape(experts.count, -1, *p.shape[1:]) for p in pieces]
    if not experts.clamp:
        return np.concatenate(each, 1)
    in_turn = np.stack(each, 2).reshape(experts.count, -1, *each[0].shape[2:])
    return np.ascontiguousarray(np.moveaxis(in_turn, 1, -1))
