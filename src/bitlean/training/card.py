"""The report in a fine-tune's folder: a model card, with its plots."""

import html
import json
import re
from pathlib import Path
from typing import Any

from bitlean.data.messages import printable
from bitlean.files.atomic import writing
from bitlean.files.new_folder import CARD_MARK, CARD_NAMES, PLOTS_FOLDER, is_own_card
from bitlean.training import plots
from bitlean.training.metrics import Results
from bitlean.training.summary import Table, class_table, measured_on, metric_table, step_table

_PIPELINES = {
    "tagging": "token-classification",
    "embedding": "sentence-similarity",
    "reranking": "text-ranking",
    "causal-lm": "text-generation",
}
# What Markdown would take for formatting, a formula, a link or an emoji.
_MARKS = re.compile(r"[\\`*_\[\]|~$@]|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_MOST_CLASSES = 1000


def write_card(
    folder: Path,
    target: Path,
    settings: dict[str, Any],
    results: Results,
    losses: list[tuple[int, float]],
) -> None:
    """Into `folder`, which is to enter `target`. A card gets published, so it has no paths."""
    task, model = settings["task"], settings["model"]
    is_local = Path(model).expanduser().exists()
    model = Path(model).expanduser().resolve().name if is_local else model
    header = {
        "library_name": "sentence-transformers" if task == "embedding" else "transformers",
        "pipeline_tag": _PIPELINES.get(task, "text-classification"),
        **({} if is_local else {"base_model": model}),
        "tags": ["bitlean"],
    }
    start, of, path = measured_on(results).partition(" of ")
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(v)}" for key, v in header.items()), "---"]),
        CARD_MARK,
        f"# {_escaped(model)}, fine-tuned for {task}",
        *(f"> **Warning.** {_escaped(message)}" for message in results["warnings"]),
        "## Scores",
        f"On {_escaped(start + of + Path(path).name)}.",
        _markdown(metric_table(results)),
    ]
    if "per_class" in results:
        parts.append(_markdown(class_table(results, _MOST_CLASSES)))
    with writing(folder / PLOTS_FOLDER):
        (folder / PLOTS_FOLDER).mkdir()
        if matrix := results.get("confusion"):
            plots.draw_confusion(folder / PLOTS_FOLDER / "confusion.svg", **matrix)
            rows = zip(matrix["rows"], matrix["counts"], strict=True)
            table = [["true \N{DOWNWARDS ARROW}", *matrix["columns"]]]
            table += [[name, *(f"{count:,}" for count in counts)] for name, counts in rows]
            picture = f"![The confusion matrix]({PLOTS_FOLDER}/confusion.svg)"
            parts += ["## Confusion matrix", picture, _markdown(table)]
        parts.append("## Training")
        if "steps" in results:
            parts.append(_markdown(step_table(results)))
        if losses:
            plots.draw_loss(folder / PLOTS_FOLDER / "loss.svg", losses)
            parts.append(f"![The loss by step]({PLOTS_FOLDER}/loss.svg)")
    shown = settings | {"model": model, "skipped_rows": results["skipped_rows"] or None}
    shown["data"] = f"SHA-256 {settings['data'][:16]}"
    rows_of_settings = [[n.replace("_", " "), str(v)] for n, v in shown.items() if v is not None]
    parts.append(_markdown([["setting", "value"], *rows_of_settings]))

    # A README that the user wrote stays.
    free = [n for n in CARD_NAMES if not (target / n).exists() or is_own_card(target / n)]
    with writing(card := folder / [*free, CARD_NAMES[-1]][0]):
        card.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _escaped(text: str) -> str:
    return _MARKS.sub(r"\\\g<0>", html.escape(printable(text), quote=False))


def _markdown(table: Table) -> str:
    lines = [f"| {' | '.join(map(_escaped, row))} |" for row in table]
    return "\n".join([lines[0], "|---" + "|--:" * (len(table[0]) - 1) + "|", *lines[1:]])
