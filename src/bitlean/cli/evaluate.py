"""`bitlean evaluate`: a model's scores on labelled data."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from bitlean.cli.devices import add_device_argument
from bitlean.cli.finetune import add_data_arguments, number_for
from bitlean.cli.messages import noting
from bitlean.cli.scores import print_scores, print_warnings
from bitlean.data.columns import ColumnNames
from bitlean.data.given import Reading
from bitlean.training.options import CHOICES, TRAINED_TASKS


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's folder or hub name")
    add("file", metavar="FILE", type=Path, help="data, as for finetune")
    add("--task", choices=[*TRAINED_TASKS, "answering"], help="(the one that its head is for)")
    add("--baseline", metavar="MODEL", help="compare with this model, in place of a guess")
    add("--json", action="store_true", help="print one JSON object")
    add("--quant", choices=CHOICES["quant"], help="run it in this scheme (as it was saved)")
    add("--max-length", metavar="N", type=number_for("max_length"), help="(the model's limit)")
    add_device_argument(parser, "cpu", "cpu")
    add_data_arguments(parser.add_argument_group("data"))


def _run(arguments: Namespace) -> None:
    from bitlean.training.evaluation import evaluate_model
    from bitlean.training.predictors import Loading

    named = ColumnNames(arguments.text_column, arguments.text_pair_column, arguments.label_column)
    reading = Reading(named, arguments.encoding, arguments.skip_bad_rows)
    loading = Loading(arguments.quant, arguments.max_length, arguments.device)
    with noting("data"), noting("training"):
        results = evaluate_model(
            arguments.model, arguments.file, arguments.task, arguments.baseline, reading, loading
        )
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        print_scores(results)
    print_warnings(results)
