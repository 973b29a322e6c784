"""From logits to scores. Each is worked out in float64, so that rounding it to float32 hides any
difference between the body and the tail of NumPy's loops, and with it a row's place in its
batch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bitlean.backends.encoder import Floats


def _rounded(function: Callable[[Any], Any]) -> Callable[[Floats], Floats]:
    return lambda values: np.asarray(function(values.astype(np.float64)), np.float32)


def _softmax(logits: Any) -> Any:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


softmax = _rounded(_softmax)
sigmoid = _rounded(lambda x: np.exp(-np.logaddexp(0, -x)))
tanh = _rounded(np.tanh)
identity = _rounded(np.asarray)

_BY_CLASS = {
    "Identity": identity,
    "Sigmoid": sigmoid,
    "Tanh": tanh,
    "ReLU": _rounded(lambda x: np.maximum(x, 0)),
    "GELU": _rounded(lambda x: x / 2 * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2))),
}


def named_function(class_path: str) -> Callable[[Floats], Floats]:
    """sentence-transformers stores the path of a torch class. Nothing is imported by it."""
    name = str(class_path).rpartition(".")[2]
    if name not in _BY_CLASS or not class_path.startswith("torch."):
        raise NotImplementedError(
            f"the activation {class_path} is none of torch's {', '.join(_BY_CLASS)}"
        )
    return _BY_CLASS[name]
