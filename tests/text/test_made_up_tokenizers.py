"""On made-up tokenizers and texts, ids and decoded text are transformers', from a folder and from
its GGUF. FUZZ_EXAMPLES=3000 searches longer."""

import json
import os
from collections import Counter
from functools import cache

import gguf
import pytest
import transformers
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from bitlean.checkpoints.gguf.file import GgufFile
from bitlean.checkpoints.gguf.tokenizer import tokenization_of
from bitlean.convert import gguf_tokenizer
from bitlean.text import loading
from bitlean.text.classes import WORDS_PATTERN
from bitlean.text.prompts import Prompts
from bitlean.text.tokenization import read_tokenization
from tests.decoder.language_models import TEXT, byte_level, sentencepiece, streamed
from tests.encoder.text_models import tokenizer_of

TOKENS = ["<|user|>", "</s>", "<｜tool▁calls▁begin｜>", "[X Y]", "film", "Ab", "\n\n", "<s>", "  "]
WORDS = [
    *TEXT.split(),
    *TOKENS,
    " ",
    "  ",
    "\n",
    "a",
    "up",
    "Y",
    "AB",
    "12345",
    "é",
    "e\u0301",
    " .",
]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=8).map("".join)
FLAGS = st.fixed_dictionaries(
    {"special": st.booleans(), "normalized": st.booleans()}
    | dict.fromkeys(("lstrip", "rstrip", "single_word"), st.sampled_from([False, False, True]))
)
ADDED = st.dictionaries(st.sampled_from(TOKENS), FLAGS, max_size=3)
ROLES = st.dictionaries(
    st.sampled_from(
        ["bos_token", "eos_token", "pad_token", "sep_token", "mask_token", "image_token"]
    ),
    st.sampled_from([*TOKENS[:4], "<s>", "<|im_end|>"]),
    max_size=3,
)
OPTIONS = st.fixed_dictionaries(
    {},
    optional=dict.fromkeys(
        (
            "legacy",
            "add_prefix_space",
            "add_bos_token",
            "clean_up_tokenization_spaces",
            "do_lower_case",
        ),
        st.booleans(),
    )
    | {
        "split_special_tokens": st.sampled_from([False, False, True]),
        "additional_special_tokens": st.lists(st.sampled_from(TOKENS[:4]), max_size=2, unique=True),
    },
)
IN_BYTES = splitters.ByteLevel(False, use_regex=False)
SPACES = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
# For each kind of vocabulary: its classes, and other normalizers and pre-tokenizers.
KINDS = {
    "byte-level": (
        ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizerFast", "RobertaTokenizer"],
        [
            (
                normalizers.NFC(),
                splitters.Sequence(
                    [splitters.Split(Regex(WORDS_PATTERN % digits), "isolated"), IN_BYTES]
                ),
            )
            for digits in ("", "{1,3}", "{1,2}")
        ]
        + [(None, splitters.ByteLevel(space)) for space in (False, True)]
        + [(normalizers.Lowercase(), splitters.ByteLevel(False))],
    ),
    "sentencepiece": (
        ["LlamaTokenizer", "LlamaTokenizerFast", "GemmaTokenizer"],
        [(None, splitters.Metaspace("▁", scheme, False)) for scheme in ("first", "always", "never")]
        + [
            (SPACES[1], None),
            (None, splitters.Metaspace()),
            (normalizers.NFKC(), splitters.Metaspace()),
        ],
    ),
    "Bert": (["BertTokenizer", "MPNetTokenizer"], [(normalizers.NFKC(), splitters.Whitespace())]),
    "XLMRoberta": (
        ["XLMRobertaTokenizer", "CamembertTokenizer", "DebertaV2Tokenizer"],
        [(None, splitters.Metaspace())],
    ),
}


@cache
def vocabulary(kind):
    makers = {"byte-level": byte_level, "sentencepiece": sentencepiece}
    return (makers[kind]() if kind in makers else tokenizer_of(kind).backend_tokenizer).to_str()


@st.composite
def folders(draw):
    """The contents of each file."""
    kind = draw(st.sampled_from([*KINDS, "byte-level", "sentencepiece"]))
    classes, pipelines = KINDS[kind]
    tokenizer = Tokenizer.from_str(vocabulary(kind))
    if pipeline := draw(st.sampled_from([None, *pipelines])):
        tokenizer.normalizer, tokenizer.pre_tokenizer = pipeline
    if kind == "byte-level":
        tokenizer.model.ignore_merges = draw(st.booleans())
    if kind == "sentencepiece" and draw(st.booleans()):
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        )
    tokenizer.add_tokens([AddedToken(text, **flags) for text, flags in draw(ADDED).items()])
    if template := draw(st.sampled_from([None, "$A", "first $A", "first $A last", "last last $A"])):
        tokenizer.post_processor = processors.TemplateProcessing(
            template, special_tokens=[("first", 2), ("last", 3)]
        )
    config = draw(ROLES) | draw(OPTIONS)
    config["tokenizer_class"] = draw(st.sampled_from(["PreTrainedTokenizerFast", *classes]))
    files = {"tokenizer.json": json.loads(tokenizer.to_str()), "tokenizer_config.json": config}
    files["config.json"] = {"model_type": draw(st.sampled_from(["llama", "qwen3"]))}
    if draw(st.booleans()):
        listed = {
            t["id"]: {k: t[k] for k in t if k != "id"}
            for t in files["tokenizer.json"]["added_tokens"]
        }
        more = [flags | {"content": text} for text, flags in draw(ADDED).items()]
        config["added_tokens_decoder"] = listed | dict(enumerate(more, 1000))
    if draw(st.booleans()):
        files["special_tokens_map.json"] = {
            role: {"content": text, "lstrip": True} if draw(st.booleans()) else text
            for role, text in draw(ROLES).items()
        }
    if draw(st.booleans()):
        files["added_tokens.json"] = {text: id for id, text in enumerate(draw(ADDED), 2000)}
    return files


def through_a_file(keys, path):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return GgufFile(path).keys


def has_twins(tokenizer):
    """Where a normalizer makes two added tokens one, the library takes either at random."""
    normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
    added = tokenizer.get_added_tokens_decoder().values()
    texts = [normalize(token.content) for token in added if token.normalized]
    return len(set(texts)) < len(texts)


@pytest.mark.filterwarnings("error:.*needs transformers")
def test_ids_and_text_are_transformers(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(loading, "find_spec", lambda name: None)  # or it could be its own oracle
    outcomes = Counter()

    @settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 250)))
    @given(folders(), st.lists(TEXTS, min_size=3, max_size=6))
    def check(files, texts):
        folder = tmp_path_factory.mktemp("tokenizer")
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content), "utf-8")
        texts = [*texts, "".join(TOKENS), " ".join(TOKENS)]
        try:
            theirs = transformers.AutoTokenizer.from_pretrained(folder)
            expected = theirs(texts).input_ids
        except BaseException as error:  # such as a token that its normalizer leaves nothing of
            assume(type(error).__name__ not in ("ValueError", "PanicException"))
            raise
        assume(not has_twins(theirs.backend_tokenizer))
        ours = [read_tokenization(folder, {})]
        rows = max(theirs.get_vocab().values()) + 4
        try:
            keys = gguf_tokenizer.keys_of(ours[0], rows)
        except NotImplementedError as error:
            names = ("BPE", "normalizer", "pre_tokenizer", "add_prefix_space", "ignore_merges")
            assert any(name in str(error) for name in names), error
            outcomes["refused"] += 1
        else:
            ours.append(tokenization_of(through_a_file(keys, folder / "m.gguf")))
            outcomes["converted"] += 1
        for tokenization in ours:
            assert tokenization.special.items() >= theirs.special_tokens_map.items()
            for text, ids in zip(texts, expected, strict=True):
                assert Prompts(tokenization, 999).of_text(text) == ids
                ids = [*ids[:2], rows - 1, *ids[2:]]  # which no token has
                assert streamed(tokenization, ids) == theirs.decode(ids, skip_special_tokens=True)

    check()
    assert outcomes["converted"] > outcomes.total() / 3
