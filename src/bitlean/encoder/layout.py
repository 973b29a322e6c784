"""An encoder's weights: their names and shapes, as TensorRT-LLM has them, and their shards."""

from typing import NamedTuple

import torch
from torch import Tensor

from bitlean.backends.encoder import EMBEDDING_NORM, LINEARS, NORMS, TABLES
from bitlean.encoder.config import BERTConfig

HEADS = {
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
    "ForQuestionAnswering": "answer",
}


class Module(NamedTuple):
    name: str
    theirs: tuple[str, ...]  # in transformers, after "bert." or "roberta."; several are joined
    shape: tuple[int, ...]  # of its weight
    role: str  # table, norm, linear or head
    split: int | None = None  # the axis of its weight that ranks share out

    def tensors(self) -> list["Entry"]:
        weight = Entry(self, "weight", self.shape, self.split)
        bias = Entry(self, "bias", self.shape[:1], 0 if self.split == 0 else None)
        return [weight] if self.role == "table" else [weight, bias]


class Entry(NamedTuple):
    module: Module
    kind: str
    shape: tuple[int, ...]
    split: int | None

    @property
    def name(self) -> str:
        return f"{self.module.name}.{self.kind}"

    def shard_shape(self, ranks: int) -> tuple[int, ...]:
        return tuple(n // ranks if axis == self.split else n for axis, n in enumerate(self.shape))

    def shard(self, whole: Tensor, rank: int, ranks: int) -> Tensor:
        """Q, K and V are each split, and then joined again."""
        if self.split is None or ranks == 1:
            return whole
        pieces = whole.chunk(len(self.module.theirs))
        return torch.cat([piece.chunk(ranks, self.split)[rank] for piece in pieces])

    def join(self, shards: list[Tensor]) -> Tensor:
        if self.split is None or len(shards) == 1:
            return shards[0]
        pieces = zip(*(shard.chunk(len(self.module.theirs)) for shard in shards), strict=True)
        return torch.cat([torch.cat(piece, self.split) for piece in pieces])


def head_of(config: BERTConfig) -> str | None:
    return next((head for end, head in HEADS.items() if config.architecture.endswith(end)), None)


def check_divides(config: BERTConfig, ranks: int) -> None:
    for name in ("num_attention_heads", "intermediate_size"):
        if getattr(config, name) % ranks:
            raise ValueError(
                f"a tensor-parallel size of {ranks} does not divide {name}, "
                f"{getattr(config, name)}: choose one that does"
            )


def entries_of(config: BERTConfig) -> list[Entry]:
    return [entry for module in modules_of(config) for entry in module.tensors()]


def modules_of(config: BERTConfig) -> list[Module]:
    hidden, inner = config.hidden_size, config.intermediate_size
    width = config.num_attention_heads * config.head_size
    sizes = (config.vocab_size or 0, config.max_position_embeddings or 0, config.type_vocab_size)
    modules = [
        Module(name, (f"embeddings.{theirs}_embeddings",), (size, hidden), "table")
        for name, theirs, size in zip(
            TABLES, ("word", "position", "token_type"), sizes, strict=True
        )
    ]
    modules.append(Module(EMBEDDING_NORM, ("embeddings.LayerNorm",), (hidden,), "norm"))
    qkv = tuple(f"attention.self.{name}" for name in ("query", "key", "value"))
    layer = [
        Module(LINEARS[0], qkv, (3 * width, hidden), "linear", 0),
        Module(LINEARS[1], ("attention.output.dense",), (hidden, width), "linear", 1),
        Module(LINEARS[2], ("intermediate.dense",), (inner, hidden), "linear", 0),
        Module(LINEARS[3], ("output.dense",), (hidden, inner), "linear", 1),
        Module(NORMS[0], ("attention.output.LayerNorm",), (hidden,), "norm"),
        Module(NORMS[1], ("output.LayerNorm",), (hidden,), "norm"),
    ]
    for index in range(config.num_hidden_layers):
        for module in layer:
            theirs = tuple(f"encoder.layer.{index}.{name}" for name in module.theirs)
            modules.append(module._replace(name=f"layers.{index}.{module.name}", theirs=theirs))
    return modules + [Module(n, (n,), (rows, hidden), "head") for n, rows in _head_sizes(config)]


def _head_sizes(config: BERTConfig) -> list[tuple[str, int]]:
    """The head's layers in order, with their outputs. A tanh lies between two."""
    head, labels = head_of(config), config.num_labels or 2
    if head == "sequence" and config.is_roberta:
        return [("classifier.dense", config.hidden_size), ("classifier.out_proj", labels)]
    if head == "sequence":
        return [("pooler.dense", config.hidden_size), ("classifier", labels)]
    return {"token": [("classifier", labels)], "answer": [("qa_outputs", 2)], None: []}[head]
