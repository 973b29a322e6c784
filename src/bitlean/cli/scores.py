"""Printing the results of `finetune` and `evaluate`."""

from bitlean.cli.messages import note
from bitlean.training.metrics import METRICS, Results, metrics_in
from bitlean.training.summary import Table, class_table, measured_on, metric_table, shown

_MOST_CLASSES = 40


def print_scores(results: Results) -> None:
    key, value = next(iter(metrics_in(results).items()))
    print(f"{METRICS[key].name}: {shown(key, value)} on {measured_on(results)}")
    _print_table(metric_table(results))
    if "per_class" in results:
        _print_table(class_table(results, _MOST_CLASSES))
    print(flush=True)


def print_warnings(results: Results) -> None:
    for message in results["warnings"]:
        note(f"warning: {message}")


def _print_table(table: Table) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print()
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
