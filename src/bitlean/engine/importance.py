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
from bitlean.models.spec import BlockSpec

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
            stream += self._attention(f"blocks.{index}.", block, stream)
            stream += self._mlp(f"blocks.{index}.", stream)

    def _attention(self, prefix: str, block: BlockSpec, stream: Floats) -> Floats:
        qkv = self._linear(f"{prefix}qkv", self._norm(f"{prefix}attention_input", stream))
        values = qkv[-block.qkv_sizes[2] :].reshape(block.kv_heads, -1)
        context = _SHRINKING * values.repeat(block.heads // block.kv_heads, 0).flatten()
        return self._norm(f"{prefix}attention_output", self._linear(f"{prefix}out", context))

    def _mlp(self, prefix: str, stream: Floats) -> Floats:
        wide = self._linear(f"{prefix}up", self._norm(f"{prefix}mlp_input", stream))
        inner = _SHRINKING * wide.reshape(2, -1).prod(0)
        return self._norm(f"{prefix}mlp_output", self._linear(f"{prefix}down", inner))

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
