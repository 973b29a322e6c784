"""A tagger reads raw text in the words that its data had."""

import itertools
import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import bitlean
from bitlean.cli.main import main
from bitlean.encoder import Encoder
from bitlean.encoder.words import WORDS_KEY, WordCut
from tests.tiny_models import tiny_config

pytestmark = pytest.mark.filterwarnings("ignore::bitlean.training.ScoreWarning")

WORDS = ["we", "saw", "Paris", "then", "left", "U", "S", *"我住在南京,.()"]
SENTENCES = {
    "我 住 在 南 京": "O O O B-LOC I-LOC",
    "we saw Paris , then left": "O O B-LOC O O O",
    "we left ( Paris ) .": "O O O B-LOC O O",
    "then we saw U.S. , then left .": "O O O B-LOC O O O O",
}
TOKENS = [{"tokens": text.split(), "tags": tags.split()} for text, tags in SENTENCES.items()]
RAW = {
    "我住在南京": (3, 5),
    "we saw Paris, then left": (7, 12),
    "we  left\n(Paris).": (10, 15),
    "then we saw U.S., then left.": (12, 16),
}
SPANS = [{"text": text, "spans": [[*span, "LOC"]]} for text, span in RAW.items()]


def save_base(folder, kind, family="xlm-roberta"):
    """Each kind gives a word other tokens after a space than without one."""
    space = "Ġ" if kind == "bytes" else "▁"
    words = WORDS
    if kind == "bytes":
        splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
        words = [splitter.pre_tokenize_str(word)[0][0] for word in WORDS]
    pieces = ["<unk>", "<pad>", "<s>", "</s>", space, *words, *(space + word for word in words)]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    if kind == "whole text":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = splitter if kind == "bytes" else pre_tokenizers.Metaspace()
    backend.post_processor = processors.BertProcessing(("</s>", 3), ("<s>", 2))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
    if kind == "XLM-R":  # its space is a token apart from a Chinese character, at the same offset
        kept = [piece for piece in pieces[4:] if piece[1:].isascii()]
        pieces = ["<s>", "<pad>", "</s>", "<unk>", *kept, "<mask>"]
        tokenizer = transformers.XLMRobertaTokenizer([(piece, -1.0) for piece in pieces])
    tokenizer.save_pretrained(folder)
    config = tiny_config(family)
    config.update({"vocab_size": len(pieces), "max_position_embeddings": 32})
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder


def trained(folder, rows, kind="metaspace", family="xlm-roberta"):
    base = save_base(folder / "base", kind, family)
    results = bitlean.finetune(base, rows, folder / "out", "tagging", 60, lr=4e-3, holdout=0)
    assert results["f1"] == 1
    return folder / "out"


def check_on_raw_text(folder):
    found = Encoder.from_pretrained(folder).tag(list(RAW))
    expected = [[(text[start:end], start, end)] for text, (start, end) in RAW.items()]
    assert [[(e["text"], e["start"], e["end"]) for e in some] for some in found] == expected


@pytest.mark.parametrize(
    ("kind", "rows"),
    [("XLM-R", TOKENS), ("bytes", TOKENS), ("whole text", TOKENS), ("XLM-R", SPANS)],
)
def test_entities_are_found_in_raw_text(tmp_path, kind, rows):
    check_on_raw_text(folder := trained(tmp_path, rows, kind))
    assert [bitlean.evaluate(folder, data)["f1"] for data in (TOKENS, SPANS)] == [1, 1]


@pytest.mark.parametrize("kind", ["metaspace", "bytes"])
def test_a_trained_tagger_reads_as_it_did_if_new_spans_fit(tmp_path, kind):
    base = save_base(tmp_path / "base", kind)
    labels = {"id2label": dict(enumerate(["O", "B-LOC", "I-LOC"]))}
    model = transformers.AutoModelForTokenClassification.from_pretrained(base, **labels)
    model.save_pretrained(base)
    bitlean.finetune(base, SPANS[1:3], tmp_path / "out", "tagging", 1, lr=1e-30, holdout=0)
    before, after = (Encoder.from_pretrained(f).tag(list(RAW)) for f in (base, tmp_path / "out"))
    assert before == after and any(before)


def test_a_family_that_the_engine_lacks(tmp_path):
    assert bitlean.evaluate(trained(tmp_path, TOKENS, family="gpt2"), SPANS)["f1"] == 1


def test_the_cut_stays_with_the_model_and_older_folders_open(tmp_path, capsys):
    folder = trained(tmp_path, TOKENS)
    Encoder.from_pretrained(folder).save_pretrained(tmp_path / "int8")
    config = json.loads((tmp_path / "int8/config.json").read_text())
    assert config[WORDS_KEY] == {"version": 1, "shapes": ["x.x."], "by_character": False}
    (tmp_path / "in.txt").write_text("我住在南京", "utf-8")
    assert main(["predict", str(tmp_path / "int8"), str(tmp_path / "in.txt")]) == 0
    assert [e["text"] for e in json.loads(capsys.readouterr().out)["entities"]] == ["南京"]

    def with_config(**changes):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        return folder

    check_on_raw_text(with_config(**{WORDS_KEY: None}))
    # One that has learned spans without a cut goes on reading raw text.
    older = Encoder.from_pretrained(with_config(bitlean_text_columns=["text"]))
    assert [e["text"] for e in older.tag("we saw Paris, then left")] == ["Paris,"]
    for saved, message in [({"version": 2}, "upgrade bitlean"), ({"shapes": 1}, "is damaged")]:
        with pytest.raises(ValueError, match=message):
            Encoder.from_pretrained(with_config(**{WORDS_KEY: saved})).tag("we")


@pytest.mark.parametrize(
    ("data", "raw", "spaced"),
    [
        ("a well-known firm .", "Rolls-Royce-like, so.", "Rolls-Royce-like , so ."),
        ("a well - known firm", "Rolls-Royce", "Rolls - Royce"),
        ("Ada 's 1,000 , so", "Bob's 'Paris' 2,500,000, 7", "Bob 's ' Paris ' 2,500,000 , 7"),
        ("l' eau", "d'Italie", "d' Italie"),
        ("Mr. Li left . So . Go .", "in Paris.", "in Paris ."),
        ("in C++ and snake_case", "(C++) my_name _ x", "( C++ ) my_name _ x"),
        ("2 0 0 8 年", "在IBM的19年", "在 I B M 的 1 9 年"),
        ("南京 很 好", "在IBM的19年、ラーメン", "在 IBM 的 19 年 、 ラ ー メ ン"),
        ("so it is", "दिल्ली, cafe\u0301! กินข้าว", "दिल्ली , cafe\u0301 ! กิ น ข้ า ว"),
    ],
)
def test_what_the_data_keeps_together_stays_together(data, raw, spaced):
    assert WordCut.learned([data.split()], None).spaced(raw).text == spaced


def test_an_earlier_cut_holds_where_new_data_says_nothing():
    cut = WordCut.learned([["well", "-", "known"]], WordCut(("a-a", "x.x.")))
    assert cut.shapes == ("x.x.",)


@given(st.text() | st.text("ab1 \n-_.南\u0301"), st.booleans())
def test_cutting_moves_only_spaces(raw, by_character):
    spaced = WordCut(("a-x", "x_x", "x.x.", "__"), by_character).spaced(raw)
    assert "".join(spaced.text.split()) == "".join(raw.split())
    words = spaced.text.split(" ") if spaced.text else []
    starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
    for start, word in zip(starts, words, strict=False):
        assert raw[slice(*spaced.raw_span(start, start + len(word)))] == word
