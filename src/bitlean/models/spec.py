"""A transformer as data. Every backend runs the one block that this describes.

    x = attention_sum(x + attention_output(out(attend(qkv(attention_input(x))))))
    x = mlp_sum(x + mlp_output(down(activate(up(mlp_input(x))))))

All but the four linear layers are norms, and a model has those that it gives a name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from bitlean.models.rope import Rope

TABLES = ("words", "positions", "types")
LINEARS = ("qkv", "out", "up", "down")
HEAD_NORMS = ("query_norm", "key_norm")
SUBLAYERS = ("attention", "mlp")
NORM_PLACES = ("input", "output", "sum")

# From bitlean's name for a module to transformers', without the body's prefix, and with {} for a
# block's number. Several modules are joined, row after row: q, k and v; the gate, then up.
Names = Mapping[str, str | tuple[str, ...]]


@dataclass(frozen=True)
class BlockSpec:
    names: Names
    heads: int
    kv_heads: int
    head_size: int
    inner: int
    activation: str
    is_gated: bool = False
    is_causal: bool = False
    window: int | None = None  # the distance of the farthest key that a query sees
    rope: Rope | None = None
    divisor: float | None = None  # of the scores, if not the root of head_size
    # Where a layer of transformers holds the dropout of the "scores", of the "inner" activations,
    # and of the output of the "attention" and of the "mlp".
    dropouts: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} key-value heads")
        if self.rope and 2 * len(self.rope.frequencies) != self.head_size:
            raise ValueError(f"RoPE needs heads of an even size, not {self.head_size}")

    @property
    def score_divisor(self) -> float:
        return self.divisor or float(self.head_size**0.5)

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        keys = self.kv_heads * self.head_size
        return self.heads * self.head_size, keys, keys


class Relative(NamedTuple):
    """Scores that depend on the distance from query to key, by the table called "distances".

    A row of it is a bias for each head. If it is `disentangled`, a row is an input from which each
    block makes a key for the query to meet, and a query for the key.
    """

    buckets: tuple[int, ...]  # the row for each distance, from -reach to reach
    rows: int
    is_disentangled: bool = False

    @property
    def reach(self) -> int:
        return len(self.buckets) // 2


class Dense(NamedTuple):
    name: str
    outputs: int
    activation: str = "identity"
    has_bias: bool = True


class Norm(NamedTuple):
    name: str
    has_bias: bool = True


class Vocabulary(NamedTuple):
    """The last layer of a language model."""

    name: str
    is_tied: bool  # to the table of words
    has_bias: bool = True


class Head(NamedTuple):
    kind: str  # "sequence", "token", "answer" or "lm"
    steps: tuple[Dense | Norm | Vocabulary, ...]
    pooling: str = "cls"  # of a "sequence" head
    skipped_id: int | None = None  # with "lasttoken": the last token that is not this one


@dataclass(frozen=True)
class ModelSpec:
    prefixes: tuple[str, ...]  # of the body's names, where there is a head
    names: Names  # of TABLES, "embedding_norm", "final_norm", "distances" and "distance_norm"
    blocks: tuple[BlockSpec, ...]
    head: Head | None
    hidden: int
    vocabulary: int
    positions: int
    epsilon: float
    types: int = 0
    biased: tuple[str, ...] | None = None  # the modules that have a bias, if not all
    is_rms: bool = False
    norm_offset: float = 0.0  # transformers adds it to each stored gain
    embedding_scale: float = 1.0
    padding_id: int | None = None  # positions count from after it, and skip it
    relative: Relative | None = None
    older_names: Names = field(default_factory=dict)  # that some checkpoints have

    @property
    def max_length(self) -> int:
        return self.positions - (0 if self.padding_id is None else self.padding_id + 1)

    def shard(self, ranks: int) -> Self:
        """What each rank has under tensor parallelism."""
        block = self.blocks[0]
        sizes = {
            "num_attention_heads": block.heads,
            "intermediate_size": block.inner,
            # Ranks that outnumber these each have a copy of one.
            "num_key_value_heads": block.kv_heads if ranks % block.kv_heads else ranks,
        }
        for name, size in sizes.items():
            if size % ranks:
                raise ValueError(
                    f"a tensor-parallel size of {ranks} does not divide {name}, {size}: choose one "
                    "that does"
                )
        blocks = (
            replace(
                b,
                heads=b.heads // ranks,
                kv_heads=max(b.kv_heads // ranks, 1),
                inner=b.inner // ranks,
            )
            for b in self.blocks
        )
        return replace(self, blocks=tuple(blocks))
