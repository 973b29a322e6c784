"""A model's scores on a file, and how they compare with a baseline's."""

import warnings
from pathlib import Path
from typing import Any

from bitlean.data.columns import COLUMNS_KEY
from bitlean.data.dataset import Rows
from bitlean.data.given import Reading, opened_data
from bitlean.encoder.texts import TruncationWarning
from bitlean.errors import UserError, require_hf_extra
from bitlean.models.config import Config
from bitlean.training.metrics import METRICS, Results, metrics_in
from bitlean.training.options import check_choice
from bitlean.training.predictors import Loading, Stored
from bitlean.training.progress import log
from bitlean.training.summary import shown
from bitlean.training.tasks import TASKS


def evaluate_model(
    model: Any, data: Any, task: str | None, baseline: Any, reading: Reading, loading: Loading
) -> Results:
    require_hf_extra("evaluate", "sklearn")
    if task is not None:
        check_choice("task", task, TASKS)
    loading.check()
    with opened_data(data, reading) as given:
        stored = Stored(model, loading)
        kind = TASKS[task := task or _task_of(stored)]
        _check_head(stored, task)
        columns = stored.config.get(COLUMNS_KEY)
        is_named = isinstance(columns, list) and all(isinstance(name, str) for name in columns)
        trained = Rows([], stored.labels, tuple(columns) if is_named and columns else ())
        items, skipped = kind.read(given, trained).items, given.report_skipped()

    with warnings.catch_warnings(record=True, action="always", category=TruncationWarning) as met:
        results = kind.measure(predictor := kind.stored_predictor(stored), items)
        other = kind.guess(predictor, items)
        del predictor
        if baseline is not None:
            _check_head(second := Stored(baseline, loading._replace(quant=None)), task)
            if task in ("classification", "multi-label", "tagging") and (
                {*second.labels} != {*stored.labels}
            ):
                raise UserError(f"{second.name} has other labels: choose another --baseline")
            other = Path(second.name).name, kind.measure(kind.stored_predictor(second), items)
    for message in dict.fromkeys(str(warning.message) for warning in met):
        log.warning(message)
    results |= {"evaluated_on": f"{kind.unit} of {given.name}", "skipped_rows": skipped}
    return judged(task, results, *other)


def _task_of(stored: Stored) -> str:
    head, problem = Config(stored.config).task, stored.config.get("problem_type")
    if stored.scores_by_modules:
        return "reranking"
    if head == "sequence":
        if problem in ("regression", "multi_label_classification"):
            return "regression" if problem == "regression" else "multi-label"
        return "reranking" if len(stored.labels) == 1 else "classification"
    if stored.is_causal and not stored.has_modules:
        return "causal-lm"
    return {"token": "tagging", "answer": "answering"}.get(head, "embedding")


def _check_head(stored: Stored, task: str) -> None:
    own = _task_of(stored)
    alike = {
        "reranking": ("classification", "regression", "causal-lm"),
        "regression": ("reranking",),
    }
    if task not in (own, "embedding") and own not in alike.get(task, ()):
        raise UserError(
            f"{stored.name} is a model for {own}, and has no head for {task}: leave out --task, "
            "or train one with finetune"
        )


def judged(task: str, results: Results, name: str, baseline: Results) -> Results:
    """Add the baseline, and a warning where the model is no better."""
    ours, theirs = metrics_in(results), metrics_in(baseline)
    lost = []
    for key in (key for key in TASKS[task].decisive if key in ours):
        sign = -1 if METRICS[key].lower_is_better else 1
        if ours[key] is None or sign * ours[key] <= sign * (theirs[key] or 0):
            label = METRICS[key].name
            lost.append(f"{label} {shown(key, ours[key])} against {shown(key, theirs[key])}")
    warned = [f"The model does not beat the baseline, {name}: {', '.join(lost)}."] if lost else []
    return {
        "task": task,
        **results,
        "baseline": {"name": name, **theirs},
        "warnings": [*warned, *results.get("warnings", ())],
    }
