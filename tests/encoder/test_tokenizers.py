"""transformers' tokenizers are the oracle, over classes and the settings of their folders."""

import json
import pickle
import shutil

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from bitlean.encoder import tokenizer as loading
from bitlean.encoder.texts import Reader
from bitlean.text.tokenizer import Tokenizer
from tests.encoder.text_models import CORPUS, PAIRS, TEXTS, edit_json, tokenizer_of

# The class, and the model's type.
COMMON = [
    *[("Bert", "bert"), ("Bert", "nomic_bert"), ("Bert", "distilbert")],
    *[("DistilBert", "distilbert"), ("MPNet", "mpnet"), ("Roberta", "roberta")],
    *[("XLMRoberta", "xlm-roberta"), ("Generic", "modernbert"), ("Generic", "bert")],
]
RARER = [
    *[("Camembert", "camembert"), ("DebertaV2", "deberta-v2"), ("Llama", "llama")],
    *[("Qwen2", "qwen2"), ("Qwen2", "qwen3"), ("Gemma", "gemma3_text")],
]
NEW = {"content": "<new>", "lstrip": True, "normalized": False, "special": True}
LEFT = {"direction": "Left", "max_length": 9, "strategy": "LongestFirst", "stride": 0}
# What changes in tokenizer_config.json, tokenizer.json, and other files.
SETTINGS = {
    "as saved": ({}, {}),
    "no class": ({"tokenizer_class": None}, {}),
    "the generic class": ({"tokenizer_class": "PreTrainedTokenizerFast"}, {}),
    "no types": ({"model_input_names": ["input_ids", "attention_mask"]}, {}),
    "types": ({"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}, {}),
    "no post_processor": ({}, {"post_processor": None}),
    "another pipeline": (
        {},
        {"normalizer": {"type": "NFKC"}, "pre_tokenizer": {"type": "Whitespace"}},
    ),
    "cased": ({"do_lower_case": False, "tokenize_chinese_chars": False}, {}),
    "accents": ({"do_lower_case": True, "strip_accents": False}, {}),
    "a prefix space": ({"add_prefix_space": True}, {}),
    "no prefix space": ({"add_prefix_space": False}, {}),
    "bos and eos": ({"add_bos_token": False, "add_eos_token": True}, {}),
    "from the left": ({"truncation_side": "left"}, {}),
    "from the left in the file": ({}, {"truncation": LEFT}),
    "split special tokens": ({"split_special_tokens": True}, {}),
    "added_tokens_decoder": ({"added_tokens_decoder": {"419": NEW}}, {}),
    "additional_special_tokens": ({"additional_special_tokens": ["<new>"]}, {}),
    "a new mask": ({"mask_token": "<new>"}, {}),
    "added_tokens.json": ({}, {}, ("added_tokens.json", {"<new>": 419})),
    "special_tokens_map.json": ({}, {}, ("special_tokens_map.json", {"sep_token": "<new>"})),
}


def write_folder(folder, name, model_type, setting="as saved"):
    tokenizer_of(name).save_pretrained(folder)
    edit_json(folder / "config.json", model_type=model_type)
    config, file, *others = SETTINGS[setting]
    for path, changes in [("tokenizer_config.json", config), ("tokenizer.json", file), *others]:
        edit_json(folder / path, **changes)
    return folder


def assert_same_tokens(ours, theirs, has_types=True, lengths=(14, 500)):
    for items in (TEXTS, PAIRS):
        for length in lengths:
            expected = theirs(items, truncation=True, max_length=length)
            sequences = list(Reader(ours, length).sequences(items))
            assert [sequence.ids for sequence in sequences] == expected["input_ids"]
            zeros = [[0] * len(sequence.ids) for sequence in sequences]
            types = expected.get("token_type_ids", zeros) if has_types else zeros
            assert [sequence.types for sequence in sequences] == types


def grid():
    """`make test` tries every setting on BERT and RoBERTa, and a few on the others."""
    few = ("as saved", "bos and eos", "another pipeline")
    for kind in COMMON + RARER:
        yield pytest.param(*kind, few, id="-".join(kind))
        marks = [pytest.mark.exhaustive] * (kind[1] not in ("bert", "roberta"))
        rest = [setting for setting in SETTINGS if setting not in few]
        yield pytest.param(*kind, rest, id="-".join([*kind, "rest"]), marks=marks)


@pytest.mark.parametrize(("name", "model_type", "tried"), list(grid()))
def test_tokens_are_transformers(tmp_path, name, model_type, tried):
    has_types = model_type in ("bert", "nomic_bert", "roberta", "xlm-roberta", "camembert")
    for setting in tried:
        folder = write_folder(tmp_path / setting, name, model_type, setting)
        if (name, model_type, setting) == ("Generic", "bert", "no class"):
            continue  # BERT's class cannot use that vocabulary
        ours, theirs = Tokenizer.find(folder), transformers.AutoTokenizer.from_pretrained(folder)
        assert_same_tokens(ours, theirs, has_types)

        (saved := tmp_path / setting / "saved").mkdir()
        shutil.copy(folder / "config.json", saved)
        ours.save(saved)
        assert_same_tokens(
            pickle.loads(pickle.dumps(Tokenizer.find(saved))), theirs, has_types, [15]
        )


@pytest.fixture
def no_transformers(monkeypatch):
    monkeypatch.setattr(loading, "find_spec", lambda name: None)


@pytest.mark.parametrize(("name", "model_type"), COMMON)
def test_common_folders_need_no_transformers(tmp_path, no_transformers, name, model_type):
    for setting in ("as saved", "no post_processor", "cased", "no types", "from the left"):
        assert Tokenizer.find(write_folder(tmp_path / setting, name, model_type, setting))


@pytest.mark.filterwarnings("error")
def test_what_needs_transformers_is_named(tmp_path, request):
    rare = write_folder(tmp_path / "rare", "Qwen2", "qwen3")
    added = write_folder(tmp_path / "added", "Bert", "bert", "added_tokens_decoder")
    saved = write_folder(tmp_path / "saved", "Qwen2", "qwen3")
    Tokenizer.find(rare).save(saved)
    request.getfixturevalue("no_transformers")
    assert Tokenizer.find(saved)
    with pytest.warns(UserWarning, match="Qwen2Tokenizer needs transformers"):
        Tokenizer.find(rare)
    with pytest.raises(ModuleNotFoundError, match="added_tokens_decoder needs transformers"):
        Tokenizer.find(added)
    with pytest.warns(UserWarning, match="added_tokens_decoder"):
        Tokenizer.find(added, lenient=True)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_tokenizer_that_exists_only_in_python(tmp_path, side):
    vocabulary = tokenizer_of("Bert").get_vocab()
    (tmp_path / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)), "utf-8")
    edit_json(tmp_path / "config.json", model_type="bert")
    edit_json(
        tmp_path / "tokenizer_config.json",
        tokenizer_class="BertJapaneseTokenizer",
        truncation_side=side,
    )
    ours, theirs = Tokenizer.find(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert not theirs.is_fast
    assert_same_tokens(ours, theirs, lengths=(14, 15, 500))
    ours.save(saved := tmp_path / "saved")
    shutil.copy(tmp_path / "config.json", saved)
    assert_same_tokens(pickle.loads(pickle.dumps(Tokenizer.find(saved))), theirs)
    with pytest.raises(NotImplementedError, match=r"BertJapaneseTokenizer.*offsets"):
        ours.split_with_offsets(["a"])


PARTS = [*" ".join(CORPUS).split(), " ", "\n", "\x00", "a", "1", "京", "́", " a", ","]
RUNS = st.tuples(st.sampled_from(PARTS), st.sampled_from([1, 1, 1, 2, 7, 101, 333]), st.booleans())
LONG_TEXTS = st.lists(RUNS, min_size=8, max_size=40).map(
    lambda runs: "".join(part * count + " " * is_spaced for part, count, is_spaced in runs)
)


@pytest.mark.parametrize("side", ["as saved", "from the left"])
@pytest.mark.parametrize(("name", "model_type"), [COMMON[0], *COMMON[5:7], *RARER[4:]])
def test_a_long_text_gives_the_tokens_of_cutting_afterwards(tmp_path, name, model_type, side):
    ours = Tokenizer.find(write_folder(tmp_path, name, model_type, side))

    @settings(max_examples=10)
    @given(LONG_TEXTS, LONG_TEXTS, st.integers(8, 60))
    def check(first, second, length):
        for item in (first, second, (first, second)):
            whole = ours.split([item] if isinstance(item, str) else list(item))
            reader = Reader(ours, length)
            assert (*reader.sequences([item]), reader.has_cut) == ours.fit(whole, length)

    check()


@pytest.mark.parametrize(("name", "model_type"), [COMMON[0], COMMON[5], RARER[5]])
def test_work_follows_the_tokens_that_are_kept(tmp_path, monkeypatch, name, model_type):
    ours, read = Tokenizer.find(write_folder(tmp_path, name, model_type)), []
    encode = ours._encode
    monkeypatch.setattr(ours, "_encode", lambda f, texts: read.extend(texts) or encode(f, texts))
    document = "the film was great " * 3000
    list(Reader(ours, 64).sequences([document, ("a book", document)]))
    assert sum(map(len, read)) < 2 * 64 * 10


def test_a_damaged_setting_names_the_tokenizer(tmp_path):
    write_folder(tmp_path, "Bert", "bert")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": 3}))
    with pytest.raises(ValueError, match=r"cannot load .*tokenizer"):
        Tokenizer.find(tmp_path)
