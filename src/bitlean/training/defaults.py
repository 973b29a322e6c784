"""The epochs, the rate and the batch that a fine-tune takes where the user gives none.

docs/finetune.md states these rules, and docs/accuracy.md the data that they were chosen on.
"""

import statistics
from typing import Any, NamedTuple

from bitlean.convert.sites import sites_of
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.training.options import Options

_USUAL_ROWS, _USUAL_WIDTH, _USUAL_RANK = 1000, 384, 16
_MOST_EPOCHS, _MANY_ROWS = 20, 4000
_SAMPLED_LAYERS = 7
_ADAPTER_RATE = 1e-2  # as a share of the weights' size


class Pace(NamedTuple):
    """How fast a task learns, on 1,000 rows and with a model of the width 384."""

    epochs: float
    rate: float  # as a share of the weights' size
    batch_size: int


def fill_in(options: Options, pace: Pace, rows: int, model: Any) -> None:
    """Set those of the three that are None."""
    if options.epochs is None:
        # Fewer rows need more passes, and yet take fewer steps.
        epochs = pace.epochs * (_USUAL_ROWS / rows) ** 0.3
        options.epochs = min(max(round(epochs), 1), _MOST_EPOCHS)
    if options.batch_size is None:
        # A step has a cost of its own, so much data is quicker in larger batches.
        options.batch_size = pace.batch_size * (2 if rows >= _MANY_ROWS else 1)
    if options.lr is None:
        if options.lora:
            share = _ADAPTER_RATE * min(_USUAL_RANK / options.lora, 1) ** 0.5
        else:
            # Adam moves each weight by about the rate, and a wider layer adds up more such moves.
            width = getattr(model.config.get_text_config(), "hidden_size", _USUAL_WIDTH)
            share = pace.rate * _USUAL_WIDTH / width
        options.lr = float(f"{share * _weights_size(model):.2g}")


def _weights_size(model: Any) -> float:
    """The root mean square of a usual linear layer. SmolLM2's is ten times Qwen's."""
    weights = [site.weight for site in sites_of(model.base_model) if site.is_linear]
    sizes = []
    for weight in weights[:: max(len(weights) // _SAMPLED_LAYERS, 1)]:
        floats = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight.detach()
        sizes.append(float(floats.square().mean().sqrt()))
    return statistics.median(filter(None, sizes)) if any(sizes) else 0.02
