"""The work of `bitlean convert --quant`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import transformers

import bitlean
from bitlean.backends.arrays import to_matrix
from bitlean.backends.matrix import Matrix
from bitlean.checkpoints.opening import is_language_model, open_decoder
from bitlean.checkpoints.rounding import quantized
from bitlean.checkpoints.source import Source
from bitlean.checkpoints.tensors import weight_files
from bitlean.cli.calibrating import fitter
from bitlean.cli.messages import note, noting, refusing
from bitlean.convert.sites import sites_of
from bitlean.data.messages import listed
from bitlean.engine.floats import floats_of
from bitlean.engine.importance import importances
from bitlean.errors import CheckpointError, UserError
from bitlean.files.atomic import writing
from bitlean.files.hub import side_files
from bitlean.files.json_files import read_json
from bitlean.files.new_folder import copy_files, new_model_folder
from bitlean.formats.quantized import Quantized
from bitlean.integrations.transformers import BitleanConfig, load_bitsandbytes
from bitlean.integrations.transformers.bitsandbytes_models import is_bitsandbytes
from bitlean.integrations.transformers.model_sizes import check_sizes
from bitlean.models import LANGUAGE_FAMILIES
from bitlean.models.layout import entries_of
from bitlean.nn.quantized_weight import QuantizedWeight, unknown_error
from bitlean.training.pretrained import NO_REMOTE_CODE

_CPU = torch.device("cpu")


def write_quantized_copy(source: Path, arguments: Namespace) -> str:
    """Return what was made, in words."""
    weight_files(source)  # refuses pickles
    with new_model_folder(arguments.output) as folder:
        with refusing(), noting("convert"):
            matrices = _calibrated(source, arguments)
        model = _load_quantized(source, arguments)
        for site in sites_of(model):
            if isinstance(old := site.weight, QuantizedWeight) and site.key in matrices:
                new = QuantizedWeight(matrices[site.key], old.dtype, False, unknown_error(_CPU))
                site.install(torch.nn.Parameter(new.to(old.device), requires_grad=False))
        with writing(folder / "model.safetensors"):
            model.save_pretrained(folder)
        copy_files(side_files(source), source, folder)

    layers = bitlean.summary(model).layers
    if in_float := [layer.name for layer in layers if layer.scheme is None]:
        note(f"left in float: {listed(in_float, limit=4)}")
    note("import bitlean.integrations.transformers, and from_pretrained loads it")
    return f"{len(layers) - len(in_float)} layers in {model.config.quantization_config.scheme}"


def _calibrated(folder: Path, arguments: Namespace) -> dict[str, Matrix]:
    """By transformers' names."""
    if arguments.quant != "int4":
        return {}
    config = read_json(folder / "config.json")
    is_plain = not (arguments.skip or config.get("quantization_config"))
    if not (is_plain and is_language_model(config) and (folder / "tokenizer.json").is_file()):
        families = ", ".join(LANGUAGE_FAMILIES)
        limit = f"only float language models of {families} are calibrated, without --skip"
        if arguments.calibration or arguments.distill_steps:
            raise UserError(f"{limit}: leave out --calibration and --distill-steps")
        if not arguments.no_calibration:
            note(f"Each weight is rounded alone: {limit}.")
        return {}
    source = open_decoder(folder)
    matrices = _rounded(source) if arguments.no_calibration else fitter(source, "int4", arguments)()
    return {
        f"{prefix}.{name}.weight": to_matrix(matrix)
        for prefix in source.spec.prefixes
        for entry in entries_of(source.spec)
        for name, matrix in zip(entry.module.sources[0], matrices.get(entry.name, ()), strict=False)
    }


def _rounded(source: Source) -> dict[str, list[Quantized]]:
    """As a Decoder rounds them at load."""
    importance = importances(source, "int4")
    return {
        entry.name: [
            quantized(floats_of(source, entry, [piece]), "int4", importance=importance[entry.name])
            for piece in source.pieces(entry)
        ]
        for entry in entries_of(source.spec)
        if entry.name in importance and entry.module.role == "linear"
    }


def _load_quantized(source: Path, arguments: Namespace) -> Any:
    config = read_json(source / "config.json")
    existing = config.get("quantization_config") or {}
    options: dict[str, Any] = NO_REMOTE_CODE | {"output_loading_info": True}
    if arguments.device != "cpu":
        options["device_map"] = arguments.device
    # transformers raises many kinds of error for a model that it cannot read.
    try:
        model_class = _model_class(config)
        check_sizes(source)
        if existing:
            _check_can_keep(existing, arguments)
            model, loading = load_bitsandbytes(model_class, source, **options)
        else:
            wanted = BitleanConfig(
                arguments.quant or "int8",
                skip=arguments.skip,
                embeddings=arguments.embeddings,
                heads=arguments.heads,
            )
            model, loading = model_class.from_pretrained(
                source, quantization_config=wanted, **options
            )
    except (UserError, CheckpointError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot convert {arguments.model}: {cause}") from error
    if missing := sorted(key for key in loading["missing_keys"] if "pooler." not in key):
        raise UserError(
            f"the weights of {arguments.model} do not fit its config.json: {listed(missing, 2)} "
            "would start at random. Fetch or export the model again"
        )
    if loading["unexpected_keys"] and not config.get("architectures"):
        raise UserError(
            f"{listed(sorted(loading['unexpected_keys']), 2)} would be lost, since config.json "
            'does not say what the model is: add "architectures" to it'
        )
    return model


def _model_class(config: dict[str, Any]) -> Any:
    """The class that saved it, so that its head is kept."""
    name = (config.get("architectures") or ["AutoModel"])[0]
    found = getattr(transformers, name, None)
    if name == "AutoModel" or (
        isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    ):
        return found
    raise UserError(
        f"transformers has no architecture {name!r}, and bitlean runs no code from a model's "
        "folder: upgrade transformers, or load it yourself and call bitlean.quantize"
    )


def _check_can_keep(existing: dict[str, Any], arguments: Namespace) -> None:
    """Rounding twice would add to the error, so a quantized model keeps its values."""
    if not is_bitsandbytes(existing):
        raise UserError(
            f"{arguments.model} is already quantized, by {existing.get('quant_method')}: convert "
            "the float model that it came from"
        )
    scheme = "int8" if existing.get("load_in_8bit") else existing.get("bnb_4bit_quant_type", "fp4")
    changes_layers = arguments.skip or arguments.embeddings or arguments.heads
    if arguments.quant not in (None, scheme) or changes_layers:
        raise UserError(
            f"{arguments.model} is already {scheme}, and is converted as it is: leave out --quant, "
            "--skip, --embeddings and --heads, or convert the float model that it came from"
        )
