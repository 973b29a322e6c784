"""From a model's last states to its logits, on the CPU."""

from collections.abc import Callable
from functools import partial

import numpy as np

from bitlean.checkpoints.rounding import quantized
from bitlean.engine.choice import DenseLayer
from bitlean.formats.floats import Array, Floats
from bitlean.formats.quantized import Weight
from bitlean.models.spec import Dense, ModelSpec, Norm, Vocabulary

_PANEL = 64  # the fastest GEMM takes whole ones


class TaskHead:
    """A language model's last layer is built at first use: most callers never need it."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: dict[str, Array],
        words: Callable[[], Array],
        scheme: str | None,
        threads: int | None,
    ) -> None:
        """`words` gives the table of words, which a language model's last weight may be."""
        self._spec, self._weights, self._words = spec, weights, words
        self._scheme, self._threads = scheme, threads
        self._steps: list[Callable[[Floats], Floats]] = []
        self._vocabulary: Vocabulary | None = None
        self._last_layers: dict[tuple[int, ...] | None, DenseLayer] = {}
        for step in spec.head.steps if spec.head else ():
            if isinstance(step, Vocabulary):
                self._vocabulary = step
                continue
            weight, bias = weights[f"{step.name}.weight"], weights.get(f"{step.name}.bias")
            match step:
                case Norm():
                    offsets = 0 if bias is None else bias
                    self._steps.append(partial(layer_norm, weight, offsets, spec.epsilon))
                case Dense(activation="tanh"):
                    self._steps += [DenseLayer(weight, bias, threads=threads), _tanh]
                case Dense():
                    self._steps.append(DenseLayer(weight, bias, step.activation, threads))

    def __call__(self, states: Floats, token_ids: list[int] | None = None) -> Floats:
        """`token_ids` are those of a language model's logits that are wanted, if not all."""
        for step in self._steps:
            states = step(states)
        if not self._vocabulary:
            return states
        key = None if token_ids is None else tuple(token_ids)
        if key not in self._last_layers:
            self._last_layers[key] = self._last_layer(self._vocabulary.name, token_ids)
        width = len(token_ids) if token_ids else self._spec.vocabulary
        return self._last_layers[key](states)[:, :width]

    def _last_layer(self, name: str, token_ids: list[int] | None) -> DenseLayer:
        own, bias = self._weights.get(f"{name}.weight"), self._weights.get(f"{name}.bias")
        floats = self._words() if own is None else own
        weight: Weight = floats
        if token_ids is not None:
            if not all(0 <= token < len(floats) for token in token_ids):
                raise ValueError(
                    f"the tokens {token_ids} lie outside the model's: use its own tokenizer"
                )
            weight, bias = floats[token_ids], None if bias is None else bias[token_ids]
        elif self._scheme == "int8":  # in float it would take as long as all the blocks
            extra = -len(floats) % _PANEL
            weight = quantized(np.pad(floats, ((0, extra), (0, 0))), "int8", self._threads)
            bias = None if bias is None else np.pad(bias, (0, extra))
        return DenseLayer(weight, bias, threads=self._threads)


# In float64, whose rounding hides any difference between the body and the tail of NumPy's loops.
def _tanh(rows: Floats) -> Floats:
    return np.asarray(np.tanh(rows, dtype=np.float64), np.float32)


def layer_norm(gain: Floats, bias: Floats | int, epsilon: float, rows: Floats) -> Floats:
    centred = rows - rows.mean(axis=-1, keepdims=True, dtype=np.float64)
    centred /= np.sqrt(np.square(centred).mean(axis=-1, keepdims=True) + epsilon)
    return np.asarray(centred * gain + bias, np.float32)
