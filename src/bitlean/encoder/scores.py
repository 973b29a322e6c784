"""From logits to scores. Each is worked out in float64, so that rounding it to float32 hides any
difference between the body and the tail of NumPy's loops, and with it a row's place in its
batch."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from bitlean.formats.floats import Floats

Function = Callable[[Floats], Floats]


def _in_float64(function: Callable[[Any], Any]) -> Function:
    @wraps(function)  # so that it pickles by its name
    def rounded(values: Floats) -> Floats:
        return np.asarray(function(values.astype(np.float64)), np.float32)

    return rounded


@_in_float64
def softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@_in_float64
def sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


@_in_float64
def tanh(x: Any) -> Any:
    return np.tanh(x)


@_in_float64
def silu(x: Any) -> Any:
    return x * np.exp(-np.logaddexp(0, -x))


@_in_float64
def gelu(x: Any) -> Any:
    return x / 2 * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2))


@_in_float64
def normalized(x: Any) -> Any:
    x /= np.maximum(np.sqrt(np.add.reduce(x * x, axis=-1, keepdims=True)), 1e-12)
    return x


def relu(x: Floats) -> Floats:
    return np.maximum(x, np.float32(0))


def identity(x: Floats) -> Floats:
    return x


_BY_CLASS: dict[str, Function] = {
    "Identity": identity,
    "Sigmoid": sigmoid,
    "Tanh": tanh,
    "ReLU": relu,
    "GELU": gelu,
    "SiLU": silu,
}


def named_function(class_path: str) -> Function:
    """sentence-transformers stores the path of a torch class. Nothing is imported by it."""
    name = str(class_path).rpartition(".")[2]
    if name not in _BY_CLASS or not class_path.startswith("torch."):
        raise NotImplementedError(
            f"the activation {class_path} is none of torch's {', '.join(_BY_CLASS)}"
        )
    return _BY_CLASS[name]
