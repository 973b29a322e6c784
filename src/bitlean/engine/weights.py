"""From a source's tensors to the weights that an engine takes, one at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bitlean.checkpoints.rounding import quantized, table_scheme
from bitlean.checkpoints.source import Source
from bitlean.checkpoints.tensors import LazyTensor
from bitlean.engine.floats import floats_of
from bitlean.engine.importance import importances
from bitlean.formats.floats import Array, Floats, converted, is_finite
from bitlean.formats.layouts import GROUP_TYPES, STRIP
from bitlean.formats.quantized import Quantized, Weight, stacked
from bitlean.models.layout import Entry, entries_of

_HEAD_ROLES = ("head", "vocabulary")


class Plan(NamedTuple):
    """How a model's weights are to be held."""

    scheme: str | None = None  # that the blocks' linear layers are rounded to
    table: str | None = None  # the same for the table of words, or "float16"
    generates: bool = False  # then the engine has the head too
    keeps_stored: bool = False  # what is quantized already stays as it is
    in_float: tuple[str, ...] = ()  # the names of modules that are not rounded
    block: int | None = None  # of nf4, if not the usual
    rank: int = 0
    ranks: int = 1


def read_head(source: Source, plan: Plan) -> dict[str, Array]:
    """An encoder's. A weight that is the table of words is left out."""
    head = {}
    for entry in entries_of(source.spec):
        if entry.module.role in _HEAD_ROLES and (pieces := source.pieces(entry)):
            floats = floats_of(source, entry, pieces)
            is_table = entry.module.role == "vocabulary" and floats.ndim == 2
            head[entry.name] = (
                np.array(_halved(floats, plan)) if is_table else floats.astype(np.float32)
            )
    return head


def read_body(source: Source, plan: Plan, threads: int | None) -> Iterator[tuple[str, Weight]]:
    """The largest come first, while there is most room to make them."""
    words, *others = entries_of(source.spec)
    importance = importances(source, plan.scheme) if plan.generates else {}
    if plan.generates:
        yield from _tables(source, words, others[-1], plan, threads)
    else:
        yield words.name, _halved(floats_of(source, words, threads=threads), plan)
    for entry in others:
        if entry.module.name == "layer_words":
            scheme = plan.table and table_scheme(plan.scheme or "int8", entry.shape[1])
            yield entry.name, _table(source, entry, source.pieces(entry)[0], scheme, threads)
        elif entry.module.role in ("linear", "experts") and entry.kind == "weight":
            weights = _linear(source, entry, plan, threads, importance.get(entry.name))
            yield from zip((entry.name + end for end in ("", ".1", ".2")), weights, strict=False)
            del weights  # before the next are made
        elif entry.module.role not in _HEAD_ROLES:
            floats = floats_of(source, entry, threads=threads)
            yield entry.name, entry.shard(floats, plan.rank, plan.ranks)


def _halved(table: Array, plan: Plan) -> Array:
    """In float32, a table with a row for each word would outweigh all the quantized layers."""
    if plan.table and table.itemsize > 2 and is_finite(halves := converted(table, "float16")):
        return halves
    return table


def _tables(
    source: Source, words: Entry, head: Entry, plan: Plan, threads: int | None
) -> Iterator[tuple[str, Weight]]:
    """In groups, one copy serves both to look words up and to multiply."""
    for piece in (own := source.pieces(head)):
        yield "vocabulary.weight", _table(source, head, piece, plan.table, threads)
    yield words.name, (table := _table(source, words, source.pieces(words)[0], plan.table, threads))
    if not own and not isinstance(table, Quantized):
        yield "vocabulary.weight", table


def _table(
    source: Source, entry: Entry, piece: LazyTensor, scheme: str | None, threads: int | None
) -> Weight:
    if scheme and piece.kind in GROUP_TYPES:
        return piece.read()
    floats = floats_of(source, entry, [piece], threads)
    return quantized(floats, scheme, threads) if scheme else floats


def _linear(
    source: Source, entry: Entry, plan: Plan, threads: int | None, importance: Floats | None
) -> list[Weight]:
    """One matrix, or one for each piece where their formats keep them apart."""
    scheme = None if entry.module.name in plan.in_float else plan.scheme

    def is_kept(piece: LazyTensor) -> bool:
        return piece.is_quantized and (
            plan.keeps_stored or (plan.generates and piece.kind == scheme)
        )

    def read(pieces: list[LazyTensor]) -> Weight:
        if is_kept(pieces[0]):
            return pieces[0].read()
        floats = entry.shard(floats_of(source, entry, pieces, threads), plan.rank, plan.ranks)
        return quantized(floats, scheme, threads, plan.block, importance) if scheme else floats

    pieces = source.pieces(entry)
    # Rounded apart, whole strips of groups give the same matrix, and no floats need to be joined.
    stack = (
        scheme in GROUP_TYPES and plan.ranks == 1 and all(p.shape[0] % STRIP == 0 for p in pieces)
    )
    if len(pieces) == 1 or not (stack or any(map(is_kept, pieces))):
        return [read(pieces)]
    weights = [read([piece]) for piece in pieces]
    matrices = [weight for weight in weights if isinstance(weight, Quantized)]
    whole = stacked(matrices) if len(matrices) == len(weights) else None
    return [whole] if whole else weights
