"""`bitlean convert`: write a quantized copy of a model, or one in another layout."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from bitlean.cli.devices import add_device_argument
from bitlean.cli.messages import note
from bitlean.convert.hub import SIDE_FILES, WEIGHT_FILES, model_folder
from bitlean.convert.new_folder import check_replaceable, new_model_folder
from bitlean.convert.report import readable_bytes
from bitlean.errors import UserError, require_hf_extra
from bitlean.formats.schemes import SCHEMES

# What each layout takes.
_OPTIONS = {
    "transformers": ("quant", "skip", "embeddings", "heads"),
    "encoder": ("quant", "skip"),
    "tensorrt-llm": ("tp", "dtype"),
}


def add_command(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "write a quantized copy of a Hugging Face model, or one in another layout"
    parser = add_parser("convert", help=summary, description=summary)
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a hub name; it may be bitsandbytes'")
    add("-o", "--output", metavar="DIR", type=Path, required=True, help="the folder to write")
    add(
        "--layout",
        choices=_OPTIONS,
        default="transformers",
        help="who is to load it (transformers); encoder and tensorrt-llm are for BERT and RoBERTa",
    )
    add("--quant", choices=SCHEMES, help="the scheme (int8, or that of a bitsandbytes model)")
    add("--skip", metavar="NAME", action="append", help="a module to leave in float; repeatable")
    add("--embeddings", action="store_true", help="quantize embedding tables too")
    add("--heads", action="store_true", help="quantize output heads too")
    add("--tp", metavar="N", type=int, help="tensorrt-llm: the ranks to split it for (1)")
    add(
        "--dtype",
        choices=["float16", "bfloat16", "float32"],
        help="tensorrt-llm: of the weights (float16, or the model's bfloat16)",
    )
    add("--overwrite", action="store_true", help="replace the model in DIR")
    add_device_argument(parser, "cpu", "cpu; only the layout transformers quantizes elsewhere")


def _run(arguments: Namespace) -> None:
    for name in sorted({*chain(*_OPTIONS.values())} - {*_OPTIONS[arguments.layout]}):
        if (value := getattr(arguments, name)) is not None and value is not False:
            raise UserError(
                f"--layout {arguments.layout} takes no --{name}: leave out one of the two"
            )
    if arguments.device.type != "cpu" and arguments.layout != "transformers":
        raise UserError(f"--layout {arguments.layout} is written on the CPU: leave out --device")
    if Path(arguments.model).expanduser().resolve() == arguments.output.resolve():
        raise UserError("converting in place would lose the original: give -o another folder")
    check_replaceable(arguments.output, arguments.overwrite)
    source = model_folder(arguments.model, SIDE_FILES + WEIGHT_FILES, whole=True)
    if arguments.layout == "transformers":
        require_hf_extra("convert", "transformers", "accelerate")
        from bitlean.cli.quantized_copy import write_quantized_copy  # slow to import

        made = write_quantized_copy(source, arguments)
    else:
        try:
            made = _write_encoder(source, arguments)
        except (ValueError, NotImplementedError, ModuleNotFoundError) as error:
            raise UserError(str(error)) from error
    sizes = [
        sum(p.stat().st_size for p in f.glob("*.safetensors")) for f in (source, arguments.output)
    ]
    print(f"{arguments.output}: {made}, from {' to '.join(map(readable_bytes, sizes))}")


def _write_encoder(source: Path, arguments: Namespace) -> str:
    from bitlean.encoder import Encoder, tensorrt_llm
    from bitlean.encoder.folders import ModelFolder
    from bitlean.encoder.weights import Quantization

    note(f"converting {arguments.model}")
    if arguments.layout == "tensorrt-llm":
        ranks = 1 if arguments.tp is None else arguments.tp
        if ranks < 1:
            raise UserError("--tp must be 1 or more")
        tensorrt_llm.export(ModelFolder(source), arguments.output, ranks, arguments.dtype)
        return f"{ranks} rank{'s' * (ranks > 1)} in TensorRT-LLM's layout"
    quant: Any = arguments.quant or "int8"
    if arguments.skip:
        quant = Quantization(quant, tuple(arguments.skip))
    encoder = Encoder.from_pretrained(source, quant)
    # Alone, save_pretrained would refuse to replace another kind of model, even with --overwrite.
    with new_model_folder(arguments.output) as folder:
        encoder.save_pretrained(folder)
    return f"an encoder in {encoder.quant}"
