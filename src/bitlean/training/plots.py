"""The plots of a model card. Their words stay text, so a viewer's fonts show any alphabet."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from bitlean.data.messages import printable

_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "bitlean", "text.parse_math": False}
_LONGEST_NAME = 30


@contextmanager
def _axes(path: Path, width: float, height: float) -> Iterator[Any]:
    from matplotlib import style
    from matplotlib.figure import Figure

    # It warns of letters that its own font lacks.
    with style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure.subplots()
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def draw_loss(path: Path, losses: list[tuple[int, float]]) -> None:
    steps, values = np.array(losses).T
    window = np.ones(-(-len(values) // 20))
    smooth = np.convolve(values, window, "same") / np.convolve(values * 0 + 1, window, "same")
    with _axes(path, 6.4, 3.2) as axes:
        axes.plot(steps, values, color="C0", alpha=0.3, linewidth=1)
        axes.plot(steps, smooth, color="C0", marker="o" if len(values) < 20 else "")
        axes.set(xlabel="step", ylabel="training loss", ylim=(0, None))


def draw_confusion(path: Path, rows: list[str], columns: list[str], counts: Any) -> None:
    """Colours are shares of a row, so that a rare class shows as well as a common one."""
    counts = np.array(counts)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    with _axes(path, 3 + 0.6 * len(columns), 2.2 + 0.4 * len(rows)) as axes:
        axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
        for row, column in zip(*counts.nonzero(), strict=True):
            color = "white" if shares[row, column] > 0.5 else "black"
            place = column + 0.5, row + 0.5
            axes.text(*place, f"{counts[row, column]:,}", ha="center", va="center", color=color)
        axes.set_xticks(np.arange(len(columns)) + 0.5, _short(columns), rotation=40, ha="right")
        axes.set_yticks(np.arange(len(rows)) + 0.5, _short(rows))
        axes.set(xlabel="predicted", ylabel="true", ylim=(len(rows), 0))


def _short(names: list[str]) -> list[str]:
    return [printable(n[:_LONGEST_NAME]) + ("..." if len(n) > _LONGEST_NAME else "") for n in names]
