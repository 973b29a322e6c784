"""`bitlean chat`: talking to a language model in the terminal."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, TextIO

from bitlean.cli.engine_options import add_engine_arguments, engine_options
from bitlean.cli.messages import note, refusing
from bitlean.errors import UserError
from bitlean.files.json_files import read_json

_SAMPLING = (
    "max_new_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "seed",
)
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {*b"\t\n"})


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a hub name, a GGUF file or an adapter")
    add_engine_arguments(parser)
    add("--system", metavar="TEXT", help="the system's message")
    add("--prompt", metavar="TEXT", help="answer this, and end")
    add("--max-new-tokens", metavar="N", type=int, default=1024, help="of each reply (1024)")
    add(
        "--temperature",
        metavar="T",
        type=float,
        help="this and the next four are the model's own, if left out",
    )
    add("--top-p", metavar="P", type=float)
    add("--top-k", metavar="K", type=int)
    add("--min-p", metavar="P", type=float)
    add("--repetition-penalty", metavar="R", type=float)
    add("--seed", metavar="N", type=int)
    add("--schema", metavar="FILE", type=Path, help="a JSON Schema, which each reply follows")
    help = "none turns it off. Reasoning goes to standard error"
    add("--reasoning-effort", choices=("none", "low", "medium", "high"), help=help)
    add("--cache-memory", metavar="SIZE", help="as in 2GiB (half of what is free)")


def _run(arguments: Namespace) -> None:
    from bitlean.decoder import Decoder
    from bitlean.text.prompts import ContextError

    options: dict[str, Any] = {name: getattr(arguments, name) for name in _SAMPLING}
    options["reasoning_effort"] = arguments.reasoning_effort
    start = [{"role": "system", "content": arguments.system}] if arguments.system else []
    is_live = arguments.prompt is None and sys.stdin.isatty()
    with refusing():
        options["schema"] = arguments.schema and read_json(arguments.schema)
        loading = engine_options(arguments) | {"cache_memory": arguments.cache_memory}
        decoder = Decoder.from_pretrained(arguments.model, **loading)
        turns: list[dict[str, str]] = []
        # Whatever is wrong with the template or the flags shows before anything is typed.
        decoder.respond([*start, {"role": "user", "content": "Hello"}], stream=True, **options)
        for line in _lines(is_live) if arguments.prompt is None else [arguments.prompt]:
            if line.strip() == "/clear":
                turns = []
                continue
            asked, events = [*turns, {"role": "user", "content": line}], None
            while events is None and asked:
                try:
                    events = decoder.respond(start + asked, stream=True, **options)
                except ContextError as error:
                    if not ((asked := asked[2:]) or is_live):
                        raise
                    note("The context is full: the oldest exchange goes." if asked else str(error))
            if events is not None:
                turns = [*asked, _shown(events, is_live, bool(arguments.schema))]


def _lines(is_live: bool) -> Iterator[str]:
    if is_live:
        with suppress(ImportError):
            import readline  # noqa: F401  (input then has editing and a history)
        note("Ctrl-C stops a reply, /clear forgets the chat, and Ctrl-D or /exit ends it.")
    with suppress(EOFError):
        while (line := input("> " if is_live else "")).strip() != "/exit":
            if line.strip():
                yield line


def _shown(events: Iterator[Any], is_live: bool, has_schema: bool) -> dict[str, str]:
    """Print the reply, and return it as a message."""
    text, reasoning, ending = "", "", None
    with suppress(KeyboardInterrupt) if is_live else nullcontext():
        for event in events:
            gap = "\n\n" if event.text and not text and reasoning + event.reasoning else ""
            _write(event.reasoning + gap, sys.stderr)
            _write(event.text, sys.stdout)
            text, reasoning = text + event.text, reasoning + event.reasoning
            ending = event.finish_reason
    _write("\n", sys.stdout)
    if ending == "length" and (has_schema or (reasoning and not text)):
        message = "the reply ended before its answer was whole: raise --max-new-tokens"
        if not is_live:
            raise UserError(message)
        note(message)
    return {"role": "assistant", "content": text, "reasoning": reasoning}


def _write(text: str, file: TextIO) -> None:
    # A terminal would obey control characters.
    print(text.translate(_CONTROLS) if file.isatty() else text, end="", file=file, flush=True)
