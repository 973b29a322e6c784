"""Results as tables of text, for the terminal and for the model card."""

from bitlean.data.messages import printable
from bitlean.training.metrics import METRICS, Results, metrics_in

Table = list[list[str]]  # a header, and rows


def shown(key: str, value: float | None) -> str:
    return "undefined" if value is None else format(value, METRICS[key].format)


def measured_on(results: Results) -> str:
    count = results.get("evaluated_tokens") or results["evaluated_rows"]
    among = f", among up to {results.get('candidates', 0):,} documents"
    return f"{count:,} {results['evaluated_on']}{among if 'candidates' in results else ''}"


def metric_table(results: Results) -> Table:
    baseline = results["baseline"]
    return [
        ["", "model", f"baseline: {printable(baseline['name'])}"],
        *(
            [METRICS[key].name, shown(key, value), shown(key, baseline[key])]
            for key, value in metrics_in(results).items()
        ),
    ]


def step_table(results: Results) -> Table:
    """The score on the held-out rows, as training went on."""
    key, kept = results["steps"]["metric"], results["steps"]["kept"]
    rows = [
        [f"{step:,}", shown(key, score), "kept" if step == kept else ""]
        for step, score in results["steps"]["scores"]
    ]
    return [["step", f"held-out {METRICS[key].name}", ""], *rows]


def class_table(results: Results, most: int) -> Table:
    """Of more classes than `most`, those with the lowest F1."""
    rows = results["per_class"]
    kept = set(sorted(rows, key=lambda label: rows[label]["f1"])[:most])
    corner = f"the worst {most} of {len(rows):,}" if len(rows) > most else ""
    return [
        [corner, "precision", "recall", "F1", "count"],
        *(
            [
                printable(label),
                *(shown(key, row[key]) for key in ("precision", "recall", "f1")),
                f"{row['support']:,}",
            ]
            for label, row in rows.items()
            if label in kept
        ),
    ]
