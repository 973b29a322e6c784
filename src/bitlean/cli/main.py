"""The `bitlean` command."""

import argparse
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import bitlean
from bitlean.backends.cpu.library import select_kernels
from bitlean.cli import bench, chat, convert, embed, evaluate, finetune, info, predict, serve
from bitlean.cli.messages import note, report
from bitlean.convert.files import CheckpointError
from bitlean.errors import MissingExtra, UserError

_INTERRUPTED, _BROKEN_PIPE = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="bitlean", description=bitlean.__doc__)
    parser.add_argument("--version", action="version", version=f"bitlean {bitlean.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    finetune.add_command(commands.add_parser)
    evaluate.add_command(commands.add_parser)
    predict.add_command(commands.add_parser)
    embed.add_command(commands.add_parser)
    chat.add_command(commands.add_parser)
    serve.add_command(commands.add_parser)
    convert.add_command(commands.add_parser)
    bench.add_command(commands.add_parser)
    info.add_command(commands.add_parser)
    arguments = parser.parse_args(argv)
    try:
        _check_environment()
        with _tidy_on_termination():
            arguments.run(arguments)
    except BrokenPipeError:
        # The reader, such as head, has had enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (UserError, MissingExtra, CheckpointError, OSError) as error:
        report(f"bitlean: error: {error}")
        return 1
    except KeyboardInterrupt as interruption:
        note(f"bitlean: interrupted. {interruption}".rstrip())
        return _INTERRUPTED
    return 0


@contextmanager
def _tidy_on_termination() -> Iterator[None]:
    """Unwinding removes unfinished files, which being killed would leave."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _check_environment() -> None:
    try:
        select_kernels()
    except ValueError as error:
        raise UserError(str(error)) from error
