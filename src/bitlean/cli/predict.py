"""`bitlean predict`: a label, entities or an answer for each text, by the model's head."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitlean.cli.inputs import add_input_arguments, encoder_for, open_inputs, read_inputs
from bitlean.cli.messages import note
from bitlean.cli.output_file import check_extension, check_output, check_standard_output, new_file
from bitlean.cli.records import CsvWriter, write_json_lines
from bitlean.data.columns import COLUMNS_KEY
from bitlean.data.texts import Input
from bitlean.errors import UserError
from bitlean.files.hub import HubOptions, model_folder
from bitlean.files.json_files import read_json
from bitlean.files.new_folder import FINETUNE_RECORD

if TYPE_CHECKING:
    from bitlean.encoder import Encoder


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    add_input_arguments(parser)
    add = parser.add_argument
    add(
        "--text-pair-column",
        metavar="NAME",
        help="the second text of a pair, or a question's context",
    )
    add("-o", "--output", metavar="PATH", type=Path, help="the file to write (standard output)")
    add(
        "--keep-column",
        metavar="NAME",
        action="append",
        default=[],
        help="copy this column, such as an id, to the output as input_NAME; repeatable",
    )
    add(
        "--format",
        choices=["jsonl", "csv", "csv-semicolon"],
        help="the last has decimal commas (csv if PATH ends in .csv or .tsv, else jsonl)",
    )


def _run(arguments: Namespace) -> None:
    path = None if arguments.output == Path("-") else arguments.output
    if path:
        check_output(path, arguments.file, arguments.overwrite)
    else:
        check_standard_output(arguments.file)
    if path and not arguments.format:
        check_extension(path, (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt"))
    table, count = _csv_writer(path, arguments.format), 0
    with (
        open_inputs(arguments) as source,
        encoder_for(arguments) as encoder,
        new_file(path) if path else nullcontext(sys.stdout.buffer) as file,
    ):
        head = _head_of(encoder, arguments.model)
        if head == "token" and arguments.text_pair_column:
            raise UserError("this model tags single texts: leave out --text-pair-column")
        write = table.write if table else write_json_lines
        predict = partial(_predict, encoder, head, [f"input_{n}" for n in arguments.keep_column])
        trained = _trained_columns(arguments.model) if head == "sequence" else ()
        for batch in read_inputs(arguments, source, head != "token", trained or ()):
            if not count:
                _compare_with_training(arguments, trained, len(batch[0].texts))
            write(file, predict(batch))
            file.flush()
            count += len(batch)
        if table and not count:
            takes_pairs = arguments.text_pair_column or head == "answer" or len(trained or ()) == 2
            texts = ("a", "a") if takes_pairs else ("a",)
            (example,) = predict([Input(0, texts, tuple(arguments.keep_column))])
            table.write_header(file, example)
    if path:
        note(f"{path}: predictions for {count:,} texts")


def _head_of(encoder: "Encoder", name: str) -> str:
    from bitlean.models.config import task_of

    if (head := task_of(encoder.config.architecture)) in ("sequence", "token", "answer"):
        return head
    try:
        encoder.classify([])  # sentence-transformers' modules may give the scores
    except ValueError:
        raise UserError(
            f"{name} is a {encoder.config.architecture}, with no head to predict by: train one "
            "with bitlean finetune, or use bitlean embed"
        ) from None
    return "sequence"


def _trained_columns(name: str) -> tuple[str, ...] | None:
    """Empty for a model that bitlean did not train, and None if it did but did not record them."""
    folder = model_folder(name, ("config.json",), HubOptions(local_files_only=True))
    config = folder / "config.json"
    columns = read_json(config).get(COLUMNS_KEY) if config.is_file() else None
    if columns is None:
        return None if (folder / FINETUNE_RECORD).exists() else ()
    if not (isinstance(columns, list) and [*map(type, columns)] in ([str], [str, str])):
        raise UserError(f"{config}: {COLUMNS_KEY} must list one or two names. Mend or delete it")
    return tuple(columns)


def _compare_with_training(
    arguments: Namespace, trained: tuple[str, ...] | None, count: int
) -> None:
    if trained and len(trained) != count:
        kinds = "single texts", "pairs of texts"
        note(
            f"{arguments.model} was trained on {kinds[len(trained) - 1]} "
            f"({' and '.join(map(repr, trained))}) and is given {kinds[count - 1]}, so its labels "
            "may be wrong: --text-column and --text-pair-column choose the columns"
        )
    elif trained is None and count == 2 and not arguments.text_column:
        note(
            f"{arguments.model} does not record the columns that it was trained on: if that was "
            "not on pairs, name one with --text-column"
        )


def _csv_writer(path: Path | None, format: str | None) -> CsvWriter | None:
    suffix = path.suffix.lower() if path else ""
    if suffix == ".json" and not format:
        note(f"{path} is written as JSON Lines, an object on each line")
    if format == "jsonl" or not (format or suffix in (".csv", ".tsv")):
        return None
    delimiter = ";" if format == "csv-semicolon" else "\t" if suffix == ".tsv" else ","
    return CsvWriter(marked=bool(path), delimiter=delimiter)


def _predict(
    encoder: "Encoder", head: str, kept_names: list[str], batch: list[Input]
) -> list[dict[str, Any]]:
    names: tuple[str, ...] = ("text", "text_pair")
    rows = [input.texts for input in batch]
    if head == "sequence":
        results = encoder.classify([texts if len(texts) > 1 else texts[0] for texts in rows])
    elif head == "token":
        results = [{"entities": found} for found in encoder.tag([texts[0] for texts in rows])]
    elif len(rows[0]) == 2:
        names = ("question", "context")
        results = encoder.answer(*zip(*rows, strict=True))
    else:
        raise UserError(
            "this model answers questions: give it a table with the columns question and context, "
            "or name them with --text-column and --text-pair-column"
        )
    return [
        {"line": line, **dict(zip([*kept_names, *names], kept + texts, strict=False)), **result}
        for (line, texts, kept), result in zip(batch, results, strict=True)
    ]
