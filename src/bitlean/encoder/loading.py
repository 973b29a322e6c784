"""From the arguments of `Encoder.from_pretrained` to a network, and what goes with it."""

import os
import warnings
from typing import NamedTuple

import torch

from bitlean.backends.gpu import checked_device, wants_triton
from bitlean.convert.hub import HubOptions
from bitlean.encoder.config import BERTConfig
from bitlean.encoder.folders import ModelFolder
from bitlean.encoder.layout import check_divides, head_of
from bitlean.encoder.mapping import Mapping
from bitlean.encoder.metadata import Metadata
from bitlean.encoder.network import Network
from bitlean.encoder.quant_config import QuantConfig
from bitlean.encoder.ranks import Ranks, check_mapping
from bitlean.encoder.weights import Quantization, read_weights


class _Unspoken(str):
    """A default that can be told from the same value, given."""


DEFAULT_QUANT = _Unspoken("int8")
_LEAST_LENGTH = 8


class Loaded(NamedTuple):
    config: BERTConfig
    scheme: str | None
    network: Network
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
    mapping, device = mapping or Mapping(), checked_device(device)
    allowed = [torch.float32] + [torch.float16, torch.bfloat16] * (
        device.type != "cpu" or wants_triton(device)
    )
    if dtype not in (None, *allowed):
        raise ValueError(f"on {device}, dtype must be None or one of {allowed}, not {dtype!r}")
    check_mapping(mapping)
    for name, value in (("token_budget", token_budget), ("max_length", max_length or 1)):
        if type(value) is not int or value < 1:
            raise ValueError(f"{name} must be a whole number from 1 on, not {value!r}")
    folder = ModelFolder(name_or_folder, hub)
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
    check_divides(folder.config, mapping.tp_size)

    config = folder.config
    ranks = Ranks(mapping, device) if mapping.world_size > 1 else None
    with torch.inference_mode(False), torch.device("cpu"):
        body, head = read_weights(
            folder, quantization, ranks.mapping.rank if ranks else 0, mapping.tp_size
        )
        config.mapping = ranks.mapping if ranks else mapping
        config.quantization = quant if isinstance(quant, QuantConfig) else QuantConfig()
        network = Network(config, body, head, device, dtype, ranks, token_budget)
    kind = getattr(network, "head", None) or head_of(config)
    metadata = Metadata(folder, network.engine, kind)
    if max_length is None:
        wanted = metadata.saved_length(saved_length) if saved_length else metadata.max_length
        if 0 < wanted < _LEAST_LENGTH:
            message = f"{folder.path} asks for {wanted} tokens, and {_LEAST_LENGTH} are read"
            warnings.warn(message, stacklevel=3)
        max_length = min(max(wanted or network.max_length, _LEAST_LENGTH), network.max_length)
    elif not _LEAST_LENGTH <= max_length <= network.max_length:
        raise ValueError(
            f"for this model, max_length must be from {_LEAST_LENGTH} to {network.max_length}"
        )
    return Loaded(config, quantization.scheme, network, kind, metadata, max_length)
