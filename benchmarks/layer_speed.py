"""One 4096 x 4096 layer, on 1 row and on 256, with weights that come from memory."""

import copy
import itertools
import math
import statistics
from unittest import mock

import bitsandbytes as bnb
import torch
from torch import nn
from torchao.quantization import (
    Int8DynamicActivationInt8WeightConfig,
    Int8WeightOnlyConfig,
    quantize_,
    to_nf4,
)
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

import bitlean
from benchmarks.timing import milliseconds, ratio, time_in_turns

SIZE = 4096
OURS = ("int8", "nf4", "nf4, bf16")
# Each contender goes round copies of its weight that fill the last-level cache several times.
BYTES_IN_ROTATION = 256 << 20


def ours(scheme):
    return lambda layer: bitlean.quantize(layer, scheme)


def in_bf16(module):
    """The input is cast beforehand, as it would be in a bf16 model."""
    module.input_dtype = torch.bfloat16
    return module


def bnb_layer(layer, make):
    theirs = make(SIZE, SIZE, False)
    theirs.load_state_dict(layer.state_dict())
    return theirs.to("cpu").eval()


def bnb_int8(layer):
    return bnb_layer(layer, lambda *sizes: bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False))


def bnb_int8_by_floats(layer):
    """As it multiplies on AVX2. On AVX-512 it takes torch._int_mm, which is slow without VNNI."""
    theirs = bnb_int8(layer)
    return Call(
        mock.patch("torch._int_mm", lambda a, b: (a.float() @ b.float()).int())(theirs.forward)
    )


def bnb_nf4(dtype):
    def make(layer):
        theirs = bnb_layer(layer, lambda *sizes: bnb.nn.Linear4bit(*sizes, dtype, True, "nf4"))
        theirs.input_dtype = dtype
        return theirs

    return make


class Call:
    def __init__(self, function, input_dtype=torch.float32):
        self.function, self.input_dtype = function, input_dtype

    def __call__(self, input):
        return self.function(input)


def torchao_int8(config, dtype):
    def make(layer):
        quantize_(layer.to(dtype), config())
        return Call(torch.compile(layer, dynamic=False), dtype)

    return make


def torchao_nf4(layer):
    weight = to_nf4(layer.weight.detach())
    return Call(lambda input: compiled_nf4(input, weight))


compiled_nf4 = torch.compile(linear_nf4, dynamic=False)


def bare_onednn(layer):
    """Only the product: its weight is packed, and its input is already uint8."""
    codes = torch.randint(-127, 128, layer.weight.shape, dtype=torch.int8)
    packed = torch.ops.onednn.qlinear_prepack(codes, None)
    scales, zeros = torch.ones(SIZE), torch.zeros(SIZE, dtype=torch.long)
    rest = (1.0, 0, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], "")
    return Call(lambda input: torch.ops.onednn.qlinear_pointwise(input, *rest), torch.uint8)


# Name: how to make it, its bytes per weight, and which of ours it is set against.
CONTENDERS = {
    "bitlean int8": (ours("int8"), 1, None),
    "bitlean nf4": (ours("nf4"), 0.5, None),
    "bitlean nf4, bf16": (lambda layer: in_bf16(ours("nf4")(layer.bfloat16())), 0.5, None),
    "bitlean int8-weight": (ours("int8-weight"), 1, None),
    "bitlean fp8": (ours("fp8"), 1, None),
    "torch fp32": (lambda layer: layer, 4, "both"),
    "torch bf16": (lambda layer: in_bf16(layer.bfloat16()), 2, "both"),
    "oneDNN int8, bare": (bare_onednn, 1, "int8"),
    "bitsandbytes int8": (bnb_int8, 1, "int8"),
    "bitsandbytes int8, float product": (bnb_int8_by_floats, 1, "int8"),
    "torchao int8, compiled": (
        torchao_int8(Int8DynamicActivationInt8WeightConfig, torch.float32),
        1,
        "int8",
    ),
    "torchao int8 weights, bf16, compiled": (
        torchao_int8(Int8WeightOnlyConfig, torch.bfloat16),
        1,
        "int8",
    ),
    "bitsandbytes nf4, fp32": (bnb_nf4(torch.float32), 0.5, "nf4"),
    "bitsandbytes nf4, bf16": (bnb_nf4(torch.bfloat16), 0.5, "nf4"),
    "torchao nf4, compiled": (torchao_nf4, 0.5, "nf4"),
}


def rotating_call(layers, rows):
    input = torch.randn(rows, SIZE).to(getattr(layers[0], "input_dtype", torch.float32))
    turns = itertools.cycle(layers)
    return lambda: next(turns)(input)


@torch.no_grad()
def run(report, arguments):
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 64
    exact, copies = nn.Linear(SIZE, SIZE, bias=False), {}
    for name, (make, size, _) in CONTENDERS.items():
        count = math.ceil(BYTES_IN_ROTATION / (SIZE * SIZE * size))
        copies[name] = [make(copy.deepcopy(exact)) for _ in range(count)]
    memory = itertools.cycle(torch.ones(BYTES_IN_ROTATION // 4).split(SIZE * SIZE // 4))

    table = {name: [name] for name in CONTENDERS}
    for rows in (1, 256):
        calls = {name: rotating_call(layers, rows) for name, layers in copies.items()}
        if rows == 1:
            for name, layers in copies.items():  # some repack their weight on first use
                for _ in layers:
                    calls[name]()
            calls["read"] = lambda: next(memory).sum()
        times = time_in_turns(calls, rounds=120 if rows == 1 else 61)
        for name, (_, _, against) in CONTENDERS.items():
            table[name].append(milliseconds(times[name]))
            for scheme in OURS:
                is_rival = against in (scheme.partition(",")[0], "both")
                table[name].append(ratio(times, name, f"bitlean {scheme}") if is_rival else "")
        if rows == 1:
            sizes = {"read": 1} | {n: CONTENDERS[n][1] for n in ("bitlean int8", "bitlean nf4")}
            rates = [s * SIZE**2 / statistics.median(times[n].values()) for n, s in sizes.items()]
    over = [f"Over {scheme}" for scheme in OURS]
    report.table("One layer", ["Layer", "1 row", *over, "256 rows", *over], table.values())
    header = ["", "`torch.sum`", "bitlean int8", "bitlean nf4"]
    report.show("Reading memory", header, [["GB/s", *(f"{rate / 1e9:.1f}" for rate in rates)]])
