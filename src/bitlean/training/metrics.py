"""The metrics of every task. scikit-learn and SciPy work them out."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bitlean.data.messages import listed

Results = dict[str, Any]

CUT = 10  # of a ranking
_MOST_CONFUSED = 40  # classes of a confusion matrix, the commonest


class Metric(NamedTuple):
    name: str
    format: str = ".4f"
    lower_is_better: bool = False


METRICS = {
    "accuracy": Metric("accuracy"),
    "balanced_accuracy": Metric("balanced accuracy"),
    "exact_match": Metric("exact match"),
    "f1": Metric("F1"),
    "macro_f1": Metric("macro F1"),
    "micro_f1": Metric("micro F1"),
    "precision": Metric("precision"),
    "recall": Metric("recall"),
    "spearman": Metric("Spearman"),
    "pearson": Metric("Pearson"),
    "mae": Metric("mean absolute error", ",.6g", True),
    "rmse": Metric("RMSE", ",.6g", True),
    "r2": Metric("R\N{SUPERSCRIPT TWO}"),
    "ndcg_at_10": Metric("nDCG at 10"),
    "recall_at_1": Metric("recall at 1"),
    "recall_at_10": Metric("recall at 10"),
    "perplexity": Metric("perplexity", ".2f", True),
}


def metrics_in(results: Results) -> Results:
    """The first is the task's headline. One that is not defined is None."""
    return {key: value for key, value in results.items() if key in METRICS}


def averaged(truth: Any, found: Any, labels: Any, average: str) -> tuple[float, float, float]:
    """Precision, recall and F1."""
    from sklearn.metrics import precision_recall_fscore_support as scores

    precision, recall, f1, _ = scores(truth, found, labels=labels, average=average, zero_division=0)
    return float(precision), float(recall), float(f1)


def by_class(truth: Any, found: Any, ids: Sequence[int], labels: list[str]) -> Results:
    """A table, and warnings of the classes that an average would hide."""
    from sklearn.metrics import precision_recall_fscore_support as scores

    columns = [c.tolist() for c in scores(truth, found, labels=ids, zero_division=0)]
    table = {
        labels[index]: {"precision": precision, "recall": recall, "f1": f1, "support": int(count)}
        for index, precision, recall, f1, count in zip(ids, *columns, strict=True)
    }
    missed = [label for label, row in table.items() if row["support"] and not row["recall"]]
    absent = [label for label in labels if not table.get(label, {}).get("support")]
    messages = []
    if missed:
        messages.append(f"Recall is 0 for {listed(missed)}: the model finds none.")
    if absent:
        messages.append(f"The scores say nothing of {listed(absent)}: none is there.")
    return {"per_class": table, "warnings": messages}


def confusion(truth: Any, found: Any, ids: Sequence[int], labels: list[str]) -> Results:
    """Rows are what is true, and columns what was predicted."""
    from sklearn.metrics import confusion_matrix

    counts = np.bincount(truth, minlength=len(labels))
    kept = sorted(sorted(ids, key=lambda index: -counts[index])[:_MOST_CONFUSED])
    with warnings.catch_warnings(action="ignore"):  # of a single class
        matrix = confusion_matrix(truth, found, labels=kept).tolist()
    names = [labels[index] for index in kept]
    return {"confusion": {"rows": names, "columns": names, "counts": matrix}}


def label_confusion(truth: Any, found: Any, ids: Sequence[int], labels: list[str]) -> Results:
    from sklearn.metrics import multilabel_confusion_matrix

    kept = sorted(sorted(ids, key=lambda index: -int(truth[:, index].sum()))[:_MOST_CONFUSED])
    matrix = multilabel_confusion_matrix(truth, found, labels=kept).reshape(-1, 4)[:, ::-1]
    columns = ["found", "missed", "wrongly given", "rightly left out"]
    rows = [labels[index] for index in kept]
    return {"confusion": {"rows": rows, "columns": columns, "counts": matrix.tolist()}}


def correlations(truth: Any, found: Any) -> Results:
    from scipy import stats

    if np.ptp(truth) == 0 or np.ptp(found) == 0:
        return {"spearman": None, "pearson": None}
    return {
        "spearman": finite(stats.spearmanr(truth, found).statistic),
        "pearson": finite(stats.pearsonr(truth, found).statistic),
    }


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def of_rankings(rankings: list[tuple[list[float], list[float]]], candidates: int) -> Results:
    """For each query, the relevance of its first ten, in order, and of the relevant others.

    `candidates` is the most that a query has: with ten or fewer, any model recalls all.
    """
    from sklearn.metrics import ndcg_score

    gains = np.zeros((len(rankings), 2 * CUT))
    for row, (first, others) in zip(gains, rankings, strict=True):
        row[: len(first)] = first
        row[CUT : CUT + min(len(others), CUT)] = sorted(others, reverse=True)[:CUT]
    order = np.broadcast_to(-np.arange(2.0 * CUT), gains.shape)
    relevant = (gains[:, :CUT] > 0).sum(1) + [len(others) for _, others in rankings]
    results = {"ndcg_at_10": float(ndcg_score(gains, order, k=CUT, ignore_ties=True))}
    for cut in (CUT, 1) if candidates > CUT else (1,):
        results[f"recall_at_{cut}"] = float(np.mean((gains[:, :cut] > 0).sum(1) / relevant))
    return results | {"candidates": candidates}
