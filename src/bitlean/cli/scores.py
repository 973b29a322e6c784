"""Printing the results of `finetune` and `evaluate`."""

from bitlean.cli.messages import note
from bitlean.data.messages import printable
from bitlean.training.metrics import METRICS, Results, metrics_in
from bitlean.training.summary import (
    Table,
    class_table,
    measured_on,
    metric_table,
    shown,
    step_table,
)

_MOST_CLASSES = 40
_SAMPLE_LINES = {"asked:": "asked", "wanted:": "wanted", "before:": "before", "after:": "reply"}
_LONGEST_LINE = 300


def print_scores(results: Results) -> None:
    key, value = next(iter(metrics_in(results).items()))
    print(f"{METRICS[key].name}: {shown(key, value)} on {measured_on(results)}")
    _print_table(metric_table(results))
    if "per_class" in results:
        _print_table(class_table(results, _MOST_CLASSES))
    if "steps" in results:
        _print_table(step_table(results))
    if sample := results.get("sample"):
        print()
        for name, key in _SAMPLE_LINES.items():
            text = " ".join(sample[key].split())
            more = " ..." if len(text) > _LONGEST_LINE else ""
            print(f"{name:<8}{printable(text[:_LONGEST_LINE])}{more}")
    print(flush=True)


def print_warnings(results: Results) -> None:
    for message in results["warnings"]:
        note(f"warning: {message}")


def _print_table(table: Table) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print()
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
