"""Public sets of labelled texts. Each gives its training rows and its test rows.

All but SST-2 lie in `corpora`, as NLTK distributes them.
"""

import random
import re
from collections import Counter

from benchmarks import data

_MOST_TESTED = 1000


def _rows(pairs):
    return [{"text": text.strip(), "label": str(label)} for text, label in pairs if text.strip()]


def _lines(path):
    return path.read_text("latin-1").splitlines()


def _split(rows):
    rows = list({row["text"]: row for row in rows}.values())
    random.Random(0).shuffle(rows)
    return rows[_MOST_TESTED:], rows[:_MOST_TESTED]


def sst2(folder):
    return [_rows(zip(*data.sst2(folder, split), strict=True)) for split in ("train", "dev")]


def trec(folder, is_fine=False):
    def read(name):
        parts = (line.partition(" ") for line in _lines(folder / "corpora" / "qc" / name))
        return _rows((text, label if is_fine else label.split(":")[0]) for label, _, text in parts)

    return read("train.txt"), read("test.txt")


def reuters(folder):
    """The headlines of the stories that have one topic."""
    root, splits = folder / "corpora" / "reuters", {"training": [], "test": []}
    for name, *topics in map(str.split, _lines(root / "cats.txt")):
        if len(topics) == 1 and (headline := _lines(root / name)[0]).isupper():
            splits[name.split("/")[0]].append((headline.replace("&lt;", "<"), topics[0]))
    train, test = map(_rows, splits.values())
    return train, random.Random(0).sample(test, _MOST_TESTED)


def subjectivity(folder):
    files = {"objective": "plot.tok.gt9.5000", "subjective": "quote.tok.gt9.5000"}
    root = folder / "corpora" / "subjectivity"
    return _split(_rows((line, n) for n, file in files.items() for line in _lines(root / file)))


def pros_and_cons(folder):
    root = folder / "corpora" / "pros_cons"
    lines = ((line, n) for n in ("Pros", "Cons") for line in _lines(root / f"Integrated{n}.txt"))
    return _split(_rows((re.sub("</?(Pros|Cons)>", "", line), n) for line, n in lines))


def wordnet(folder):
    """Definitions, by the lexicographer's file of their nouns and verbs: 150 of each at most."""
    root, counts, pairs = folder / "corpora" / "wordnet", Counter(), []
    lines = [line for kind in ("noun", "verb") for line in _lines(root / f"data.{kind}")]
    for line in random.Random(0).sample(lines, len(lines)):
        if "|" in line and counts[label := line.split()[1]] < 150:
            counts[label] += 1
            pairs.append((line.partition("|")[2].split(";")[0], label))
    return _split(_rows(pairs))


# The defaults of `finetune` were chosen on the first, and are reported on the second.
FOR_CHOOSING = {"subjectivity": subjectivity, "pros and cons": pros_and_cons, "WordNet": wordnet}
FOR_REPORTING = {
    "SST-2": sst2,
    "TREC, coarse": trec,
    "TREC, fine": lambda folder: trec(folder, is_fine=True),
    "Reuters": reuters,
}


def sample(rows, size, seed):
    return rows if size is None else random.Random(seed).sample(rows, size)
