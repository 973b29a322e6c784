"""Putting results into the docs.

A block of a page lies between `<!-- name -->` and `<!-- end -->`. A table goes into the block that
has its title, or else, under its title, into the one that has its suite's name.
"""

import io
import re
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = ("docs/benchmarks.md", "docs/accuracy.md")
SETUPS = "Setups"


def markdown_table(header, rows):
    lines = [f"| {' | '.join(row)} |" for row in [header, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


@contextmanager
def drawing(name, plots, size):
    """Yield a figure, and put its SVG into `plots`."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    yield (figure := Figure(figsize=size, layout="constrained"))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": name}), io.StringIO() as svg:
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        plots[name] = svg.getvalue()


def _plot_jobs(readme, plots):
    jobs = re.findall(r"^\| (.+?) \| .+? \| (.+?), .* \| ([\d.]+)x \|$", readme, re.M)[::-1]
    with drawing("whole_jobs", plots, (8, 0.8 + 0.36 * len(jobs))) as figure:
        figure.get_layout_engine().set(rect=(0.03, 0, 0.97, 1))  # a viewer's font may be wider
        axes = figure.subplots()
        bars = axes.barh([job for job, *_ in jobs], [float(ratio) for *_, ratio in jobs], 0.6)
        axes.bar_label(bars, [f"{ratio}x {peer}" for _, peer, ratio in jobs], padding=4)
        axes.axvline(1, color="black", linestyle=":")
        axes.margins(x=0.45)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel("bitlean's speed over the fastest peer's")


def _block(page, name):
    return re.search(rf"^<!-- {re.escape(name)} -->\n(.*?)^<!-- end -->", page, re.M | re.S)


def _with_block(page, name, text):
    if not (block := _block(page, name)):
        raise LookupError(f"the docs have no place for {name!r}: add a block of that name")
    # Without the blank lines, some renderers take the table for a part of the comment.
    return f"{page[: block.start(1)]}\n{text}\n\n{page[block.end(1) :]}"


def _with_setup(page, suite, setup):
    """Suites can be run one at a time, so each is listed with what it last ran on."""
    suites = {}
    for line in _block(page, SETUPS)[1].strip().splitlines()[2:]:
        names, *cells = line.strip("| ").split(" | ")
        suites |= dict.fromkeys(names.split(", "), tuple(cells))
    suites[suite] = tuple(setup.values())
    rows = [
        [", ".join(name for name in sorted(suites) if suites[name] == cells), *cells]
        for cells in dict.fromkeys(suites.values())
    ]
    return _with_block(page, SETUPS, markdown_table(["Suites", *setup], rows))


def _with_headline(readme, label, cells):
    if not (row := re.search(rf"^\| {re.escape(label)} \|.*", readme, re.M)):
        raise LookupError(f"the README has no row for {label!r}: add one")
    return f"{readme[: row.start()]}| {' | '.join([label, *cells])} |{readme[row.end() :]}"


def write(suite, setup, results, root=ROOT):
    """Replace a suite's tables, plots and headlines, or none of them if one has no place."""
    speed, accuracy, readme = (root / name for name in (*PAGES, "README.md"))
    texts = {path: path.read_text(encoding="utf-8") for path in (speed, accuracy, readme)}

    def put(name, text):
        path = accuracy if _block(texts[accuracy], name) else speed
        texts[path] = _with_block(texts[path], name, text)

    unplaced = []
    for title, table in results.tables.items():
        if _block(texts[speed] + texts[accuracy], title):
            put(title, table)
        else:
            unplaced.append(f"{title}:\n\n{table}")
    if unplaced:
        put(suite, "\n\n".join(unplaced))
    for label, cells in results.headlines.items():
        texts[readme] = _with_headline(texts[readme], label, cells)
    if results.headlines:
        _plot_jobs(texts[readme], results.plots)
    texts[speed] = _with_setup(texts[speed], suite, setup)
    texts |= {root / "docs" / "plots" / f"{name}.svg": svg for name, svg in results.plots.items()}
    for path, text in texts.items():
        (staged := path.with_suffix(".new")).write_text(text, encoding="utf-8")
        staged.replace(path)
