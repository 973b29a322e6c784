"""From the arguments of `Encoder.from_pretrained` to a model, and what goes with it."""

import os
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

from bitlean.checkpoints.encoder_folder import SavedEncoder
from bitlean.checkpoints.opening import open_encoder
from bitlean.encoder.metadata import Metadata
from bitlean.encoder.pipeline import Pipeline
from bitlean.encoder.quantization import Quantization
from bitlean.engine.default_quant import DEFAULT_QUANT
from bitlean.engine.interface import Placement
from bitlean.engine.model import Model, Options
from bitlean.engine.weights import Plan
from bitlean.files.hub import HubOptions
from bitlean.formats.floats import KERNEL_DTYPES
from bitlean.native.library import select_kernels
from bitlean.native.threads import checked_threads
from bitlean.tensorrt_llm.config import automatic_dtype
from bitlean.tensorrt_llm.mapping import Mapping, check_mapping
from bitlean.tensorrt_llm.quant_config import QuantConfig
from bitlean.torch_edge import torch_side

_LEAST_LENGTH = 8


class Loaded(NamedTuple):
    pipeline: Pipeline
    mapping: Mapping
    quant_config: QuantConfig | None  # if the scheme was given as one


def load(
    name_or_folder: str | os.PathLike[str],
    hub: HubOptions,
    quant: str | QuantConfig | None,
    mapping: Mapping | None,
    device: Any,
    dtype: Any,
    threads: int | None,
    max_length: int | None,
    token_budget: int,
) -> Loaded:
    quantization = Quantization.of(quant)
    check_mapping(mapping := mapping or Mapping())
    placement = _placement(device, dtype, threads, has_ranks=mapping.world_size > 1)
    for name, value in (("token_budget", token_budget), ("max_length", max_length or 1)):
        if type(value) is not int or value < 1:
            raise ValueError(f"{name} must be a whole number from 1 on, not {value!r}")
    source = open_encoder(name_or_folder, hub)
    if dtype is None and placement.device != "cpu":
        own = automatic_dtype(source.config, source.spec)
        placement = placement._replace(dtype=own if own in KERNEL_DTYPES else "float32")
    metadata = Metadata(source, placement.threads)
    stored = source.scheme if isinstance(source, SavedEncoder) else None
    if isinstance(source, SavedEncoder):
        saved = metadata.saved.quant or stored
        agrees = quant is DEFAULT_QUANT or quant in (saved, stored)
        if stored and (not agrees or mapping.tp_size > 1):
            raise ValueError(
                f"{source.path} was saved in {stored}, for one process: leave out quant and "
                "mapping, or load the float model that it came from"
            )
        if agrees:
            quant, quantization = saved, Quantization(stored)
    elif quant is DEFAULT_QUANT:
        quantization = Quantization.default_for(source.spec)
    source.spec.shard(mapping.tp_size)  # which refuses a size that does not fit
    in_float, ranks = quantization.in_float(source.spec), None
    max_length = _max_length(max_length, metadata, source.spec.max_length)
    if mapping.world_size > 1:
        ranks = torch_side("tensor parallelism").Ranks(
            mapping.world_size, mapping.rank, placement.device
        )
        mapping = replace(mapping, rank=ranks.own)

    # What a quantized folder has in float was left so on purpose.
    scheme = None if stored else quantization.scheme
    plan = Plan(
        scheme,
        table=scheme and "float16",
        keeps_stored=bool(stored),
        in_float=in_float,
        block=quantization.block,
        rank=mapping.rank,
        ranks=mapping.tp_size,
    )
    model = Model.load(source, plan, Options(quantization.scheme, placement, token_budget), ranks)
    quant_config = quant if isinstance(quant, QuantConfig) else None
    return Loaded(Pipeline(model, metadata, max_length), mapping, quant_config)


def _placement(device: Any, dtype: Any, threads: int | None, has_ranks: bool) -> Placement:
    name = "cpu"
    if str(device) != "cpu":
        name = torch_side(f"the device {device}").device_name(device, has_ranks)
    allowed = KERNEL_DTYPES if name != "cpu" or select_kernels().name == "triton" else ("float32",)
    if (dtype_name := str(dtype or "float32").removeprefix("torch.")) not in allowed:
        choices = ", ".join(f"torch.{one}" for one in allowed)
        raise ValueError(f"on {name}, dtype must be None or one of [{choices}], not {dtype!r}")
    if threads is not None and name != "cpu":
        raise ValueError(f"threads are for the CPU, and not for {name}: leave them out")
    return Placement(name, dtype_name, checked_threads(threads))


def _max_length(given: int | None, metadata: Metadata, most: int) -> int:
    if given is not None:
        if not _LEAST_LENGTH <= given <= most:
            raise ValueError(f"for this model, max_length must be from {_LEAST_LENGTH} to {most}")
        return given
    if 0 < (wanted := metadata.wanted_length()) < _LEAST_LENGTH:
        message = f"{metadata.path} asks for {wanted} tokens, and {_LEAST_LENGTH} are read"
        warnings.warn(message, stacklevel=4)
    return min(max(wanted or most, _LEAST_LENGTH), most)
