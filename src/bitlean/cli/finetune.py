"""`bitlean finetune`: its arguments, and the order of its work. Cheap checks come first."""

import hashlib
import json
import math
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from bitlean.backends.cpu.library import select_kernels
from bitlean.cli import processes
from bitlean.cli.allocator import import_for_good
from bitlean.cli.devices import add_device_argument, best_device
from bitlean.cli.messages import UserError, note, require_hf_extra
from bitlean.cli.output_folder import OutputFolder
from bitlean.cli.reading import reporting
from bitlean.convert.atomic import replacing
from bitlean.convert.files import read_json
from bitlean.convert.new_folder import ADAPTER_FOLDER
from bitlean.data.columns import COLUMNS_KEY, ColumnNames
from bitlean.data.corpus import Corpus, load_corpus
from bitlean.data.examples import Dataset, Example, load_dataset
from bitlean.formats.schemes import SCHEMES

# The arguments that decide the result, and so must not change when a run resumes.
_SETTINGS = (
    *("model", "epochs", "batch_size", "lr", "weight_decay", "max_length", "seed", "optimizer"),
    *("task", "precision", "lora", "quant"),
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
_RANK = _number(int, lambda value: 0 < value <= 4096, "a whole number from 1 to 4096")
_SEED = _number(int, lambda value: 0 <= value < 2**32, "a whole number from 0 to 4294967295")


def add_command(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "train a Hugging Face model to classify texts, or to write them"
    parser = add_parser("finetune", help=summary, description=summary)
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add("data", metavar="DATA", type=Path, help="a table of texts and labels, or text, or chats")
    add("-o", "--output", metavar="DIR", type=Path, required=True, help="where the model goes")
    add(
        "--task",
        choices=["classification", "causal-lm"],
        default="classification",
        help="causal-lm learns from plain text or from chats in JSON Lines (classification)",
    )
    add_device_argument(parser, None, "a GPU if there is one; under torchrun, one for each process")

    add = parser.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="go on with the run in DIR, if there is one")
    add("--overwrite", action="store_true", help="replace the model or the run in DIR")

    data = parser.add_argument_group("data")
    add = data.add_mutually_exclusive_group().add_argument
    add("--eval", metavar="FILE", type=Path, help="what to measure accuracy or perplexity on")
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
    add("--batch-size", metavar="N", type=_COUNT, help="per step and process (16; causal-lm 4)")
    add("--lr", type=_POSITIVE, help="the peak learning rate (5e-5; with --lora 3e-4)")
    add("--weight-decay", metavar="W", type=_NON_NEGATIVE, default=0.01, help="(0.01)")
    add("--max-length", metavar="N", type=_COUNT, help="tokens kept (the model's limit, up to 512)")
    add("--seed", metavar="N", type=_SEED, default=0, help="(0)")
    add(
        "--precision",
        choices=["int8", "bf16", "fp32"],
        help="of the matrix products (int8 on a CPU's vector kernels, else fp32)",
    )
    add(
        "--optimizer",
        choices=["adamw8bit", "torch"],
        default="adamw8bit",
        help="torch is its fused 32-bit AdamW, for comparison (adamw8bit)",
    )
    add(
        "--save-every", metavar="SECONDS", type=_NON_NEGATIVE, default=120, help="checkpoints (120)"
    )

    add = parser.add_argument_group("LoRA").add_argument
    add("--lora", metavar="RANK", type=_RANK, help="train only an adapter of this rank")
    add("--quant", choices=list(SCHEMES), help="hold the frozen weights in this scheme")
    add("--adapter-only", action="store_true", help="do not also save the merged, float model")


def _run(arguments: Namespace) -> None:
    started = time.perf_counter()
    _check_combination(arguments)
    require_hf_extra("finetune", *["peft"] * bool(arguments.lora))
    arguments.device = arguments.device or best_device()
    folder = OutputFolder(arguments.output)
    folder.check_usable(arguments.resume, arguments.overwrite)
    goes_on = bool(arguments.resume and (folder.latest_checkpoint() or folder.is_finished()))
    with reporting():
        data = _load_data(arguments, legacy=goes_on and folder.earlier_version() == 1)
    _fill_in_defaults(arguments, folder)
    settings = {name: getattr(arguments, name) for name in _SETTINGS}
    settings |= {"data": _digest(data), "processes": processes.count()}
    if arguments.resume and folder.is_finished():
        folder.check_same_run(settings)
        wants_merged = arguments.lora and not arguments.adapter_only
        if wants_merged and not (folder.path / "config.json").exists():
            raise UserError(
                f"the run in {folder.path} is finished, and saved only its adapter: load that with "
                "PEFT, and merge it with bitlean.lora.merge"
            )
        note(f"The run in {folder.path} is finished already.")
        return

    with processes.joined(arguments.device), _holding(folder, settings, arguments.resume):
        fine_tune = import_for_good("bitlean.cli.training").fine_tune  # transformers takes seconds
        results = fine_tune(arguments, data, folder, written := folder.scratch / "model")
        if processes.rank():
            return
        if isinstance(data, Dataset) and not arguments.adapter_only:
            _record_columns(written / "config.json", data)
        folder.publish(written, results)

    seconds = time.perf_counter() - started
    if isinstance(data, Corpus):
        score = f"perplexity: {results['perplexity']:.2f} on {results['evaluated_tokens']:,}"
    else:
        score = f"accuracy: {results['accuracy']:.4f} on {results['evaluated_rows']:,}"
    print(f"{score} {data.evaluation_name}")
    print(f"time: {seconds:.1f} s, {results['training_seconds']:.1f} s of it training")
    print(
        f"optimizer state: {results['optimizer_bytes'] / 1e6:.1f} MB "
        f"(fp32 AdamW: {results['fp32_optimizer_bytes'] / 1e6:.1f} MB)"
    )
    if arguments.lora:
        print(f"adapter: {folder.path / ADAPTER_FOLDER}")
    if not arguments.adapter_only:
        print(f"model: {folder.path}")


def _check_combination(arguments: Namespace) -> None:
    if arguments.lora and Path(arguments.model).resolve() == arguments.output.resolve():
        raise UserError("an adapter needs its base model as it is: give -o another folder")
    if processes.count() > 1 and arguments.device and arguments.device.index:
        raise UserError("torchrun gives each process a GPU: choose them with CUDA_VISIBLE_DEVICES")
    for name in ("quant", "adapter_only"):
        if getattr(arguments, name) and not arguments.lora:
            raise UserError(
                f"--{name.replace('_', '-')} needs an adapter: add --lora RANK, as in 16"
            )
    for name in ("text_column", "text_pair_column", "label_column"):
        if getattr(arguments, name) and arguments.task == "causal-lm":
            raise UserError(
                f"--task causal-lm reads no table: leave out --{name.replace('_', '-')}"
            )


def _load_data(arguments: Namespace, legacy: bool) -> Dataset | Corpus:
    reading = arguments.encoding, arguments.holdout, arguments.seed, legacy
    if arguments.task == "causal-lm":
        return load_corpus(arguments.data, arguments.eval, *reading)
    named = ColumnNames(arguments.text_column, arguments.text_pair_column, arguments.label_column)
    return load_dataset(arguments.data, arguments.eval, named, *reading)


def _record_columns(config: Path, data: Dataset) -> None:
    """In the config, they stay with the model when it is converted or uploaded."""
    values = read_json(config) | {COLUMNS_KEY: data.text_columns}
    with replacing(config) as written:
        written.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def _fill_in_defaults(arguments: Namespace, folder: OutputFolder) -> None:
    arguments.lr = arguments.lr or (3e-4 if arguments.lora else 5e-5)
    arguments.batch_size = arguments.batch_size or (4 if arguments.task == "causal-lm" else 16)
    if arguments.resume and (folder.latest_checkpoint() or folder.is_finished()):
        arguments.precision = arguments.precision or folder.earlier_settings()["precision"]
    has_vectors = select_kernels().name not in ("reference", "scalar")
    is_fast = arguments.device.type == "cpu" and has_vectors
    arguments.precision = arguments.precision or ("int8" if is_fast else "fp32")


@contextmanager
def _holding(folder: OutputFolder, settings: dict[str, Any], resume: bool) -> Iterator[None]:
    """The first process manages the folder, once the others have looked at it."""
    processes.wait_for_all()
    with nullcontext() if processes.rank() else folder.running(settings, resume):
        processes.wait_for_all()
        folder.own_checkpoint = folder.latest_checkpoint() if resume else None
        yield


def _digest(data: Dataset | Corpus) -> str:
    """Of the rows as read, so that a file saved again in another form still resumes."""
    digest = hashlib.sha256()
    for row in data.train:
        digest.update(
            json.dumps([row.texts, row.label] if isinstance(row, Example) else row).encode()
        )
    return digest.hexdigest()
