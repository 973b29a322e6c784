"""The flags of all commands that load an Encoder or a Decoder."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from bitlean.formats.schemes import SCHEMES
from bitlean.native.threads import checked_threads


def add_quant_argument(parser: ArgumentParser) -> None:
    help = "the scheme (int8, none for ModernBERT, or as the model was saved)"
    parser.add_argument("--quant", choices=[*SCHEMES, "none"], help=help)


def quant_of(arguments: Namespace) -> dict[str, Any]:
    """As a keyword, which is left out if the flag is."""
    quant = arguments.quant
    return {"quant": None if quant == "none" else quant} if quant else {}


def add_engine_arguments(parser: ArgumentParser) -> None:
    add_quant_argument(parser)
    help = "(one for each CPU that the process may use)"
    parser.add_argument("--threads", metavar="N", type=_threads, help=help)


def engine_options(arguments: Namespace) -> dict[str, Any]:
    """As keywords of `from_pretrained`."""
    return quant_of(arguments) | {"threads": arguments.threads}


def _threads(text: str) -> int | None:
    try:
        return checked_threads(int(text) if text.isdecimal() else text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
