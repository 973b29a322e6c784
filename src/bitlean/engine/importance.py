"""How large each input of a language model's linear layers is, guessed from its weights alone.

A weight's error counts in proportion to its input, and a few inputs are far larger than the rest.
So the variance of each channel is carried from the table of words through the blocks, as if the
channels were independent. That takes a quarter off the divergence of int4.
"""

import numpy as np

from bitlean.checkpoints.source import Source
from bitlean.engine.floats import floats_of
from bitlean.formats.floats import Array, Floats
from bitlean.formats.layouts import GROUP
from bitlean.models.layout import entries_of
from bitlean.models.sublayers import Attention, DeltaNet, Experts, Mlp, ShortConvolution, Sublayer

_SHRINKING = 0.25  # of a variance: by attention's mean, and by a gate
_SAMPLED_WORDS = 4096
_ELEMENTS_AT_ONCE = 2**16
_LEAST_SHARE = 1e-6  # of the greatest


def importances(source: Source, scheme: str | None) -> dict[str, Floats]:
    """By the weights' names. Only int4 searches for its scales, so other schemes get none."""
    if scheme != "int4":
        return {}
    with np.errstate(all="ignore"):
        return {name: _as_factors(sizes) for name, sizes in _Variances(source).of_inputs.items()}


def _as_factors(variances: Floats) -> Floats:
    shares = np.nan_to_num(variances / variances.max(), nan=1).clip(_LEAST_SHARE, 1)
    return np.pad(shares, (0, -len(shares) % GROUP), constant_values=_LEAST_SHARE)


def _squared(floats: Array) -> Floats:
    squares = floats.astype(np.float32)
    return np.square(squares, out=squares)


class _Variances:
    def __init__(self, source: Source) -> None:
        self._source, spec = source, source.spec
        self._entries = {entry.name: entry for entry in entries_of(spec)}
        self.of_inputs: dict[str, Floats] = {}
        words = floats_of(source, self._entries["words.weight"])
        stream = _squared(words[:: -(-len(words) // _SAMPLED_WORDS)]).mean(0)
        stream *= spec.embedding_scale**2
        del words
        for index, block in enumerate(spec.blocks):
            for sublayer in block.sublayers:
                stream += (
                    self._added(f"blocks.{index}.", sublayer, stream) * sublayer.output_scale**2
                )

    def _added(self, prefix: str, sublayer: Sublayer, stream: Floats) -> Floats:
        """What the sublayer adds to the stream."""
        normed = self._norm(f"{prefix}{sublayer.place}_input", stream)
        if isinstance(sublayer, Experts):
            inputs = (
                self._norm(f"{prefix}experts_input", stream)
                if f"{prefix}experts_input.weight" in self._entries
                else normed
            )
            self.of_inputs |= {f"{prefix}experts_{name}.weight": inputs for name in ("gate", "up")}
            if not sublayer.shared:
                return np.zeros_like(stream)
            sublayer = sublayer.shared
        inner = self._inner(prefix, sublayer, self._linear(prefix + sublayer.first, normed))
        added = self._linear(prefix + sublayer.last, _SHRINKING * inner)
        return self._norm(f"{prefix}{sublayer.place}_output", added)

    def _inner(self, prefix: str, sublayer: Sublayer, wide: Floats) -> Floats:
        """From the output of its first layer to the input of its last."""
        inner: Floats
        if isinstance(sublayer, Attention):
            if sublayer.source is not None or sublayer.norms_values:
                return np.ones(sublayer.heads * sublayer.head_size, np.float32)
            values = wide[-sublayer.qkv_sizes[-1] :].reshape(sublayer.kv_heads, -1)
            inner = values.repeat(sublayer.heads // sublayer.kv_heads, 0).flatten()
        elif isinstance(sublayer, ShortConvolution):
            taps = _squared(floats_of(self._source, self._entries[f"{prefix}taps.weight"]))
            inner = wide.reshape(3, -1).prod(0) * taps.sum((1, 2))
        elif isinstance(sublayer, DeltaNet):
            gains = _squared(floats_of(self._source, self._entries[f"{prefix}delta_norm.weight"]))
            inner = np.tile(gains, sublayer.value_heads) * wide[sublayer.channels :]
        else:
            inner = wide.reshape(2, -1).prod(0) if isinstance(sublayer, Mlp) else wide
        return inner

    def _norm(self, name: str, variances: Floats) -> Floats:
        if not (entry := self._entries.get(f"{name}.weight")):
            return variances
        normalized: Floats = variances / variances.mean()
        return _squared(floats_of(self._source, entry)) * normalized

    def _linear(self, name: str, variances: Floats) -> Floats:
        entry, outputs = self._entries[f"{name}.weight"], []
        self.of_inputs[entry.name] = variances
        step = max(_ELEMENTS_AT_ONCE // len(variances), 1)
        for piece in self._source.pieces(entry):
            rows = floats_of(self._source, entry, [piece])
            outputs += [_squared(rows[i : i + step]) @ variances for i in range(0, len(rows), step)]
        return np.concatenate(outputs)
