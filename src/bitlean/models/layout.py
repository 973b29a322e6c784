"""The tensors that a spec calls for: their names, their shapes, and how ranks share them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bitlean.formats.floats import Array
from bitlean.models.spec import Dense, ModelSpec, Names, Norm


class Module(NamedTuple):
    """A layer with a weight, and perhaps a bias."""

    name: str  # such as "words" or "blocks.0.qkv"; in a head, transformers' own
    sources: tuple[tuple[str, ...], ...]  # what checkpoints call it: each choice, and its pieces
    # One of: table, norm, linear, head, vocabulary; "gain", a norm's that has no offset; "exact", a
    # small linear layer that is never rounded; "experts", stacked; "taps", of a convolution; and
    # "vector", a tensor that is no module's weight.
    role: str
    shape: tuple[int, ...]  # of its weight
    has_bias: bool = False
    split: int | None = None  # the axis of its weight that ranks share out
    # Along that axis: the size of each joined piece, and into how many it can be cut.
    pieces: tuple[tuple[int, int], ...] = ()

    def entries(self) -> list["Entry"]:
        weight = Entry(self, "weight", self.shape, self.split)
        bias = Entry(self, "bias", self.shape[:1], 0 if self.split == 0 else None)
        return [weight, bias] if self.has_bias else [weight]


class Entry(NamedTuple):
    """One tensor of a module: its "weight" or its "bias"."""

    module: Module
    kind: str
    shape: tuple[int, ...]
    split: int | None

    @property
    def name(self) -> str:
        return f"{self.module.name}.{self.kind}"

    def key_of(self, source: str) -> str:
        """In a checkpoint, if its module has that name there."""
        return source if self.module.role == "vector" else f"{source}.{self.kind}"

    def piece_shapes(self, count: int) -> list[tuple[int, ...]]:
        """In a checkpoint that has it as `count` tensors."""
        return (
            [(size, *self.shape[1:]) for size, _ in self.module.pieces]
            if count > 1
            else [self.shape]
        )

    def shard(self, whole: Array, rank: int, ranks: int) -> Array:
        """A rank's share under tensor parallelism."""
        if self.split is None or ranks == 1:
            return whole
        sizes, units = zip(*self.module.pieces, strict=True)
        shares = []
        pieces = np.split(whole, np.cumsum(sizes[:-1], dtype=int), self.split)
        for piece, most in zip(pieces, units, strict=True):
            count = min(ranks, most)
            shares.append(np.split(piece, count, self.split)[rank * count // ranks])
        return np.concatenate(shares, self.split)


def entries_of(spec: ModelSpec) -> list[Entry]:
    return [entry for module in modules_of(spec) for entry in module.entries()]


def modules_of(spec: ModelSpec) -> list[Module]:
    blocks = [m for index in range(len(spec.blocks)) for m in block_modules(spec, index)]
    return [*_outside_blocks(spec), *blocks, *head_modules(spec)]


def _module(
    spec: ModelSpec, names: Names, name: str, role: str, *shape: int, index: int | None = None
) -> Module:
    choices = (given[name] for given in (names, spec.older_names) if name in given)
    sources = tuple(
        tuple(piece.format(index) for piece in ((choice,) if isinstance(choice, str) else choice))
        for choice in choices
    )
    has_bias = role != "table" and (spec.biased is None or name in spec.biased)
    return Module(
        name if index is None else f"blocks.{index}.{name}", sources, role, shape, has_bias
    )


def _outside_blocks(spec: ModelSpec) -> Iterator[Module]:
    rows = {"words": spec.vocabulary, "positions": spec.positions, "types": spec.types}
    layer_inputs = len(spec.blocks) * spec.layer_input_size
    for name in spec.names:
        if name in rows:
            yield _module(spec, spec.names, name, "table", rows[name], spec.hidden)
        elif name == "layer_words":
            yield _module(spec, spec.names, name, "table", spec.vocabulary, layer_inputs)
        elif name == "layer_projection":
            yield _module(spec, spec.names, name, "linear", layer_inputs, spec.hidden)
        elif name == "layer_norm":
            yield _module(spec, spec.names, name, "norm", spec.layer_input_size)
        elif name != "distances":
            yield _module(spec, spec.names, name, "norm", spec.hidden)
        elif spec.relative and spec.relative.is_disentangled:
            yield _module(spec, spec.names, name, "table", spec.relative.rows, spec.hidden)
        elif spec.relative:
            heads = spec.blocks[0].attention.heads
            table = _module(spec, spec.names, name, "table", spec.relative.rows, heads)
            yield table._replace(split=1, pieces=((heads, heads),))


def block_modules(spec: ModelSpec, index: int) -> Iterator[Module]:
    block = spec.blocks[index]
    for name, (role, shape, split, pieces) in block.modules(spec.hidden).items():
        module = _module(spec, block.names, name, role, *shape, index=index)
        yield module._replace(split=split, pieces=pieces)


def head_modules(spec: ModelSpec) -> list[Module]:
    modules = []
    for step in spec.head.steps if spec.head else ():
        sources: tuple[tuple[str, ...], ...] = ((step.name,),)
        shape: tuple[int, ...]
        if isinstance(step, Dense):
            role, shape = "head", (step.outputs, spec.hidden)
        elif isinstance(step, Norm):
            role, shape = "head", (spec.hidden,)
        else:
            role, shape = "vocabulary", (spec.vocabulary, spec.hidden)
            sources += ((step.name.rpartition(".")[0],),)  # its bias may be saved as its parent's
        modules.append(Module(step.name, sources, role, shape, step.has_bias))
    return modules
