"""`bitlean.finetune` and `bitlean.evaluate`: whole jobs, from users' data to a score."""

import bitlean.needs_torch  # noqa: F401  # isort: skip

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from bitlean.errors import UserError


class ScoreWarning(UserWarning):
    """A score says less than it seems to."""


def finetune(
    model: str | os.PathLike[str],
    data: Any,
    output: str | os.PathLike[str],
    task: str | None = None,
    epochs: float | None = None,
    *,
    eval: Any = None,
    holdout: float | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
    batch_size: int | None = None,
    lr: float | None = None,
    weight_decay: float = 0.01,
    max_length: int | None = None,
    class_weights: str | None = None,
    seed: int = 0,
    precision: str | None = None,
    optimizer: str = "adamw8bit",
    lora: int | None = None,
    quant: str | None = None,
    adapter_only: bool = False,
    device: torch.device | str | None = None,
    save_every: float = 120,
    resume: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Train a model, save it with a report in the folder `output`, and return its scores.

    The keywords are the flags of `bitlean finetune`.

    Args:
        model: a name on the Hugging Face Hub, or a folder.
        data, eval: a path, a list of dicts, a DataFrame or a `datasets.Dataset`.
        task: "classification", "multi-label", "regression", "tagging", "embedding", "reranking"
            or "causal-lm". By default, the one that the data's shape calls for.
    """
    given = dict(locals())
    from bitlean.training.fine_tune import FineTune
    from bitlean.training.options import Options

    with _naming_keywords():
        return _warned(FineTune(Options(**given)).run())


def evaluate(
    model: Any,
    data: Any,
    task: str | None = None,
    *,
    baseline: Any = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
    quant: str | None = None,
    max_length: int | None = None,
    device: torch.device | str = "cpu",
) -> dict[str, Any]:
    """Return a model's scores on labelled data, beside those of a baseline.

    Args:
        model: a hub name, a folder, or an Encoder.
        data: as for `finetune`.
        task: by default, the one that the model's head is for.
        baseline: another model to compare with, in place of a guess that needs none.
        quant: the scheme to run it in. By default it runs as it was saved.
    """
    from bitlean.data.columns import ColumnNames
    from bitlean.data.given import Reading
    from bitlean.training.evaluation import evaluate_model
    from bitlean.training.predictors import Loading

    named = ColumnNames(text_column, text_pair_column, label_column)
    with _naming_keywords():
        reading, loading = (
            Reading(named, encoding, skip_bad_rows),
            Loading(quant, max_length, device),
        )
        return _warned(evaluate_model(model, data, task, baseline, reading, loading))


def _warned(results: dict[str, Any]) -> dict[str, Any]:
    for message in results.get("warnings", ()):
        warnings.warn(message, ScoreWarning, stacklevel=3)
    return results


@contextmanager
def _naming_keywords() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if " --" in str(error):
            error.add_note("In Python each flag is a keyword: --text-column is text_column.")
        raise
