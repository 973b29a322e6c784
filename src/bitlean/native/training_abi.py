"""csrc/training_api.h, mirrored."""

import ctypes
from ctypes import POINTER, c_double, c_int64, c_void_p

from bitlean.native.abi import (
    Attention,
    Convolution,
    DeltaRule,
    Linear,
    Norm,
    Rows,
    Runtime,
    Weight,
    fields,
)

KEPT_INT8, KEPT_BLOCK, KEPT_BLOCK_BYTES = 3, 128, 160


class Dropout(ctypes.Structure):
    _fields_ = (("probability", c_double), ("seed", c_int64))


class Packing(ctypes.Structure):
    _fields_ = (
        ("parts", POINTER(Weight)),
        *fields(c_int64, "count is_transposed"),
        ("target", Weight),
        ("absmaxes", c_void_p),
    )


class Gemm(ctypes.Structure):
    _fields_ = (("linear", Linear), ("input", Rows), ("adds", c_int64), ("output", c_void_p))


class WeightGradient(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "grad input"),
        *fields(c_int64, "rows outputs inputs adds"),
        *fields(c_void_p, "weight bias"),
    )


class Adapter(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "rank first_output outputs low_stride"),
        ("scale", c_double),
        ("dropout", Dropout),
        *fields(c_void_p, "down up low of_low of_down of_up"),
    )


class AdapterPass(ctypes.Structure):
    _fields_ = (
        ("adapters", POINTER(Adapter)),
        *fields(c_int64, "count rows inputs outputs is_backward"),
        *fields(c_void_p, "input output"),
    )


class NormPass(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "width is_rms"),
        ("epsilon", c_double),
        ("norm", Norm),
        ("dropout", Dropout),
        *fields(Rows, "input kept"),
        *fields(c_void_p, "residual sum output"),
    )


class NormGradient(ctypes.Structure):
    _fields_ = (("forward", NormPass), *fields(c_void_p, "grad other sum input gain bias"))


class ActivationPass(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "inner is_gated activation"),
        ("dropout", Dropout),
        ("kept", Rows),
        *fields(c_void_p, "input output grad"),
    )


class AttentionPass(ctypes.Structure):
    _fields_ = (
        ("attention", Attention),
        ("is_rounded", c_int64),
        ("epsilon", c_double),
        ("dropout", Dropout),
        ("starts", c_void_p),
        ("count", c_int64),
        *fields(c_void_p, "positions rope"),
        ("kept", Rows),
        *fields(c_void_p, "qkv context norm_gains by_distance queries_by_bucket keys_by_bucket"),
    )


class ConvolutionPass(ctypes.Structure):
    _fields_ = (
        ("convolution", Convolution),
        ("starts", c_void_p),
        ("count", c_int64),
        *fields(c_void_p, "input output of_input of_taps of_bias"),
    )


class DeltaPass(ctypes.Structure):
    _fields_ = (
        ("rule", DeltaRule),
        ("starts", c_void_p),
        ("count", c_int64),
        *fields(c_void_p, "input gates output errors of_input of_gates"),
    )


class CrossEntropy(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "logits labels"),
        *fields(c_int64, "rows width"),
        ("losses", c_void_p),
    )


class Checksum(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_int64), ("result", POINTER(ctypes.c_uint64)))


_JOBS = {
    "checksum": Checksum,
    "pack_panels": Packing,
    "packed_gemm": Gemm,
    "gradient_of_weight": WeightGradient,
    "through_adapters": AdapterPass,
    "gradient_of_adapters": AdapterPass,
    "norm_forward": NormPass,
    "norm_backward": NormGradient,
    "activation_pass": ActivationPass,
    "attention_forward": AttentionPass,
    "attention_backward": AttentionPass,
    "convolution_forward": ConvolutionPass,
    "convolution_backward": ConvolutionPass,
    "delta_forward": DeltaPass,
    "delta_backward": DeltaPass,
    "cross_entropy": CrossEntropy,
}
ARGUMENTS = {f"bitlean_{name}": (POINTER(Runtime), POINTER(job)) for name, job in _JOBS.items()}
