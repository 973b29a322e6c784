"""From a model's last states to its logits, on the CPU."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bitlean.backends.choice import DenseLayer
from bitlean.backends.threads import safe_from_fork
from bitlean.backends.transformer import Floats
from bitlean.models.spec import Dense, ModelSpec, Norm, Vocabulary
from bitlean.runtime.weights import quantized

_PANEL = 64  # the fastest GEMM takes whole ones


class TaskHead:
    """A language model's last layer is built at first use: most callers never need it."""

    def __init__(
        self, spec: ModelSpec, weights: dict[str, Tensor], words: Tensor, scheme: str | None
    ) -> None:
        self._steps: list[Callable[[Floats], Floats]] = []
        self._vocabulary: tuple[Tensor, Tensor | None] | None = None
        self._last_layers: dict[tuple[int, ...] | None, DenseLayer] = {}
        self._scheme = scheme
        for step in spec.head.steps if spec.head else ():
            weight, bias = (
                weights.get(f"{step.name}.weight", words),
                weights.get(f"{step.name}.bias"),
            )
            match step:
                case Vocabulary():
                    self._vocabulary = weight, bias
                case Norm():
                    offsets = 0 if bias is None else bias.numpy()
                    self._steps.append(partial(layer_norm, weight.numpy(), offsets, spec.epsilon))
                case Dense(activation="tanh"):
                    self._steps += [DenseLayer(weight, bias), _tanh]
                case Dense():
                    self._steps.append(DenseLayer(weight, bias, step.activation))

    def __call__(self, states: Floats, token_ids: list[int] | None = None) -> Floats:
        """`token_ids` are those of a language model's logits that are wanted, if not all."""
        for step in self._steps:
            states = step(states)
        if not self._vocabulary:
            return states
        key = None if token_ids is None else tuple(token_ids)
        if key not in self._last_layers:
            self._last_layers[key] = safe_from_fork(partial(self._last_layer, token_ids))
        return self._last_layers[key](states)[:, : len(token_ids or self._vocabulary[0])]

    def _last_layer(self, token_ids: list[int] | None) -> DenseLayer:
        assert self._vocabulary
        weight, bias = self._vocabulary
        if token_ids is not None:
            if not all(0 <= token < len(weight) for token in token_ids):
                raise ValueError(
                    f"the tokens {token_ids} lie outside the model's: use its own tokenizer"
                )
            return DenseLayer(weight[token_ids].cpu(), None if bias is None else bias[token_ids])
        if self._scheme != "int8":
            return DenseLayer(weight.cpu(), bias)
        # In float it would take as long as all the blocks.
        pad, extra = torch.nn.functional.pad, -len(weight) % _PANEL
        matrix = quantized(pad(weight.cpu(), (0, 0, 0, extra)), "int8")
        return DenseLayer(matrix, None if bias is None else pad(bias, (0, extra)))


# In float64, whose rounding hides any difference between the body and the tail of NumPy's loops.
def _tanh(rows: Floats) -> Floats:
    return np.asarray(np.tanh(rows, dtype=np.float64), np.float32)


def layer_norm(gain: Floats, bias: Floats | int, epsilon: float, rows: Floats) -> Floats:
    centred = rows - rows.mean(axis=-1, keepdims=True, dtype=np.float64)
    centred /= np.sqrt(np.square(centred).mean(axis=-1, keepdims=True) + epsilon)
    return np.asarray(centred * gain + bias, np.float32)
