"""`bitlean convert`: write a quantized copy of a model."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

from bitlean.cli.messages import UserError, require_hf_extra
from bitlean.convert.new_folder import check_replaceable
from bitlean.formats.schemes import SCHEMES


def add_command(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "write a quantized copy of a Hugging Face model"
    parser = add_parser("convert", help=summary, description=summary)
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a hub name; it may be bitsandbytes'")
    add("-o", "--output", metavar="DIR", type=Path, required=True, help="the folder to write")
    add("--quant", choices=SCHEMES, help="the scheme (int8, or that of a bitsandbytes model)")
    add("--skip", metavar="NAME", action="append", help="a module to leave in float; repeatable")
    add("--embeddings", action="store_true", help="quantize embedding tables too")
    add("--heads", action="store_true", help="quantize output heads too")
    add("--overwrite", action="store_true", help="replace the model in DIR")


def _run(arguments: Namespace) -> None:
    if Path(arguments.model).expanduser().resolve() == arguments.output.resolve():
        raise UserError("converting in place would lose the original: give -o another folder")
    check_replaceable(arguments.output, arguments.overwrite, "add --overwrite")
    require_hf_extra("convert")
    from bitlean.cli.quantized_copy import write_quantized_copy  # slow to import

    write_quantized_copy(arguments)
