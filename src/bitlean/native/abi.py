"""csrc/api.h, mirrored. A structure holds addresses, and keeps no tensor alive."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_float, c_int32, c_int64, c_uint32, c_void_p
from typing import Any

from bitlean.formats.floats import KERNEL_DTYPES
from bitlean.formats.layouts import GROUP_TYPES, PARTS, GroupType

VERSION = 14
DTYPES = {name: number for number, name in enumerate(KERNEL_DTYPES)}
MAX_THREADS = 256
OUT_OF_MEMORY, THREADS_FAILED, SUM_FAILED, UNKNOWN_FORMAT = range(1, 5)
KINDS = {"int8": 0, "int8-weight": 0, "nf4": 1, "fp4": 1, "fp8": 2, "fp8-e5m2": 3}
KINDS |= dict.fromkeys(GROUP_TYPES, 11)
INT8_PANELS, FLOAT_PANELS, FLOAT_ROWS = 4, 5, 8
MAX_SLOTS, MAX_COEFFICIENTS = 3, 8
MAX_FIRST_LINEARS = 4

SumOverRanks = ctypes.CFUNCTYPE(c_int32, POINTER(c_float), c_int64)


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    """A run of a structure's fields that have one type."""
    return [(name, kind) for name in names.split()]


class Runtime(ctypes.Structure):
    _fields_ = (("parallel_for", c_void_p), *fields(c_int32, "threads isa"))


class Update(ctypes.Structure):
    _fields_ = (
        *fields(c_int32, "rule stochastic_rounding"),
        ("noise_phase", c_uint32),
        *fields(c_float, "grad_scale l2 direction_decay retention rate"),
        ("coefficients", c_float * MAX_COEFFICIENTS),
    )


class StepJob(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "update grad gate param geometry"),
        *fields(c_int64, "dtype storage seed rows row_length"),
        ("slots", c_void_p * (2 * MAX_SLOTS)),
    )


class Groups(ctypes.Structure):
    _fields_ = (*fields(c_int64, " ".join(GroupType._fields)),)


class Weight(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "kind first_row rows stored_rows columns"),
        *fields(c_int64, "rotation has_signs run_norm block_shift outlier_count"),
        *((name, c_void_p) for name in PARTS),
        ("groups", Groups),
    )


class Rows(ctypes.Structure):
    _fields_ = (("data", c_void_p), *fields(c_int64, "dtype count"))


class Linear(ctypes.Structure):
    _fields_ = (("weight", Weight), ("bias", c_void_p), ("slot", c_int64))


MAX_PARTS, MAX_RANK = 3, 512


class LowRank(ctypes.Structure):
    _fields_ = (*fields(c_int64, "rank first_output outputs"), *fields(c_void_p, "down up"))


class Adapted(ctypes.Structure):
    _fields_ = (("parts", LowRank * MAX_PARTS),)


class Norm(ctypes.Structure):
    _fields_ = (*fields(c_void_p, "gain bias"),)


class Norms(ctypes.Structure):
    _fields_ = (*fields(Norm, "input output sum"),)


class Relative(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "reach bucket_count"),
        *fields(c_void_p, "bias buckets keys queries"),
    )


class AttentionExtras(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "has_gate values_are_keys shares_keys"),
        ("value_norm", Norm),
        ("sinks", c_void_p),
        ("growth", c_double),
        ("growth_length", c_int64),
    )


class Attention(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "heads kv_heads head_size before after rope"),
        ("divisor", c_double),
        *fields(Norm, "query_norm key_norm"),
        ("relative", Relative),
        ("unturned", c_int64),
        ("extras", AttentionExtras),
    )


class Convolution(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "channels tap_count is_gated activation"),
        *fields(c_void_p, "taps bias"),
    )


class DeltaRule(ctypes.Structure):
    _fields_ = (*fields(c_int64, "key_heads value_heads key_size value_size"),)


class DeltaNet(ctypes.Structure):
    _fields_ = (("rule", DeltaRule), *fields(c_void_p, "decay_rates step_bias"), ("norm", Norm))


class Experts(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "count chosen is_sigmoid normalizes"),
        *fields(c_double, "scale limit sharpness"),
        ("routers", Linear * 2),
        *fields(c_void_p, "choice_bias scales"),
        *fields(POINTER(Linear), "gates ups downs"),
        *fields(Norm, "router_input input output shared_output"),
    )


class Sublayer(ctypes.Structure):
    _fields_ = (
        ("kind", c_int64),
        ("norms", Norms),
        ("output_scale", c_double),
        ("first", Linear * MAX_FIRST_LINEARS),
        ("last", Linear),
        ("activation", c_int64),
        ("attention", Attention),
        ("convolution", Convolution),
        ("delta_net", DeltaNet),
        ("experts", Experts),
    )


class Block(ctypes.Structure):
    _fields_ = (("sublayers", POINTER(Sublayer)), ("count", c_int64), ("scale", c_double))


class LayerInputs(ctypes.Structure):
    _fields_ = (("size", c_int64), ("words", Weight), ("projection", Linear), ("norm", Norm))


class Model(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "hidden is_rms"),
        *fields(c_double, "epsilon embedding_scale"),
        *fields(Rows, "words positions types"),
        ("quantized_words", Weight),
        *fields(Norm, "embedding_norm final_norm"),
        ("blocks", POINTER(Block)),
        *fields(c_int64, "block_count rank"),
        ("sum_over_ranks", SumOverRanks),
        ("layer_inputs", LayerInputs),
    )


class Cache(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "pages first_pages"),
        ("pools", c_int64),
        *fields(c_void_p, "states places"),
        ("is_rounded", c_int64),
    )


class Batch(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "words positions types starts"),
        ("count", c_int64),
        ("ropes", POINTER(c_void_p)),
        ("rope_rows", c_void_p),
        ("poolings", POINTER(c_int32)),
        *fields(c_int64, "pooling_count unpooled"),
        ("output", c_void_p),
        ("cache", POINTER(Cache)),
        ("head", POINTER(Weight)),
        *fields(c_void_p, "logit_starts adapters"),
    )


_RUNTIME, _WEIGHT, _ROWS = POINTER(Runtime), POINTER(Weight), POINTER(Rows)
# Each returns an int32.
ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "bitlean_join_strings": (c_void_p, POINTER(c_int64), c_int64, c_void_p),
    "bitlean_find_rule": (c_char_p,),
    "bitlean_optimizer_step": (_RUNTIME, c_void_p, c_int64),
    "bitlean_optimizer_measure": (_RUNTIME, c_void_p, c_int64, c_void_p),
    "bitlean_linear": (_RUNTIME, _WEIGHT, _ROWS, c_void_p, c_int64, c_void_p),
    "bitlean_linear_backward": (_RUNTIME, _WEIGHT, _ROWS, c_void_p),
    "bitlean_rounded_linear": (_RUNTIME, _WEIGHT, _ROWS, c_void_p, c_void_p),
    "bitlean_rounded_backward": (_RUNTIME, _WEIGHT, _ROWS, c_void_p),
    "bitlean_weight_gradient": (_RUNTIME, _WEIGHT, _ROWS, _ROWS),
    "bitlean_quantize": (_RUNTIME, _ROWS, _WEIGHT, c_void_p),
    "bitlean_dequantize": (_RUNTIME, _WEIGHT, c_void_p),
    "bitlean_run_at_peak": (_RUNTIME, c_int64),
    "bitlean_panel_width": (_RUNTIME,),
    "bitlean_forward": (_RUNTIME, POINTER(Model), POINTER(Batch), c_void_p, POINTER(c_int64)),
}


def check_status(status: int) -> None:
    if status == OUT_OF_MEMORY:
        raise MemoryError("a kernel could not allocate its workspace: free some memory")
    if status == UNKNOWN_FORMAT:
        raise NotImplementedError(
            "the native library has no kernel for this weight's format: reinstall bitlean"
        )
    if status:
        raise RuntimeError("torch's thread pool failed in a kernel: try torch.set_num_threads(1)")
