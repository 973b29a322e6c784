"""The tasks, and reading the data of one."""

from typing import Any

from bitlean.data.dataset import Dataset, Rows
from bitlean.data.given import Reading, opened_data
from bitlean.data.shapes import classes_or_task
from bitlean.data.splits import warn_of_overlap
from bitlean.training.tasks.answering import Answering
from bitlean.training.tasks.causal_lm import CausalLM
from bitlean.training.tasks.classification import Classification
from bitlean.training.tasks.embedding import Embedding
from bitlean.training.tasks.multi_label import MultiLabel
from bitlean.training.tasks.regression import Regression
from bitlean.training.tasks.reranking import Reranking
from bitlean.training.tasks.tagging import Tagging
from bitlean.training.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "multi-label": MultiLabel,
    "regression": Regression,
    "tagging": Tagging,
    "embedding": Embedding,
    "reranking": Reranking,
    "causal-lm": CausalLM,
    "answering": Answering,
}


def load_dataset(
    task: str | None, data: Any, eval: Any, reading: Reading, holdout: float, seed: int
) -> tuple[str, Dataset]:
    """Read and check both, and hold out a share of the first."""
    with opened_data(data, reading) as given:
        found = task or classes_or_task(given)
        task = "classification" if isinstance(found, Rows) else found
        kind = TASKS[task]
        rows = found if isinstance(found, Rows) else kind.read(given, None)
        skipped = given.report_skipped()
    train, held_out = rows.items, list[Any]()
    if holdout:
        train, held_out = kind.split(train, holdout, seed, reading.legacy)
    if eval is not None:
        with opened_data(eval, reading, "eval") as given:
            measured, name = kind.read(given, rows).items, f"{kind.unit} of {given.name}"
            skipped += given.report_skipped()
        warn_of_overlap(map(kind.key, rows.items), list(map(kind.key, measured)), given.name)
    elif held_out:
        measured, name = held_out, f"held-out {kind.unit}"
    else:
        measured, name = kind.sample(train), f"training {kind.unit} (none were held out)"
    return task, Dataset(train, held_out, measured, name, rows.labels, rows.text_columns, skipped)
