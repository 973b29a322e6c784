"""The kinds of sublayer that a block is made of. Each declares its tensors and its state.

    x = sum_norm(x + output_scale * output_norm(last(work(first(input_norm(x))))))

`first` and `last` are linear layers, and a model has those norms that it gives a name.
backends/reference/sublayers.py says what each kind's work is.
"""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from bitlean.models.rope import Rope

HEAD_NORMS = ("query_norm", "key_norm")
NORM_PLACES = ("input", "output", "sum")
MOST_TAPS = 8  # as in api.h


class Declared(NamedTuple):
    """A module of a sublayer. Its fields are those of `layout.Module`."""

    role: str
    shape: tuple[int, ...]
    split: int | None = None
    pieces: tuple[tuple[int, int], ...] = ()


def _widening(hidden: int, *pieces: tuple[int, int], role: str = "linear") -> Declared:
    return Declared(role, (sum(size for size, _ in pieces), hidden), 0, pieces)


def _narrowing(hidden: int, piece: tuple[int, int]) -> Declared:
    return Declared("linear", (hidden, piece[0]), 1, (piece,))


@dataclass(frozen=True)
class Sublayer:
    place: ClassVar[str]  # its norms are called that, and one of NORM_PLACES
    first: ClassVar[str]
    last: ClassVar[str]
    output_scale: float = field(default=1.0, kw_only=True)

    def modules(self, hidden: int) -> dict[str, Declared]:
        """All that it can have, by their names within a block."""
        norms = {f"{self.place}_{place}": Declared("norm", (hidden,)) for place in NORM_PLACES}
        return norms | self._own_modules(hidden)

    def _own_modules(self, hidden: int) -> dict[str, Declared]:
        raise NotImplementedError

    @property
    def is_plain(self) -> bool:
        """Whether it is attention or an MLP as most models have them."""
        return False


class Growth(NamedTuple):
    """A query is multiplied by 1 + rate * log(1 + position // length)."""

    rate: float
    length: int


@dataclass(frozen=True)
class Attention(Sublayer):
    """Its state is the keys and values of the tokens within its window."""

    place, first, last = "attention", "qkv", "out"
    heads: int
    kv_heads: int
    head_size: int
    is_causal: bool = False
    window: int | None = None  # the distance of the farthest key that a query sees
    rope: Rope | None = None
    divisor: float | None = None  # of the scores, if not the root of head_size
    has_gate: bool = False  # which follows each head's query. Its sigmoid multiplies the result.
    has_sinks: bool = False  # one more score for each head, of a key without a value
    norms_values: bool = False  # without a gain
    values_are_keys: bool = False  # as those are before their norm
    source: int | None = None  # the earlier block whose keys and values it reads
    growth: Growth | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} key-value heads")
        if not 0 < self.turned <= self.head_size and self.rope:
            raise ValueError(f"RoPE cannot turn {self.turned} of a head's {self.head_size}")

    @property
    def turned(self) -> int:
        """The elements of a head that RoPE turns."""
        return 2 * len(self.rope.frequencies) if self.rope else 0

    @property
    def score_divisor(self) -> float:
        return self.divisor or float(self.head_size**0.5)

    @property
    def qkv_sizes(self) -> tuple[int, ...]:
        """Of those of the three that it makes itself. The first includes any gates."""
        queries = self.heads * self.head_size * (2 if self.has_gate else 1)
        keys = self.kv_heads * self.head_size
        if self.source is not None:
            return (queries,)
        return (queries, keys) if self.values_are_keys else (queries, keys, keys)

    @property
    def is_plain(self) -> bool:
        extras = self.has_gate, self.has_sinks, self.norms_values, self.values_are_keys, self.growth
        return self.source is None and not any(extras)

    def _own_modules(self, hidden: int) -> dict[str, Declared]:
        pieces = ((size, size // self.head_size) for size in self.qkv_sizes)
        modules = {
            "qkv": _widening(hidden, *pieces),
            "out": _narrowing(hidden, (self.heads * self.head_size, self.heads)),
            "query_norm": Declared("norm", (self.head_size,)),
            "sinks": Declared("vector", (self.heads,)),
        }
        if self.source is None:
            modules["key_norm"] = modules["query_norm"]
        return modules


@dataclass(frozen=True)
class ShortConvolution(Sublayer):
    """b * convolution(a * c), of the thirds of its first layer's output."""

    place, first, last = "convolution", "convolution_in", "convolution_out"
    channels: int
    taps: int

    @property
    def history(self) -> int:
        """The floats of its state: the convolution's last inputs."""
        return (self.taps - 1) * self.channels

    def _own_modules(self, hidden: int) -> dict[str, Declared]:
        return {
            "convolution_in": _widening(hidden, (3 * self.channels, 1)),
            "taps": Declared("taps", (self.channels, 1, self.taps)),
            "convolution_out": _narrowing(hidden, (self.channels, 1)),
        }


@dataclass(frozen=True)
class DeltaNet(Sublayer):
    """Gated DeltaNet. Its state is a convolution's history, and a matrix for each value head."""

    place, first, last = "delta", "delta_in", "delta_out"
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError(f"{self.value_heads} value heads cannot share {self.key_heads} keys")

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        keys = self.key_heads * self.key_size
        return keys, keys, self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return sum(self.qkv_sizes)

    @property
    def history(self) -> int:
        return (self.taps - 1) * self.channels

    def _own_modules(self, hidden: int) -> dict[str, Declared]:
        values, heads = (self.qkv_sizes[2], 1), (self.value_heads, 1)
        return {
            "delta_in": _widening(hidden, (self.channels, 1), values),  # and the output's gates
            "delta_gates": _widening(hidden, heads, heads, role="exact"),  # rates, then steps
            "taps": Declared("taps", (self.channels, 1, self.taps)),
            "decay_logs": Declared("vector", (self.value_heads,)),
            "step_bias": Declared("vector", (self.value_heads,)),
            "delta_norm": Declared("gain", (self.value_size,)),
            "delta_out": _narrowing(hidden, values),
        }


@dataclass(frozen=True)
class Mlp(Sublayer):
    place, first, last = "mlp", "up", "down"
    inner: int
    activation: str
    is_gated: bool = False  # then "up" has the gate's rows, and then its own

    @property
    def is_plain(self) -> bool:
        return True

    def _own_modules(self, hidden: int) -> dict[str, Declared]:
        inner = (self.inner, self.inner)
        pieces = (inner, inner) if self.is_gated else (inner,)
        return {"up": _widening(hidden, *pieces), "down": _narrowing(hidden, inner)}


class Clamp(NamedTuple):
    """gpt-oss's activation: with g below the limit and u within it, g sigmoid(sharpness g) (u + 1).

    Its checkpoints have each expert transposed, and the gate's outputs between those of up.
    """

    limit: float
    sharpness: float


@dataclass(frozen=True)
class Experts(Sublayer):
    """Gated MLPs, of which a router chooses some for each token. Their rows follow each other."""

    place, first, last = "mlp", "up", "down"
    count: int
    chosen: int
    inner: int
    activation: str
    shared: Mlp | None = None  # that every token takes too
    is_sigmoid: bool = False  # or else the scores are a softmax
    normalizes: bool = True  # the chosen scores add up to 1
    scale: float = 1.0
    clamp: Clamp | None = None

    def __post_init__(self) -> None:
        if self.chosen > self.count:
            raise ValueError(f"a token cannot choose {self.chosen} of {self.count} experts")

    def _own_modules(self, hidden: int) -> dict[str, Declared]:
        norm, each = Declared("norm", (hidden,)), Declared("vector", (self.count,))
        widening = Declared("experts", (self.count * self.inner, hidden))
        return (self.shared.modules(hidden) if self.shared else {}) | {
            "router": Declared("exact", (self.count, hidden)),
            "experts_gate": widening,
            "experts_up": widening,
            "experts_down": Declared("experts", (self.count * hidden, self.inner)),
            "choice_bias": each,  # on the scores, only while choosing
            "expert_scales": each,
            "shared_gate": Declared("exact", (1, hidden)),  # whose sigmoid weighs the shared MLP
            # Gemma's router and experts each have their own norm of the residual.
            "router_gain": Declared("vector", (hidden,)),
            **dict.fromkeys(("experts_input", "experts_output", "shared_output"), norm),
        }


@dataclass(frozen=True)
class LayerInput(Sublayer):
    """Gemma 4's gate on an embedding that a token has for each block."""

    place, first, last = "layer", "layer_gate", "layer_out"
    size: int
    activation: str

    def _own_modules(self, hidden: int) -> dict[str, Declared]:
        size = (self.size, 1)
        return {"layer_gate": _widening(hidden, size), "layer_out": _narrowing(hidden, size)}
