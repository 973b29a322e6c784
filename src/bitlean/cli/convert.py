"""`bitlean convert`: write a quantized copy of a model, or one in another layout."""

import shlex
from argparse import ArgumentParser, Namespace
from itertools import chain
from pathlib import Path
from typing import Any

from bitlean.cli.devices import add_device_argument
from bitlean.cli.messages import note, noting, refusing
from bitlean.convert.report import readable_bytes
from bitlean.errors import UserError, require_extra, require_hf_extra
from bitlean.files.hub import ADAPTER_FILES, SIDE_FILES, WEIGHT_FILES, model_folder
from bitlean.files.new_folder import check_replaceable, new_model_folder
from bitlean.formats.schemes import SCHEMES

_CALIBRATION = ("calibration", "no_calibration", "distill_steps")
_MOST_STEPS = 10_000
_GGUF_TYPES = {"iq4_nl": "int4", "q4_0": "q4_0", "q8_0": "q8_0", "f16": "float16"}
# What each layout takes.
_OPTIONS = {
    "transformers": ("quant", "skip", "embeddings", "heads", *_CALIBRATION),
    "gguf": ("quant", *_CALIBRATION),
    "encoder": ("quant", "skip"),
    "tensorrt-llm": ("tp", "dtype"),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a hub name; for gguf also an adapter or a GGUF")
    add(
        "-o",
        "--output",
        metavar="PATH",
        type=Path,
        required=True,
        help="the folder or file to write",
    )
    add(
        "--layout",
        choices=_OPTIONS,
        help="who is to load it (transformers, or gguf for such a name)",
    )
    add(
        "--quant",
        type=str.lower,
        choices=[*SCHEMES, *_GGUF_TYPES],
        help="the scheme (int8, or that of a bitsandbytes model), or gguf's type (q8_0)",
    )
    fit = parser.add_mutually_exclusive_group().add_argument
    fit(
        "--calibration",
        metavar="FILE",
        type=Path,
        help="to fit 4 bits to (a fine-tune's data, or own text)",
    )
    fit("--no-calibration", action="store_true", help="round each weight alone, which is quicker")
    help = "that train the scales of 4 bits after calibrating; 0 is quicker (16 for a small model)"
    add("--distill-steps", metavar="N", type=int, help=help)
    add("--skip", metavar="NAME", action="append", help="a module to leave in float; repeatable")
    add("--embeddings", action="store_true", help="quantize embedding tables too")
    add("--heads", action="store_true", help="quantize output heads too")
    add("--tp", metavar="N", type=int, help="tensorrt-llm: the ranks to split it for (1)")
    add(
        "--dtype",
        choices=["float16", "bfloat16", "float32"],
        help="tensorrt-llm: of the weights (float16, or the model's bfloat16)",
    )
    add("--overwrite", action="store_true", help="replace the model at PATH")
    add_device_argument(parser, "cpu", "cpu; only the layout transformers quantizes elsewhere")


def _run(arguments: Namespace) -> None:
    is_gguf = arguments.output.suffix.lower() == ".gguf" and arguments.quant not in SCHEMES
    arguments.layout = arguments.layout or ("gguf" if is_gguf else "transformers")
    for name in sorted({*chain(*_OPTIONS.values())} - {*_OPTIONS[arguments.layout]}):
        if (value := getattr(arguments, name)) is not None and value is not False:
            raise UserError(
                f"--layout {arguments.layout} takes no --{name.replace('_', '-')}: leave out one "
                "of the two"
            )
    if arguments.device != "cpu" and arguments.layout != "transformers":
        raise UserError(f"--layout {arguments.layout} is written on the CPU: leave out --device")
    if Path(arguments.model).expanduser().resolve() == arguments.output.resolve():
        raise UserError("converting in place would lose the original: give -o another name")
    steps = arguments.distill_steps
    if (arguments.calibration or steps) and arguments.quant not in ("int4", "iq4_nl", "q4_0"):
        raise UserError("only int4, iq4_nl and q4_0 are calibrated: give --quant one of them")
    if steps and arguments.no_calibration:
        raise UserError("distilling is a part of calibrating: leave out --no-calibration")
    if not 0 <= (steps or 0) <= _MOST_STEPS:
        raise UserError(f"--distill-steps must be from 0 to {_MOST_STEPS:,}, not {steps}")
    if arguments.layout == "gguf":
        with refusing():
            return _write_gguf(arguments)
    if arguments.quant in _GGUF_TYPES:
        raise UserError(f"{arguments.quant} is a type of GGUF: add --layout gguf")
    check_replaceable(arguments.output, arguments.overwrite)
    source = model_folder(arguments.model, SIDE_FILES + WEIGHT_FILES + ADAPTER_FILES, whole=True)
    if arguments.layout == "transformers":
        require_hf_extra("convert", "transformers", "accelerate")
        from bitlean.cli.quantized_copy import write_quantized_copy  # slow to import

        made = write_quantized_copy(source, arguments)
    else:
        with refusing():
            made = _write_encoder(source, arguments)
    sizes = [
        sum(p.stat().st_size for p in f.glob("*.safetensors")) for f in (source, arguments.output)
    ]
    print(f"{arguments.output}: {made}, from {' to '.join(map(readable_bytes, sizes))}")


def _write_gguf(arguments: Namespace) -> None:
    require_extra("gguf", "--layout gguf", "gguf")
    from bitlean.checkpoints.opening import open_decoder
    from bitlean.cli.calibrating import fitter
    from bitlean.convert.gguf_export import export, modelfile_path

    if (kind := arguments.quant or "q8_0") not in _GGUF_TYPES:
        raise UserError(f"GGUF has no {kind}: choose --quant {', '.join(_GGUF_TYPES)}")
    for path in (output := arguments.output, modelfile_path(output)):
        if path.is_dir():
            raise UserError(f"{path} is a folder: name a file, such as model.gguf")
        if path.exists() and not arguments.overwrite:
            raise UserError(f"{path} exists: choose another name, or add --overwrite")
    source, scheme = open_decoder(arguments.model), _GGUF_TYPES[kind]
    if source.is_quantized and scheme != "float16":
        note(f"{arguments.model} is quantized already. What is not {kind} is rounded again.")
    is_asked = arguments.calibration or arguments.distill_steps
    fits = scheme in ("int4", "q4_0") and not arguments.no_calibration
    fit = (
        fitter(source, scheme, arguments)
        if fits and (is_asked or not source.is_quantized)
        else dict
    )
    with noting("convert"):
        export(source, output, scheme, fit)
    print(f"{output}: {kind}, {readable_bytes(output.stat().st_size)}")
    note(f"for Ollama: ollama create NAME -f {shlex.quote(str(modelfile_path(output)))}")


def _write_encoder(source: Path, arguments: Namespace) -> str:
    from bitlean.checkpoints.opening import open_encoder
    from bitlean.convert import tensorrt_llm
    from bitlean.encoder import Encoder
    from bitlean.encoder.quantization import Quantization

    note(f"converting {arguments.model}")
    if arguments.layout == "tensorrt-llm":
        ranks = 1 if arguments.tp is None else arguments.tp
        if ranks < 1:
            raise UserError("--tp must be 1 or more")
        tensorrt_llm.export(open_encoder(source), arguments.output, ranks, arguments.dtype)
        return f"{ranks} {'ranks' if ranks > 1 else 'rank'} in TensorRT-LLM's layout"
    quant: Any = arguments.quant or "int8"
    if arguments.skip:
        quant = Quantization(quant, tuple(arguments.skip))
    encoder = Encoder.from_pretrained(source, quant)
    # Alone, save_pretrained would refuse to replace another kind of model, even with --overwrite.
    with new_model_folder(arguments.output) as folder:
        encoder.save_pretrained(folder)
    return f"an encoder in {encoder.quant}"
