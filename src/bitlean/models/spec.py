"""A transformer as data: tables, blocks of the sublayers of sublayers.py, and a head."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from bitlean.models.sublayers import Attention, Declared, LayerInput, Mlp, Sublayer

TABLES = ("words", "positions", "types")

# From bitlean's name for a module to transformers', without the body's prefix, and with {} for a
# block's number. Several modules are joined, row after row: q, k and v; the gate, then up.
Names = Mapping[str, str | tuple[str, ...]]


@dataclass(frozen=True)
class BlockSpec:
    """Its first sublayer mixes tokens, and the others take each token alone."""

    names: Names  # of its sublayers' modules. Those that none of them declares are passed over.
    sublayers: tuple[Sublayer, ...]
    # Where a layer of transformers holds the dropout of the "scores", of the "inner" activations,
    # and of the output of the "attention" and of the "mlp".
    dropouts: Mapping[str, str] = field(default_factory=dict)

    def modules(self, hidden: int) -> dict[str, Declared]:
        """Those that it has. "block_scale" multiplies its whole output."""
        declared = {"block_scale": Declared("vector", (1,))}
        for sublayer in self.sublayers:
            declared |= sublayer.modules(hidden)
        return {name: declared[name] for name in self.names if name in declared}

    @property
    def is_plain(self) -> bool:
        return "block_scale" not in self.names and all(s.is_plain for s in self.sublayers)

    @property
    def attention(self) -> Attention:
        """Of a block that is known to have one, as every encoder's has."""
        found = self.sublayers[0]
        assert isinstance(found, Attention)
        return found

    @property
    def mlp(self) -> Mlp:
        found = self.sublayers[1]
        assert isinstance(found, Mlp)
        return found

    def with_attention(self, **changes: Any) -> Self:
        return self.with_sublayer(0, replace(self.attention, **changes))

    def with_sublayer(self, index: int, sublayer: Sublayer, **names: Any) -> Self:
        sublayers = (*self.sublayers[:index], sublayer, *self.sublayers[index + 1 :])
        return replace(self, sublayers=sublayers, names={**self.names, **names})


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
    # Of TABLES, "embedding_norm", "final_norm", "distances" and "distance_norm". With LayerInput,
    # also of "layer_words", "layer_projection" and "layer_norm", which make each block's input.
    names: Names
    blocks: tuple[BlockSpec, ...]
    head: Head | None
    hidden: int
    vocabulary: int
    positions: int
    epsilon: float
    types: int = 0
    biased: tuple[str, ...] | None = None  # the modules that have a bias, if not all
    is_rms: bool = False
    is_chaotic: bool = False  # any rounding tips some texts over, so by default there is none
    norm_offset: float = 0.0  # transformers adds it to each stored gain
    embedding_scale: float = 1.0
    padding_id: int | None = None  # positions count from after it, and skip it
    relative: Relative | None = None
    older_names: Names = field(default_factory=dict)  # that some checkpoints have
    logit_divisor: float = 1.0  # of a language model
    logit_cap: float | None = None  # its logits are cap * tanh(logits / cap)

    @property
    def attentions(self) -> list[Attention]:
        mixers = (block.sublayers[0] for block in self.blocks)
        return [mixer for mixer in mixers if isinstance(mixer, Attention)]

    @property
    def is_causal(self) -> bool:
        return all(attention.is_causal for attention in self.attentions)

    @property
    def depends_on_distance(self) -> bool:
        """Other than by positions. Then padding between a text's tokens changes the result."""
        has_window = any(attention.window is not None for attention in self.attentions)
        return bool(self.relative) or has_window or len(self.attentions) < len(self.blocks)

    @property
    def layer_input_size(self) -> int:
        last = self.blocks[0].sublayers[-1] if self.blocks else None
        return last.size if isinstance(last, LayerInput) else 0

    @property
    def max_length(self) -> int:
        return self.positions - (0 if self.padding_id is None else self.padding_id + 1)

    def shard(self, ranks: int) -> Self:
        """What each rank has under tensor parallelism."""
        if ranks == 1:
            return self
        if not self.blocks:
            raise ValueError(
                "a static embedder has nothing to share among ranks: leave out mapping"
            )
        attention, mlp = self.blocks[0].attention, self.blocks[0].mlp
        sizes = {
            "num_attention_heads": attention.heads,
            "intermediate_size": mlp.inner,
            # Ranks that outnumber these each have a copy of one.
            "num_key_value_heads": attention.kv_heads if ranks % attention.kv_heads else ranks,
        }
        for name, size in sizes.items():
            if size % ranks:
                raise ValueError(
                    f"a tensor-parallel size of {ranks} does not divide {name}, {size}: choose one "
                    "that does"
                )
        heads = {"heads": attention.heads // ranks, "kv_heads": max(attention.kv_heads // ranks, 1)}
        share = replace(mlp, inner=mlp.inner // ranks)
        blocks = (block.with_attention(**heads).with_sublayer(1, share) for block in self.blocks)
        return replace(self, blocks=tuple(blocks))
