"""TensorList's arithmetic beside a list comprehension over the same tensors."""

from functools import partial

import torch

from benchmarks.timing import speedup, time_in_turns
from bitlean import TensorList

BATCHES = {
    "4 small": [(8, 4 + index) for index in range(4)],
    "64 small": [(8, 4 + index) for index in range(64)],
    "4 video latents": [(16, 5 + index, 30, 52) for index in range(4)],
}
EXPRESSIONS = {
    "x * 2": (lambda x: x * 2, lambda x: [u * 2 for u in x]),
    "x + x": (lambda x: x + x, lambda x: [u + v for u, v in zip(x, x, strict=True)]),
    "1 - x": (lambda x: 1 - x, lambda x: [1 - u for u in x]),
    "x ** 2": (lambda x: x**2, lambda x: [u**2 for u in x]),
    "-x": (lambda x: -x, lambda x: [-u for u in x]),
}


def repeat(function, argument):
    for _ in range(20):
        function(argument)


def rows():
    for name, shapes in BATCHES.items():
        for tracks in (False, True):
            tensors = [torch.randn(shape, requires_grad=tracks) for shape in shapes]
            row = [f"{name}, with gradients" if tracks else name]
            for ours, loop in EXPRESSIONS.values():
                calls = {
                    "bitlean": partial(repeat, ours, TensorList(tensors)),
                    "loop": partial(repeat, loop, tensors),
                }
                row.append(f"{speedup(time_in_turns(calls), 'loop'):.2f}x")
            yield row


def run(report, arguments):
    header = ["Items", *(f"`{expression}`" for expression in EXPRESSIONS)]
    report.show("TensorList's speed over a plain loop's", header, rows())
