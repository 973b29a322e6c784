"""A model as it is stored, whatever the kind of its files."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bitlean.checkpoints.experts import as_in_transformers
from bitlean.checkpoints.tensors import LazyTensor, MissingTensorError, Tensors, find_tensor
from bitlean.files.mapping import Identity
from bitlean.formats.quantized import Quantized
from bitlean.models.layout import Entry, entries_of
from bitlean.models.spec import ModelSpec, Vocabulary
from bitlean.models.sublayers import Experts
from bitlean.text.tokenization import Tokenization

_OLDER_KINDS = {"weight": "gamma", "bias": "beta"}  # of a norm


@dataclass
class Source:
    """Opening one reads only headers. Tensors and the tokenizer are read on demand."""

    path: Path
    config: dict[str, Any]  # in transformers' words
    spec: ModelSpec
    tensors: Tensors  # under transformers' names, unless a subclass finds them otherwise
    read_tokenization: Callable[[], Tokenization]
    # Those that decide its weights, beside the files of `tensors`.
    other_files: list[Identity] = field(default_factory=list)

    @cached_property
    def tokenization(self) -> Tokenization:
        """For a language model."""
        return self.read_tokenization()

    @property
    def is_quantized(self) -> bool:
        return any(tensor.is_quantized for tensor in self.tensors.values())

    @property
    def norm_offset(self) -> float:
        """What is still to be added to the stored gains."""
        return self.spec.norm_offset

    def files(self) -> list[Identity]:
        """All that its weights come from, as they were when it was opened."""
        return sorted({*self.other_files, *(tensor.file for tensor in self.tensors.values())})

    def is_tied(self, entry: Entry) -> bool:
        """Whether it is a language model's last weight, which the config ties to the words."""
        last = self.spec.head.steps[-1] if self.spec.head else None
        return isinstance(last, Vocabulary) and last.is_tied and entry.name == f"{last.name}.weight"

    def pieces(self, entry: Entry) -> list[LazyTensor]:
        """The tensors whose rows make up the entry. A head that is the table of words has none."""
        if not self.is_tied(entry):
            return self.find(entry)
        # As in transformers, one that the checkpoint has holds, whatever the config says.
        try:
            (own,) = self.find(entry)
        except MissingTensorError:
            return []
        (words,) = self.find(entries_of(self.spec)[0])
        return [] if _are_equal(own, words) else [own]

    def in_transformers(self) -> Tensors:
        """A language model's tensors, under the keys that its class has in memory."""
        tensors: Tensors = {}
        for entry in entries_of(self.spec):
            prefix = "" if entry.module.role == "vocabulary" else f"{self.spec.prefixes[0]}."
            pairs = zip(entry.module.sources[0], self.pieces(entry), strict=False)
            if entry.module.role != "experts":
                tensors |= {entry.key_of(prefix + name): piece for name, piece in pairs}
        for index, block in enumerate(self.spec.blocks):
            if isinstance(block.sublayers[1], Experts):
                tensors |= as_in_transformers(self.spec, self.tensors, index)
        return tensors

    def find(self, entry: Entry) -> list[LazyTensor]:
        choices = keys_for(self.spec, entry)
        pieces = next((c for c in choices if self.tensors.keys() & c[0]), choices[0])
        shapes = entry.piece_shapes(len(pieces))
        return [find_tensor(self.tensors, *piece) for piece in zip(pieces, shapes, strict=True)]


def keys_for(spec: ModelSpec, entry: Entry) -> list[list[list[str]]]:
    """For each way in which transformers has stored the entry: each piece's possible keys."""
    prefixes = ["", *(f"{prefix}." for prefix in spec.prefixes)]

    def keys(name: str) -> list[str]:
        ends = entry.key_of(name), f"{name}.{_OLDER_KINDS[entry.kind]}"
        return [prefix + end for prefix in prefixes for end in ends]

    return [list(map(keys, names)) for names in entry.module.sources]


def _are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    if first is second:
        return True
    if first.kind != second.kind:
        return False
    arrays = [
        list(weight.parts.values()) if isinstance(weight, Quantized) else [weight]
        for weight in (first.read(), second.read())
    ]
    return all(
        np.array_equal(a.view(np.uint8), b.view(np.uint8)) for a, b in zip(*arrays, strict=True)
    )
