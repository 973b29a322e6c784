"""`bitlean chat`: talking to a language model in the terminal."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

from bitlean.cli.engine_options import add_engine_arguments, engine_options
from bitlean.cli.messages import note, refusing

_SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k", "seed")
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {*b"\t\n"})


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a hub name, a GGUF file or an adapter")
    add_engine_arguments(parser)
    add("--system", metavar="TEXT", help="the system's message")
    add("--prompt", metavar="TEXT", help="answer this, and end")
    add("--max-new-tokens", metavar="N", type=int, default=1024, help="of each reply (1024)")
    add("--temperature", metavar="T", type=float, help="(0, or 1 with any of the next three)")
    add("--top-p", metavar="P", type=float)
    add("--top-k", metavar="K", type=int)
    add("--seed", metavar="N", type=int)


def _run(arguments: Namespace) -> None:
    from bitlean.decoder import Decoder
    from bitlean.text.prompts import ContextError

    options: dict[str, Any] = {name: getattr(arguments, name) for name in _SAMPLING}
    start = [{"role": "system", "content": arguments.system}] if arguments.system else []
    is_live = arguments.prompt is None and sys.stdin.isatty()
    with refusing():
        decoder = Decoder.from_pretrained(arguments.model, **engine_options(arguments))
        turns: list[dict[str, str]] = []
        # Whatever is wrong with the template or the flags shows before anything is typed.
        decoder.chat([*start, {"role": "user", "content": "Hello"}], stream=True, **options)
        for line in _lines(is_live) if arguments.prompt is None else [arguments.prompt]:
            if line.strip() == "/clear":
                turns = []
                continue
            asked, pieces = [*turns, {"role": "user", "content": line}], None
            while pieces is None and asked:
                try:
                    pieces = decoder.chat(start + asked, stream=True, **options)
                except ContextError as error:
                    if not ((asked := asked[2:]) or is_live):
                        raise
                    note("The context is full: the oldest exchange goes." if asked else str(error))
            if pieces is not None:
                turns = [*asked, {"role": "assistant", "content": _shown(pieces, is_live)}]


def _lines(is_live: bool) -> Iterator[str]:
    if is_live:
        with suppress(ImportError):
            import readline  # noqa: F401  (input then has editing and a history)
        note("Ctrl-C stops a reply, /clear forgets the chat, and Ctrl-D or /exit ends it.")
    with suppress(EOFError):
        while (line := input("> " if is_live else "")).strip() != "/exit":
            if line.strip():
                yield line


def _shown(pieces: Iterator[str], is_live: bool) -> str:
    reply = ""
    with suppress(KeyboardInterrupt) if is_live else nullcontext():
        for piece in pieces:
            reply += piece
            # A terminal would obey control characters.
            print(piece.translate(_CONTROLS) if sys.stdout.isatty() else piece, end="", flush=True)
    print(flush=True)
    return reply
