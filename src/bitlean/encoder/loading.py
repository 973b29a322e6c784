"""From the arguments of `Encoder.from_pretrained` to a model, and what goes with it."""

import os
import warnings
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from bitlean.backends.gpu import checked_device, wants_triton
from bitlean.backends.threads import safe_from_fork
from bitlean.backends.transformer import Weights
from bitlean.convert.hub import HubOptions
from bitlean.encoder.config import DTYPES, BERTConfig
from bitlean.encoder.folders import ModelFolder
from bitlean.encoder.mapping import Mapping, check_mapping
from bitlean.encoder.metadata import Metadata
from bitlean.encoder.quant_config import QuantConfig
from bitlean.encoder.weights import Quantization
from bitlean.runtime.model import Model, Options
from bitlean.runtime.ranks import Ranks, local_rank
from bitlean.runtime.weights import read_weights


class _Unspoken(str):
    """A default that can be told from the same value, given."""


DEFAULT_QUANT = _Unspoken("int8")
_LEAST_LENGTH = 8


class Loaded(NamedTuple):
    config: BERTConfig
    scheme: str | None
    model: Model
    head: str | None
    metadata: Metadata
    max_length: int


def load(
    name_or_folder: str | os.PathLike[str],
    hub: HubOptions,
    quant: str | QuantConfig | None,
    mapping: Mapping | None,
    device: torch.device | str,
    dtype: torch.dtype | None,
    max_length: int | None,
    token_budget: int,
) -> Loaded:
    quantization = Quantization.of(quant)
    check_mapping(mapping := mapping or Mapping())
    device = checked_device(device, local_rank() if mapping.world_size > 1 else None)
    allowed = [torch.float32] + [torch.float16, torch.bfloat16] * (
        device.type != "cpu" or wants_triton(device)
    )
    if dtype not in (None, *allowed):
        raise ValueError(f"on {device}, dtype must be None or one of {allowed}, not {dtype!r}")
    for name, value in (("token_budget", token_budget), ("max_length", max_length or 1)):
        if type(value) is not int or value < 1:
            raise ValueError(f"{name} must be a whole number from 1 on, not {value!r}")
    folder = safe_from_fork(partial(ModelFolder, name_or_folder, hub))
    saved_length = None
    if folder.is_own:
        saved, saved_length = folder.saved_options()
        scheme = folder.own_scheme
        agrees = quant is DEFAULT_QUANT or quant in (saved, scheme)
        if scheme and (not agrees or mapping.tp_size > 1):
            raise ValueError(
                f"{folder.path} was saved in {scheme}, for one process: leave out quant and "
                "mapping, or load the float model that it came from"
            )
        if agrees:
            quant, quantization = saved, Quantization(scheme)
    config, spec = folder.config, folder.spec
    spec.shard(mapping.tp_size)  # which refuses a size that does not fit
    quantization.check(spec)

    ranks = Ranks(mapping.world_size, mapping.rank, device) if mapping.world_size > 1 else None
    config.mapping = mapping = replace(mapping, rank=ranks.own) if ranks else mapping
    config.quantization = quant if isinstance(quant, QuantConfig) else QuantConfig()
    # What a quantized folder has in float was left so on purpose.
    scheme_of = partial((Quantization(None) if folder.own_scheme else quantization).scheme_of, spec)

    def read() -> tuple[Weights, dict[str, torch.Tensor]]:
        with torch.inference_mode(False), torch.device("cpu"):
            return read_weights(
                spec, folder.tensor, scheme_of, quantization.block, mapping.rank, mapping.tp_size
            )

    dtype = dtype or (torch.float32 if device.type == "cpu" else DTYPES[config.dtype])
    options = Options(quantization.scheme, device, dtype, token_budget)
    model = Model(spec, *safe_from_fork(read), options, ranks)
    metadata = Metadata(folder, kind := model.head)
    if max_length is None:
        wanted = metadata.saved_length(saved_length) if saved_length else metadata.max_length
        if 0 < wanted < _LEAST_LENGTH:
            message = f"{folder.path} asks for {wanted} tokens, and {_LEAST_LENGTH} are read"
            warnings.warn(message, stacklevel=3)
        max_length = min(max(wanted or model.max_length, _LEAST_LENGTH), model.max_length)
    elif not _LEAST_LENGTH <= max_length <= model.max_length:
        raise ValueError(
            f"for this model, max_length must be from {_LEAST_LENGTH} to {model.max_length}"
        )
    return Loaded(config, quantization.scheme, model, kind, metadata, max_length)
