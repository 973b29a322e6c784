"""How far 8-bit state takes the weights from where 32-bit state would."""

from functools import partial

import bitsandbytes
import torch
import torchao.optim

from benchmarks.gradient_streams import STREAMS, drift
from bitlean import optim

ADAMW = {
    "bitlean": optim.AdamW8bit,
    "bitsandbytes": bitsandbytes.optim.AdamW8bit,
    "torchao": torchao.optim.AdamW8bit,
}
OTHERS = [
    (optim.Adam, {}),
    (optim.Adam, {"amsgrad": True}),
    (optim.SGD, {"momentum": 0.9}),
    (optim.Adagrad, {}),
    (optim.RMSprop, {}),
    (optim.RMSprop, {"centered": True, "momentum": 0.9}),
    (optim.Lion, {}),
    (optim.AdEMAMix, {}),
    (optim.LAMB, {}),
    (optim.LARS, {}),
]


def adamw_rows():
    exact = partial(torch.optim.AdamW, weight_decay=0)
    for stream, gradient in STREAMS.items():
        errors = [drift(partial(cls, weight_decay=0), exact, stream) for cls in ADAMW.values()]
        yield [stream, gradient, *(f"{error:,.1%}" for error in errors)]


def other_rows():
    for cls, options in OTHERS:
        small, exact = (partial(cls, optim_bits=bits, **options) for bits in (8, 32))
        errors = [drift(small, exact, stream, steps=20_000) for stream in ("steady", "wide")]
        label = ", ".join([cls.__name__, *(f"{key}={value}" for key, value in options.items())])
        yield [label, *(f"{error:.1%}" for error in errors)]


def run(report, arguments):
    torch.compiler.reset()
    title = "AdamW8bit against torch's AdamW, 2,000 steps"
    report.table(title, ["Stream", "Gradient", *ADAMW], adamw_rows())
    title = "Each 8-bit optimizer against its 32-bit form, 20,000 steps"
    report.table(title, ["Optimizer", "steady", "wide"], other_rows())
