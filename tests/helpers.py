import copy
import dataclasses
import os
from contextlib import contextmanager
from unittest import mock

import torch

import bitlean
from bitlean import optim
from bitlean.native.library import select_kernels
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.numerics.schemes import format_for

FAMILIES = ["Adam", "AdamW", "Lion", "SGD", "RMSprop", "Adagrad", "LAMB", "LARS", "AdEMAMix"]

# Between them these reach every kernel.
VARIANTS = {
    "adam": (optim.Adam, {"weight_decay": 0.1, "decoupled_weight_decay": False}),
    "adamw": (optim.AdamW, {}),
    "amsgrad": (optim.AdamW, {"amsgrad": True}),
    "lion": (optim.Lion, {"weight_decay": 0.1}),
    "descent": (optim.SGD, {"weight_decay": 0.1}),
    "momentum": (optim.SGD, {"momentum": 0.9, "dampening": 0.1}),
    "nesterov": (optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
    "rmsprop": (optim.RMSprop, {}),
    "rmsprop_momentum": (optim.RMSprop, {"momentum": 0.9}),
    "rmsprop_centered": (optim.RMSprop, {"centered": True}),
    "rmsprop_both": (optim.RMSprop, {"centered": True, "momentum": 0.9}),
    "adagrad": (optim.Adagrad, {"lr_decay": 0.01, "initial_accumulator_value": 1e-6}),
    "lamb": (optim.LAMB, {"weight_decay": 0.1}),
    "lars": (optim.LARS, {}),
    "ademamix": (optim.AdEMAMix, {"t_alpha": 3, "t_beta3": 3}),
}
SCHEMES = ["int8", "int8-weight", "nf4", "fp4", "fp8", "fp8-e5m2", "int4"]
# Twice the relative error that each scheme's steps give on normal values.
TOLERANCES = dict(zip(SCHEMES, [0.03, 0.02, 0.19, 0.25, 0.06, 0.11, 0.16], strict=True))
ROUND_INPUTS = ("int8", "int4")  # going forward
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def make(variant, params, **options):
    cls, defaults = VARIANTS[variant]
    return cls(params, **{"optim_bits": 8, **defaults, **options})


@contextmanager
def use_kernels(name):
    backend, cap = (name, "") if name in ("reference", "triton") else ("", name)
    with mock.patch.dict(os.environ, BITLEAN_BACKEND=backend, BITLEAN_ISA=cap):
        yield


with use_kernels(""):
    _library = select_kernels().library  # `make gpu-check` may have none
    _built = _library.instruction_sets if _library else []
    # A sandbox may withhold AMX.
    INSTRUCTION_SETS = [n for n in _built if "refuses" not in str(_library.failure_of(n))]
KERNELS = ["reference", *INSTRUCTION_SETS]
# The other sets share their optimizers with one of these.
OPTIMIZER_SETS = [n for n in INSTRUCTION_SETS if n in ("scalar", "avx2", "avx512bw", "neon-base")]


@contextmanager
def use_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def parameter(*shape, dtype=torch.float32):
    return torch.nn.Parameter(torch.randn(shape).to(dtype))


def twin(param):
    return torch.nn.Parameter(param.detach().clone())


def train(optimizer, steps):
    """Step on gradients that depend only on the step's number and the parameter's shape."""
    for step in range(steps) if isinstance(steps, int) else steps:
        generator = torch.Generator().manual_seed(step)
        for group in optimizer.param_groups:
            for param in group["params"]:
                noise = torch.randn(param.shape, generator=generator)
                param.grad = (0.01 * (noise + 0.3)).to(param.device, param.dtype)
        optimizer.step()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def relative_error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm())


def is_quantized(optimizer, param):
    return any(key.endswith("_codes") for key in optimizer.state[param])


def state_bytes(optimizer):
    return sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())


def quantized(floats, scheme, **changes):
    format = dataclasses.replace(format_for(scheme, *floats.shape), **changes)
    return QuantizedWeight.from_floats(floats, format)


def exact_in_groups(*shape):
    """Inputs that every instruction set rounds to the same codes: themselves."""
    values = torch.randint(-8, 9, shape).float()
    for column, value in enumerate((127, 0, -127, 0)):
        values[..., column::32] = value
    return values / 64


def decoded(model):
    """A float copy with the quantized model's values."""
    return bitlean.dequantize(copy.deepcopy(model))


def layer(scheme, inputs, outputs, bias=True):
    return bitlean.quantize(torch.nn.Linear(inputs, outputs, bias), scheme)
