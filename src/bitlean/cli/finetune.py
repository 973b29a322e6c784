"""`bitlean finetune`: its arguments, and the order of its work. Cheap checks come first."""

import hashlib
import json
import math
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bitlean.cli.columns import ColumnNames
from bitlean.cli.examples import Dataset, load_dataset
from bitlean.cli.messages import note, require_hf_extra
from bitlean.cli.output_folder import OutputFolder

# The arguments that decide the result, and so must not change when a run resumes.
_SETTINGS = (
    "model",
    "epochs",
    "batch_size",
    "lr",
    "weight_decay",
    "max_length",
    "seed",
    "optimizer",
)


def _number(kind: type, is_valid: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if math.isfinite(value := kind(text)) and is_valid(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return parse


_POSITIVE = _number(float, lambda value: value > 0, "a number above 0")
_NON_NEGATIVE = _number(float, lambda value: value >= 0, "a number from 0 up")
_COUNT = _number(int, lambda value: value > 0, "a whole number above 0")
_SHARE = _number(float, lambda value: 0 <= value < 1, "from 0 up to, but not including, 1")
_SEED = _number(int, lambda value: 0 <= value < 2**32, "a whole number from 0 to 4294967295")


def add_command(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "train a Hugging Face model to classify texts or pairs of texts"
    parser = add_parser("finetune", help=summary, description=summary)
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add("data", metavar="DATA", type=Path, help="CSV, TSV or JSON Lines, with text and labels")
    add("-o", "--output", metavar="DIR", type=Path, required=True, help="where the model goes")

    add = parser.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="go on with the run in DIR, if there is one")
    add("--overwrite", action="store_true", help="replace the model or the run in DIR")

    data = parser.add_argument_group("data")
    add = data.add_mutually_exclusive_group().add_argument
    add("--eval", metavar="FILE", type=Path, help="rows to measure the accuracy on")
    add(
        "--holdout", metavar="SHARE", type=_SHARE, default=0.1, help="else this share of DATA (0.1)"
    )
    add = data.add_argument
    add("--text-column", metavar="NAME", help="(found by its name)")
    add("--text-pair-column", metavar="NAME", help="the second text of each pair")
    add("--label-column", metavar="NAME", help="(found by its name)")
    add("--encoding", metavar="NAME", help="of files that are neither Unicode nor Windows-1252")

    add = parser.add_argument_group("training").add_argument
    add("--epochs", metavar="N", type=_POSITIVE, default=3.0, help="passes over the data (3)")
    add("--batch-size", metavar="N", type=_COUNT, default=16, help="rows per step (16)")
    add("--lr", type=_POSITIVE, default=5e-5, help="the peak learning rate (5e-5)")
    add("--weight-decay", metavar="W", type=_NON_NEGATIVE, default=0.01, help="(0.01)")
    add("--max-length", metavar="N", type=_COUNT, help="tokens kept (the model's limit, up to 512)")
    add("--seed", metavar="N", type=_SEED, default=0, help="(0)")
    add(
        "--optimizer",
        choices=["adamw8bit", "torch"],
        default="adamw8bit",
        help="torch is its fused 32-bit AdamW, for comparison (adamw8bit)",
    )
    add(
        "--save-every", metavar="SECONDS", type=_NON_NEGATIVE, default=120, help="checkpoints (120)"
    )


def _run(arguments: Namespace) -> None:
    started = time.perf_counter()
    require_hf_extra("finetune")
    folder = OutputFolder(arguments.output)
    folder.check_usable(arguments.resume, arguments.overwrite)
    named = ColumnNames(arguments.text_column, arguments.text_pair_column, arguments.label_column)
    dataset = load_dataset(
        arguments.data, arguments.eval, named, arguments.encoding, arguments.holdout, arguments.seed
    )
    settings = {name: getattr(arguments, name) for name in _SETTINGS} | {"data": _digest(dataset)}
    if arguments.resume and folder.is_finished():
        folder.check_same_run(settings)
        note(f"The run in {folder.path} is finished already.")
        return

    with folder.running(settings, arguments.resume):
        from bitlean.cli.training import fine_tune  # imports transformers, which takes seconds

        results = fine_tune(arguments, dataset, folder, written := folder.scratch / "model")
        folder.publish(written, asdict(results))

    seconds = time.perf_counter() - started
    rows = f"{results.evaluated_rows:,} {dataset.evaluation_name}"
    print(f"accuracy: {results.accuracy:.4f} on {rows}")
    print(f"time: {seconds:.1f} s, {results.training_seconds:.1f} s of it training")
    print(
        f"optimizer state: {results.optimizer_bytes / 1e6:.1f} MB "
        f"(fp32 AdamW: {results.fp32_optimizer_bytes / 1e6:.1f} MB)"
    )
    print(f"model: {folder.path}")


def _digest(dataset: Dataset) -> str:
    """Of the rows as read, so that a file saved again in another form still resumes."""
    digest = hashlib.sha256()
    for example in dataset.train:
        digest.update(json.dumps([example.texts, example.label]).encode())
    return digest.hexdigest()
