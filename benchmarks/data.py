"""The data sets that docs/benchmarks.md names."""

import csv


def sst2(folder, split):
    """Return its sentences and their labels."""
    with (folder / f"sst2_{split}.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    return [row["sentence"].strip() for row in rows], [int(row["label"]) for row in rows]


def paragraphs(folder, split="test"):
    lines = (folder / f"wikitext2_{split}.txt").read_text(encoding="utf-8").splitlines()
    return [line.strip() for line in lines if len(line) > 200]


def first_sentences(folder, split):
    """Each paragraph's first sentence, with the rest of it."""
    parts = (paragraph.partition(" . ") for paragraph in paragraphs(folder, split))
    return [{"anchor": f"{first} .", "positive": rest} for first, _, rest in parts if rest]


def passages(folder, tokenizer, count, tokens):
    """Texts of that many tokens, special ones included, or a few less to end with a word."""
    text, found = " ".join(paragraphs(folder)[: count * tokens // 64]), []
    for _ in range(count):
        offsets = tokenizer(text[: 10 * tokens], return_offsets_mapping=True, verbose=False)[
            "offset_mapping"
        ]
        end = text.rindex(" ", 0, offsets[tokens - 2][1] + 1)
        found.append(text[:end])
        text = text[end + 1 :]
    return found


def tagged_sentences(folder):
    text = (folder / "wnut17_dev.conll").read_text(encoding="utf-8").replace("\t\n", "\n")
    blocks = (zip(*map(str.split, b.splitlines()), strict=True) for b in text.strip().split("\n\n"))
    return [{"tokens": list(tokens), "tags": list(tags)} for tokens, tags in blocks]


def wnut17(folder):
    return [" ".join(sentence["tokens"]) for sentence in tagged_sentences(folder)]
