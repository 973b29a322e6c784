"""Saving and loading any module, quantized or not."""

import os
from collections import OrderedDict
from pathlib import Path
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from bitlean.checkpoints.tensors import weight_files
from bitlean.convert.files import Checkpoint, write_tensors
from bitlean.convert.hosts import update_config
from bitlean.convert.quantization import Model, install
from bitlean.convert.sites import Site, tied_sites
from bitlean.errors import CheckpointError
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.nn.weight_state import with_threshold

FILE_NAME = "bitlean.safetensors"

Floats = TypeVar("Floats", bound=Tensor)


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write the model's parameters and buffers to bitlean.safetensors in `folder`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"save takes a model, then a folder, not a {type(model).__name__} first")
    state = model.state_dict()
    for key, value in state.items():
        if type(value) is not Tensor or value.is_meta or value.layout is not torch.strided:
            raise ValueError(
                f"cannot save {key}: a checkpoint holds only dense, plain tensors with values. "
                "Leave it out of the state_dict, or load or convert it first"
            )
    write_tensors(Path(folder, FILE_NAME), state)


def load(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Load what `save`, transformers or bitsandbytes wrote into the model, and return it.

    The model may be in float, quantized, or on the meta device. It takes the schemes of a quantized
    checkpoint, and keeps its own dtypes and devices. One that does not fit changes nothing.
    """
    # A transformers model that is built on the meta device may not have tied its weights yet.
    groups = tied_sites(
        model, getattr(model, "all_tied_weights_keys", None) if _is_meta(model) else None
    )
    checkpoint = Checkpoint(weight_files(Path(folder), FILE_NAME))
    state = checkpoint.tensors
    for sites in groups:
        _match_ties(sites, state)
    _check_fit(model, checkpoint, groups, folder)

    own_state = model.state_dict(keep_vars=True)
    takes_schemes = checkpoint.is_quantized()
    for sites in groups:
        if (key := sites[0].key) not in state:
            continue
        old, new = sites[0].weight, state[key]
        if isinstance(new, QuantizedWeight):
            new = with_threshold(new, sites[0].threshold or new.threshold)
            install(sites, _copy_like(old, new.with_tensors(Tensor.clone)).as_parameter())
        elif isinstance(old, QuantizedWeight) and takes_schemes:
            install(sites, nn.Parameter(_copy_like(old, new.clone())))
        elif old.is_meta and not isinstance(old, QuantizedWeight):
            parameter = nn.Parameter(_copy_like(old, new.clone()), old.requires_grad)
            for site in sites:
                setattr(site.module, site.name, parameter)
        elif old.is_meta:
            install(sites, torch.empty_like(old, device="cpu").as_parameter())  # type: ignore[attr-defined]
    for key, buffer in model.named_buffers(remove_duplicate=False):
        if buffer.is_meta and key in state:
            path, _, name = key.rpartition(".")
            setattr(model.get_submodule(path), name, torch.empty_like(buffer, device="cpu"))

    rest = OrderedDict((k, v) for k, v in state.items() if not isinstance(v, QuantizedWeight))
    rest._metadata = getattr(own_state, "_metadata", None)  # type: ignore[attr-defined]
    model.load_state_dict(rest, strict=False)
    update_config(model)
    return model


def _is_meta(model: nn.Module) -> bool:
    return isinstance(model, nn.Module) and all(param.is_meta for param in model.parameters())


def _copy_like(old: Tensor, new: Floats) -> Floats:
    return cast(Floats, new.to("cpu" if old.is_meta else old.device, old.dtype))


def _match_ties(sites: list[Site], state: dict[str, Tensor]) -> None:
    """transformers saves a tied weight under one name, and bitsandbytes turns Conv1D's round."""
    saved = next((state[site.key] for site in sites if site.key in state), None)
    if saved is not None:
        if isinstance(saved, QuantizedWeight) and sites[0].transposed and not saved.transposed:
            saved = saved.T
        state.update(dict.fromkeys((site.key for site in sites), saved))


def _check_fit(
    model: nn.Module, checkpoint: Checkpoint, groups: list[list[Site]], folder: object
) -> None:
    saved, wanted = checkpoint.tensors, model.state_dict(keep_vars=True)
    sites = {site.key: site for sites in groups for site in sites}
    problems = [f"it lacks {key}" for key in wanted if key not in saved]
    problems += [f"the model has no {key}" for key in saved if key not in wanted]
    for key in filter(saved.__contains__, wanted):
        new, old = saved[key], wanted[key]
        if not isinstance(old, Tensor) or nn.parameter.is_lazy(old):
            continue
        if new.shape != old.shape:
            problems.append(f"{key} is {tuple(new.shape)}, and the model's {tuple(old.shape)}")
        elif old.is_floating_point() and not new.is_floating_point():
            problems.append(f"{key} is {new.dtype}, without any scales")
        elif isinstance(new, QuantizedWeight) and key not in sites:
            problems.append(f"{key} is quantized, and no parameter of the model")
    if problems:
        files = ", ".join(sorted({str(path) for path in checkpoint.files.values()})[:2]) or folder
        more = f"; and {len(problems) - 3} more" if problems[3:] else ""
        raise CheckpointError(
            f"{files} does not fit this model: {'; '.join(problems[:3])}{more}. Build the model as "
            "it was when it was saved. transformers renames some models' weights, and then only "
            "from_pretrained or load_bitsandbytes reads its files"
        )
