"""`bitlean serve`: its flags, which are also variables, and its socket."""

import atexit
import gc
import ipaddress
import os
import re
import signal
import socket
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import Any

from bitlean.cli.engine_options import add_engine_arguments, engine_options
from bitlean.cli.messages import note, refusing
from bitlean.errors import UserError, require_extra
from bitlean.server.settings import Settings

_LIMITS = {
    "payload_limit": "bytes of a body",
    "max_client_batch_size": "inputs of a request",
    "max_request_tokens": "tokens of a request",
    "max_concurrent_requests": "requests under way; more get 429",
    "max_batch_tokens": "tokens of a batch",
    "max_batch_requests": "requests of a batch, and sequences that generate at once",
    "tokenization_workers": "threads that read long requests",
}


def _number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ArgumentTypeError(
                f"must be a whole number from {least} to {most:,}, not {text!r}"
            )
        return int(text)

    return parse


def _one_of(**choices: Any) -> Callable[[str], Any]:
    """Unlike argparse's choices, this also checks a variable's value."""

    def parse(text: str) -> Any:
        if text.lower() not in choices:
            raise ArgumentTypeError(f"must be {' or '.join(choices)}, not {text!r}")
        return choices[text.lower()]

    return parse


def add_arguments(parser: ArgumentParser) -> None:
    notes = "Each flag from --port on may be a variable: MAX_BATCH_TOKENS for --max-batch-tokens."
    parser.epilog = notes
    parser.set_defaults(run=_run)
    parser.add_argument(
        "models", metavar="MODEL", nargs="*", help="a folder, hub name or GGUF file"
    )
    # Not from HOSTNAME, which every container sets.
    parser.add_argument(
        "--host", "--hostname", default="127.0.0.1", help="to listen on (127.0.0.1)"
    )
    add_engine_arguments(parser)
    help = "a LoRA adapter of the language model, served under NAME; may be repeated"
    parser.add_argument("--adapter", metavar="NAME=FOLDER", action="append", default=[], help=help)

    def add(name: str, metavar: str, help: str, default: Any = None, **options: Any) -> None:
        flag, default = f"--{name.replace('_', '-')}", os.environ.get(name.upper()) or default
        parser.add_argument(flag, metavar=metavar, help=help, default=default, **options)

    add("port", "N", "(8000; 0 takes a free one)", 8000, type=_number(0, 65535))
    add("api_key", "KEY", "that clients must send as a bearer token")
    add("cors_allow_origin", "ORIGINS", "whose pages may call it, with commas (none)", "")
    add("cache_memory", "SIZE", "of all language models' caches, as in 2GiB (half of what is free)")
    add("model_id", "MODEL", "in place of MODEL")
    add("revision", "NAME", "of a model on the hub")
    add("served_model_name", "NAMES", "with commas, one for each model (MODEL, as given)")
    add("dtype", "float32", "as --quant none", type=_one_of(float32="none"))
    poolings = {name: name for name in ("cls", "mean", "last-token", "splade")}
    add("pooling", "NAME", f"{', '.join(poolings)} (the model's)", type=_one_of(**poolings))
    add("default_prompt", "TEXT", "before each text to embed")
    add("default_prompt_name", "NAME", "or one of the model's prompts")
    truth = _one_of(true=True, false=False)
    add(
        "auto_truncate",
        "true|false",
        "cut long texts (true)",
        True,
        type=truth,
        nargs="?",
        const=True,
    )
    for name, meaning in _LIMITS.items():
        usual = getattr(Settings, name)
        add(name, "N", f"{meaning} ({usual:,})", usual, type=_number(1, 2**31))


def _run(arguments: Namespace) -> None:
    require_extra(
        "serve", "serve", "starlette", "uvicorn", "pydantic", "orjson", "prometheus_client"
    )
    import uvicorn

    from bitlean.server.app import application
    from bitlean.server.call import Server

    arguments.cors_allow_origin = _origins(arguments.cors_allow_origin)
    settings = Settings(
        **{field.name: getattr(arguments, field.name) for field in fields(Settings)}
    )
    if settings.api_key is not None and not settings.api_key.strip():
        raise UserError("--api-key is empty, and would protect nothing: give one, or leave it out")
    _allow_many_connections()
    # The kernels have the cores, and take the interpreter back between two batches.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with _bound(arguments.host, arguments.port) as listener, refusing():
        app = application(Server(_models(arguments), settings))
        host, port, *_ = listener.getsockname()
        if not (settings.api_key or ipaddress.ip_address(host).is_loopback):
            note(f"Warning: whoever can reach {host} can use these models. Give --api-key.")
        sys.setswitchinterval(0.0005)
        gc.freeze()  # a full collection over the imported libraries would stall all requests
        atexit.register(gc.unfreeze)  # or some of them would report leaks
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, ws="none", timeout_keep_alive=75
        )
        listener.listen(config.backlog)
        note(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}")
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        (server := uvicorn.Server(config)).run([listener])


def _origins(given: str) -> tuple[str, ...]:
    """As a browser spells them, or they would never match."""
    origins = []
    for word in given.replace(",", " ").split():
        origin = word.lower().removesuffix("/")
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*]+", origin):
            raise UserError(
                f"--cors-allow-origin has {word!r}, which is no origin: give a scheme, a host and "
                "any port, as in http://localhost:3000"
            )
        origins.append(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin))
    return tuple(origins)


def _allow_many_connections() -> None:
    """Past the usual 1,024 open files, a burst would be cut off and not answered with 429."""
    with suppress(ImportError, ValueError):  # Windows has no such limit, and macOS a lower ceiling
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


def _bound(host: str, port: int) -> socket.socket:
    """Before the models load, so that a port in use shows at once."""
    try:
        *kind, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(*kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"cannot listen on {host}, port {port}: {error}. Change --host or --port"
        ) from None
    return listener


def _adapters(arguments: Namespace, sources: list[str], names: list[str]) -> dict[str, str]:
    from bitlean.checkpoints.opening import generates

    adapters: dict[str, str] = {}
    for name, _, folder in (given.partition("=") for given in arguments.adapter):
        if not (name and folder) or name in (*names, *adapters):
            raise UserError("--adapter takes NAME=FOLDER, with a name that no other model has")
        adapters[name] = folder
    if adapters and sum(generates(source, arguments.revision) for source in sources) != 1:
        raise UserError("--adapter needs exactly one language model among the models, as its base")
    return adapters


def _models(arguments: Namespace) -> list[Any]:
    from bitlean.engine.budget import budget_of
    from bitlean.server.models import load

    if not (arguments.models or arguments.model_id):
        raise UserError("there is nothing to serve: name a MODEL")
    sources = arguments.models or [arguments.model_id]
    names = arguments.served_model_name.split(",") if arguments.served_model_name else sources
    if len({*names}) != len(sources) or len(names) != len(sources):
        raise UserError("each model needs a name of its own: check MODEL and --served-model-name")
    if arguments.dtype and arguments.quant not in (None, "none"):
        raise UserError("--dtype float32 is --quant none: leave out one of the two")
    arguments.quant, models = arguments.quant or arguments.dtype, []
    adapters, budget = _adapters(arguments, sources, names), budget_of(arguments.cache_memory)
    options = engine_options(arguments) | {"revision": arguments.revision}
    for source, name in zip(sources, names, strict=True):
        for model in load(source, name, arguments.pooling, adapters, budget, **options):
            models.append(model)
            note(f"{model.name}: {', '.join(model.tasks)} ({model.quant or 'float32'})")
    if any(model.tasks == ("generate",) for model in models):
        note(f"The cache may take {budget.limit / 2**20:,.0f} MiB (--cache-memory).")
    elif arguments.cache_memory:
        raise UserError("--cache-memory is for language models: leave it out")
    embedders: list[Any] = [model for model in models if model.tasks[0].startswith("embed")]
    if not embedders and (arguments.default_prompt or arguments.default_prompt_name):
        raise UserError("a default prompt is for models that embed: leave it out")
    for embedder in embedders:
        embedder.recipe.prompt(arguments.default_prompt_name, arguments.default_prompt)
    return models
