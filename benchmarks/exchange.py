"""What sharing a gigabyte of bfloat16 between two libraries costs."""

import itertools
import statistics
from functools import partial

import ml_dtypes
import numpy as np
import psutil

from benchmarks.timing import time_in_turns
from bitlean.interop import to_numpy, to_paddle, to_torch

CONVERSIONS = {"NumPy": to_numpy, "torch": to_torch, "Paddle": to_paddle}


def rows():
    array = np.ones(2**29, ml_dtypes.bfloat16)
    for source, target in itertools.permutations(CONVERSIONS, 2):
        convert = CONVERSIONS[target]
        convert(CONVERSIONS[source](array[:2]))  # pages in the libraries' code
        value = CONVERSIONS[source](array)
        before = psutil.Process().memory_info().rss
        converted = convert(value)
        growth = psutil.Process().memory_info().rss - before
        del converted
        seconds = statistics.median(time_in_turns({"": partial(convert, value)})[""].values())
        yield [f"{source} to {target}", f"{growth:,} B", f"{seconds * 1e6:.0f} µs"]


def run(report, arguments):
    report.show("Converting 1 GiB", ["Route", "Growth of resident memory", "Time"], rows())
