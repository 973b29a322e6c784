"""`bitlean finetune`: its arguments, its signals, and what it prints."""

import signal
import threading
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bitlean.cli.allocator import keep_freed_memory
from bitlean.cli.devices import add_device_argument
from bitlean.cli.messages import noting
from bitlean.cli.scores import print_scores, print_warnings
from bitlean.files.new_folder import ADAPTER_FOLDER, CARD_NAMES, is_own_card
from bitlean.training import processes
from bitlean.training.options import CHOICES, RANGES, Options


def number_for(name: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            return RANGES[name].checked(RANGES[name].kind(text))
        except (ValueError, OverflowError):
            raise ArgumentTypeError(f"must be {RANGES[name].wanted}, not {text!r}") from None

    return parse


def add_data_arguments(group: Any) -> None:
    add = group.add_argument
    add("--text-column", metavar="NAME", help="(found by its name)")
    add("--text-pair-column", metavar="NAME", help="the second text of each pair")
    add("--label-column", metavar="NAME", help="labels, scores or tags (found by its name)")
    add("--encoding", metavar="NAME", help="such as cp1252, of files not in UTF-8, 16 or 32")
    add("--skip-bad-rows", action="store_true", help="count them and go on, rather than stop")


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add("data", metavar="DATA", type=Path, help="a table, JSON Lines, CoNLL or plain text")
    add("-o", "--output", metavar="DIR", type=Path, required=True, help="where the model goes")
    add("--task", choices=CHOICES["task"], help="(the one that DATA's shape calls for)")
    add_device_argument(parser, None, "a GPU if there is one; under torchrun, one for each process")

    add = parser.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="go on with the run in DIR, if there is one")
    add("--overwrite", action="store_true", help="replace the model or the run in DIR")

    def number(group: Any, name: str, metavar: str, help: str, default: Any = None) -> None:
        flag = f"--{name.replace('_', '-')}"
        group.add_argument(flag, metavar=metavar, type=number_for(name), default=default, help=help)

    data = parser.add_argument_group("data")
    data.add_argument("--eval", metavar="FILE", type=Path, help="what to measure the model on")
    number(data, "holdout", "SHARE", "of DATA, to measure on and never train on; 0 trains on all")
    add_data_arguments(data)

    group = parser.add_argument_group("training")
    number(group, "epochs", "N", "passes over the data (by its size; then the best step is kept)")
    number(group, "batch_size", "N", "per step and process (16; embedding 32; causal-lm 4)")
    number(group, "lr", "LR", "at its peak (by the task and the model's weights)")
    number(group, "weight_decay", "W", "(0.01)", 0.01)
    number(group, "max_length", "N", "tokens kept (the model's limit, up to 512)")
    number(group, "seed", "N", "(0)", 0)
    add = group.add_argument
    add("--class-weights", choices=CHOICES["class_weights"], help="make rare classes count as much")
    add(
        "--precision",
        choices=CHOICES["precision"],
        help="of the matrix products (int8 on a CPU's vector kernels, else fp32)",
    )
    add(
        "--optimizer",
        choices=CHOICES["optimizer"],
        default="adamw8bit",
        help="torch is its fused 32-bit AdamW, for comparison (adamw8bit)",
    )
    number(group, "save_every", "SECONDS", "checkpoints (120)", 120)

    group = parser.add_argument_group("LoRA")
    number(group, "lora", "RANK", "train only an adapter of this rank")
    add = group.add_argument
    add("--quant", choices=CHOICES["quant"], help="hold the frozen weights in this scheme")
    add("--adapter-only", action="store_true", help="do not also save the merged, float model")


def _run(arguments: Namespace) -> None:
    started = time.perf_counter()
    with noting("data"), noting("training"):
        from bitlean.training.fine_tune import FineTune

        options = Options(**{n: v for n, v in vars(arguments).items() if n != "run"})
        fine_tune = FineTune(options)
        keep_freed_memory()
        results = fine_tune.run(_catching_signals())
    if fine_tune.is_finished or processes.rank():
        return
    print_scores(results)
    seconds, folder = time.perf_counter() - started, options.output
    print(f"time: {seconds:.1f} s, {results['training_seconds']:.1f} s of it training")
    print(
        f"optimizer state: {results['optimizer_bytes'] / 1e6:.1f} MB "
        f"(fp32 AdamW: {results['fp32_optimizer_bytes'] / 1e6:.1f} MB)"
    )
    if options.lora:
        print(f"adapter: {folder / ADAPTER_FOLDER}")
    if not options.adapter_only:
        print(f"model: {folder}")
    card = next(folder / name for name in CARD_NAMES if is_own_card(folder / name))
    print(f"report: {card}", flush=True)
    print_warnings(results)


@contextmanager
def _catching_signals() -> Iterator[Callable[[], bool]]:
    """The first asks training to save and stop, and a second stops it at once."""
    caught: list[int] = []

    def ask_to_stop(number: int, _: object) -> None:
        if caught:
            raise KeyboardInterrupt("Add --resume to go on from the last checkpoint.")
        caught.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    kinds = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    earlier = {kind: signal.signal(kind, ask_to_stop) for kind in kinds}
    try:
        yield lambda: bool(caught)
    finally:
        for kind, handler in earlier.items():
            signal.signal(kind, handler)
