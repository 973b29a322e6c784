"""The `bitlean` command."""

import argparse
from collections.abc import Sequence

import bitlean
from bitlean.backends.cpu.library import select_kernels
from bitlean.cli import convert, finetune, info
from bitlean.cli.messages import UserError, note
from bitlean.convert.files import CheckpointError

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="bitlean", description=bitlean.__doc__)
    parser.add_argument("--version", action="version", version=f"bitlean {bitlean.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    finetune.add_command(commands.add_parser)
    convert.add_command(commands.add_parser)
    info.add_command(commands.add_parser)
    arguments = parser.parse_args(argv)
    try:
        _check_environment()
        arguments.run(arguments)
    except (UserError, CheckpointError, OSError) as error:
        note(f"bitlean: error: {error}")
        return 1
    except KeyboardInterrupt as interruption:
        note(f"bitlean: interrupted. {interruption}".rstrip())
        return _INTERRUPTED
    return 0


def _check_environment() -> None:
    try:
        select_kernels()
    except ValueError as error:
        raise UserError(str(error)) from error
