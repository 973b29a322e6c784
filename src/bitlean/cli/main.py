"""The `bitlean` command."""

import argparse
import os
import sys
from collections.abc import Sequence

import bitlean
from bitlean.backends.cpu.library import select_kernels
from bitlean.cli import convert, embed, finetune, info, predict
from bitlean.cli.messages import UserError, note
from bitlean.convert.files import CheckpointError

_INTERRUPTED, _BROKEN_PIPE = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="bitlean", description=bitlean.__doc__)
    parser.add_argument("--version", action="version", version=f"bitlean {bitlean.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    finetune.add_command(commands.add_parser)
    predict.add_command(commands.add_parser)
    embed.add_command(commands.add_parser)
    convert.add_command(commands.add_parser)
    info.add_command(commands.add_parser)
    arguments = parser.parse_args(argv)
    try:
        _check_environment()
        arguments.run(arguments)
    except BrokenPipeError:
        # The reader, such as head, has had enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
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
