"""The `bitlean` command."""

import argparse
import atexit
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import NoReturn

import bitlean
from bitlean.cli.allocator import collecting_seldom
from bitlean.cli.messages import note, report
from bitlean.errors import CheckpointError, MissingExtra, UserError, require_extra

_INTERRUPTED, _BROKEN_PIPE = 130, 141
# Each is a module of this package, which is imported only if it is the one that runs.
_COMMANDS = {
    "finetune": "train a Hugging Face model to classify, score, tag, embed, rerank or write texts",
    "evaluate": "measure a model on labelled data, beside a baseline",
    "predict": "classify, tag or answer from each text of a file, as the model's head does",
    "embed": "write a vector for each text of a file",
    "chat": "talk to a language model; each line of standard input is a turn",
    "serve": "serve embeddings, reranking, labels and chat, as OpenAI, TEI and Cohere do",
    "convert": "write a quantized copy of a Hugging Face model, or one in another layout",
    "bench": "time a model on this machine's CPU, beside plain PyTorch",
    "info": "print versions, and which kernels run and why",
}
_EXTRAS = {
    "finetune": "hf",
    "evaluate": "hf",
    "bench": "hf",
    "convert": "torch",
}  # these need torch


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bitlean", description=bitlean.__doc__)
    parser.add_argument("--version", action="version", version=f"bitlean {bitlean.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:
            if name in _EXTRAS:
                require_extra(_EXTRAS[name], name, "torch")
            import_module(f"bitlean.cli.{name}").add_arguments(command)
    return parser.parse_args(argv)


def run() -> NoReturn:
    """The program itself, which unlike `main` has the whole process to set up."""
    command = sys.argv[1] if sys.argv[1:] else ""
    if command not in _EXTRAS:
        # The engine has its own threads, and NumPy's would spin beside them as it is imported.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    statuses: list[int] = []
    atexit.register(_leave_at_once, statuses)  # the first to register runs last
    # A server makes garbage for months.
    with nullcontext() if command == "serve" else collecting_seldom():
        statuses.append(main())
    sys.exit(statuses[0])


def _leave_at_once(statuses: list[int]) -> None:
    """Taking apart all that was imported would take longer than some commands do."""
    if statuses:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(statuses[0])


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parse(sys.argv[1:] if argv is None else argv)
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
    from bitlean.native.library import select_kernels  # --help needs no NumPy

    try:
        select_kernels()
    except ValueError as error:
        raise UserError(str(error)) from error
