"""Text goes into and out of Decoder as with transformers, from a folder and from its GGUF."""

import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from bitlean.checkpoints.gguf.file import GgufFile
from bitlean.cli.main import main
from bitlean.decoder import Decoder, model_settings
from bitlean.text.classes import WORDS_PATTERN
from bitlean.text.escaping import Escaping
from bitlean.text.tokenization import Tokenization
from tests.decoder.language_models import (
    TEMPLATE,
    byte_level,
    edit_gguf,
    save_language_model,
    scripted,
    sentencepiece,
    streamed,
    to_gguf,
)
from tests.encoder.text_models import edit_json

HELLO = [{"role": "user", "content": "the film"}]


def with_tokens(backend, *tokens):
    def make():
        (tokenizer := backend()).add_tokens(list(tokens))
        return tokenizer

    return make


def both(folder):
    return [Decoder.from_pretrained(source, None) for source in (folder, to_gguf(folder))]


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False).input_ids


def test_a_stop_text_may_have_special_tokens(tmp_path):
    _, tokenizer = save_language_model(
        tmp_path, backend=with_tokens(byte_level, AddedToken("<|user|>", special=True))
    )
    replies = {
        None: "ok\nhm",
        "<|user|>": "ok\n",
        "\n<|user|>": "ok",
        "|>h": "ok\n",
        "\nh": "ok",
        "<|x": "ok\nhm",
    }
    for decoder in both(tmp_path):
        scripted(decoder, ids_of(tokenizer, "ok\n<|user|>hm"))
        assert {stop: decoder.chat(HELLO, stop=stop) for stop in replies} == replies


def test_a_reply_is_a_text_of_its_own_and_a_continuation_is_not(tmp_path):
    _, tokenizer = save_language_model(tmp_path, backend=sentencepiece)
    for decoder in both(tmp_path):
        scripted(decoder, ids_of(tokenizer, "Yes so"))
        assert (decoder.chat(HELLO), decoder.generate("the film")) == ("Yes so", " Yes so")


@given(st.lists(st.sampled_from([*range(5, 300, 7), 200, 174, 200, 174]), max_size=12))
def test_no_run_of_bytes_breaks_a_stream(ids):
    text = streamed(SENTENCEPIECE, ids)
    if "\ufffd" not in (whole := SENTENCEPIECE.tokenizer.decode(ids)):
        assert text == whole


SENTENCEPIECE = Tokenization(sentencepiece(), {}, (), None)


@pytest.mark.parametrize(
    ("config", "older", "text"),
    [
        (
            {"added_tokens_decoder": {"999": {"content": "<new token>", "special": False}}},
            {},
            "a<new token>",
        ),
        ({"tokenizer_class": "LlamaTokenizer", "legacy": False}, {}, "a<|im_end|>up"),
        ({"tokenizer_class": "LlamaTokenizer", "legacy": True}, {}, "a<|im_end|>up"),
        ({"sep_token": "<pad>", "image_token": "<unk>"}, {"eos_token": "<pad>"}, "a"),
    ],
)
def test_a_folders_config_files_are_followed(tmp_path, config, older, text):
    template = (
        "{{ bos_token }}{{ sep_token }}{{ image_token }}{{ messages[0].content }}{{ eos_token }}up"
    )
    save_language_model(tmp_path, backend=sentencepiece, template=template)
    edit_json(tmp_path / "tokenizer_config.json", **config)
    edit_json(tmp_path / "special_tokens_map.json", **older)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for decoder in both(tmp_path):
        assert decoder.generator.prompts.of_text(text) == theirs(text).input_ids
        assert (
            decoder.generator.prompts.of_chat(HELLO, {})
            == theirs.apply_chat_template(HELLO)["input_ids"]
        )
        assert theirs.eos_token_id in decoder.generator.end_ids


@pytest.mark.parametrize("backend", [byte_level, sentencepiece])
@pytest.mark.parametrize("scheme", [None, "first", "always"])
def test_a_typed_special_token_has_the_ids_of_a_tokenizer_without_it(backend, scheme):
    tokenizer = backend()
    if scheme and backend is sentencepiece:
        tokenizer.normalizer, tokenizer.pre_tokenizer = (
            None,
            pre_tokenizers.Metaspace("▁", scheme, False),
        )
    tokenizer.add_tokens([AddedToken("<|end|>", special=True, rstrip=True), AddedToken("great")])
    without = Tokenizer.from_str(tokenizer.to_str())
    tokenizer.add_special_tokens(["</s>", "[the]"])
    escaping = Escaping(tokenizer)

    @given(
        st.lists(st.sampled_from(["a", " ", "</s>", "[the]", "great", "the", "<"]), max_size=6).map(
            "".join
        )
    )
    def check(typed):
        for form in ("<s>user {}<|end|> up", "{}<|im_end|>{}"):
            expected = without.encode(form.format(typed, typed), add_special_tokens=False)
            text = form.format(*escaping.escaped([typed, typed]))
            found = escaping.encode(text)
            assert found.ids == expected.ids
            spans = [text[slice(*span)] for id, span in zip(*found, strict=True) if id in (2, 3)]
            assert spans in (["<s>"], ["<|im_end|>"])

    check()


def test_a_normalizer_makes_no_special_token_of_users_text():
    tokenizer = byte_level()
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens([AddedToken("</s>", special=True, normalized=True)])
    escaping = Escaping(tokenizer)
    ids = escaping.encode(escaping.escaped("a＜/s＞") + "</s>").ids
    assert ids.count(tokenizer.token_to_id("</s>")) == 1


@pytest.fixture(scope="module")
def greedy(tmp_path_factory):
    """A model, and the tokens that it writes when left to itself."""
    model, tokenizer = save_language_model(folder := tmp_path_factory.mktemp("llama"))
    prompt = ids_of(tokenizer, "the film was great")
    reply = model.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False)[
        0, len(prompt) :
    ]
    return folder, model, tokenizer, prompt, reply.tolist()


@pytest.mark.parametrize(
    "settings_for",
    [
        lambda ids, text: {"stop_strings": [text]},
        lambda ids, text: {"stop_strings": text[:-1]},
        lambda ids, text: {"repetition_penalty": 3.0},
        lambda ids, text: {"no_repeat_ngram_size": 1},
        lambda ids, text: {"no_repeat_ngram_size": 2, "sequence_bias": [[[70], 9.0]]},
        lambda ids, text: {"suppress_tokens": ids[2:4]},
        lambda ids, text: {"begin_suppress_tokens": ids[:3]},
        lambda ids, text: {"bad_words_ids": [ids[1:3], [ids[6]]]},
        lambda ids, text: {"sequence_bias": [[[ids[2], 77], 50.0]], "repetition_penalty": 1.5},
        lambda ids, text: {"eos_token_id": [3, ids[1]], "min_new_tokens": 4},
        lambda ids, text: {"eos_token_id": [3, ids[1]], "min_length": 15},
    ],
)
def test_a_generation_config_is_followed(greedy, settings_for):
    folder, model, tokenizer, prompt, plain = greedy
    texts = (tokenizer.decode(plain[i : i + 2]) for i in range(3, 20))
    settings = {"eos_token_id": 3} | settings_for(
        plain, next(t for t in texts if t.isascii() and t[1:])
    )
    (folder / "generation_config.json").write_text(json.dumps(settings))
    config = transformers.GenerationConfig(**settings, max_new_tokens=30, do_sample=False)
    expected = model.generate(torch.tensor([prompt]), config, tokenizer=tokenizer)[0, len(prompt) :]
    assert expected.tolist() != plain
    decoder = Decoder.from_pretrained(folder, None)
    expected = [id for id in expected.tolist() if id not in decoder.generator.end_ids]
    text = tokenizer.decode(expected, skip_special_tokens=True).rstrip("\ufffd")
    assert decoder.generate(prompt, max_new_tokens=30) == text
    carried = Decoder.from_pretrained(to_gguf(folder)).generator.tokenization.generation
    assert carried == {key: value for key, value in settings.items() if key != "eos_token_id"}


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4},
        {"forced_eos_token_id": 0},
        {"suppress_tokens": [999]},
        {"repetition_penalty": -1},
    ],
)
def test_what_cannot_be_followed_is_named(greedy, settings):
    (greedy[0] / "generation_config.json").write_text(json.dumps(settings))
    with pytest.raises((NotImplementedError, ValueError), match=next(iter(settings))):
        Decoder.from_pretrained(greedy[0]).generate("the")


def test_each_key_of_transformers_has_been_looked_at():
    of_the_caller = {
        *(
            "max_length",
            "max_new_tokens",
            "num_return_sequences",
            "do_sample",
            "temperature",
            "top_k",
        ),
        *("top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    }
    only_beside_a_refused_one = {"early_stopping", "length_penalty", "diversity_penalty"}
    harmless = ("cache", "output", "return_dict", "assistant", "lookup", "ngram_size", "lookbehind")
    harmless += (
        "compile",
        "batching",
        "low_memory",
        "prefill",
        "version",
        "_commit",
        "_from_model",
    )
    harmless += (
        "renormalize",
        "remove_invalid",
        "mtp",
        "speculation",
        "pad_",
        "bos_",
        "eos_",
        "decoder_start",
    )
    known = {
        *model_settings.FOLLOWED,
        *model_settings.REFUSED,
        "repetition_penalty",
        *of_the_caller,
        *only_beside_a_refused_one,
    }
    keys = vars(transformers.GenerationConfig()).keys() - known
    assert not [key for key in keys if not any(part in key for part in harmless)]


def test_a_file_has_the_ends_and_the_texts_of_its_folder(tmp_path):
    marker = "<｜tool▁calls▁begin｜>"
    _, tokenizer = save_language_model(tmp_path, backend=with_tokens(byte_level, marker))
    edit_json(tmp_path / "generation_config.json", eos_token_id=[3, 40, 41, 42, 43])
    ok = ids_of(tokenizer, "ok")
    for decoder in both(tmp_path):
        assert decoder.generator.prompts.of_text(marker) == [290]
        assert scripted(decoder, [*ok, 300, 290, 43, *ok]).chat(HELLO) == f"ok{marker}"
    assert GgufFile(tmp_path / "m.gguf").keys["tokenizer.ggml.tokens"][290] == marker


@pytest.mark.parametrize(("ignores_merges", "rule"), [(True, "llama-bpe"), (False, "smaug-bpe")])
def test_the_rule_follows_the_pattern_and_its_settings(tmp_path, capsys, ignores_merges, rule):
    def backend(digits):
        tokenizer, words = (
            byte_level(),
            pre_tokenizers.Split(Regex(WORDS_PATTERN % digits), "isolated"),
        )
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [words, pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
        tokenizer.model.ignore_merges = ignores_merges
        return tokenizer

    save_language_model(tmp_path, backend=lambda: backend("{1,3}"))
    assert GgufFile(to_gguf(tmp_path)).keys["tokenizer.ggml.pre"] == rule
    save_language_model(tmp_path, backend=lambda: backend("{1,3}|§"))
    assert main(["convert", str(tmp_path), "-o", str(tmp_path / "other.gguf")]) == 1
    assert "pre_tokenizer splits words by none" in capsys.readouterr().err


def test_convert_tells_what_only_bitlean_follows(tmp_path, capsys):
    save_language_model(tmp_path, backend=with_tokens(byte_level, AddedToken("<|x|>", rstrip=True)))
    assert len({tuple(one.generator.prompts.of_text("<|x|>  a")) for one in both(tmp_path)}) == 1
    assert "no key for rstrip" in capsys.readouterr().err


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_with_add_bos_token_a_chat_has_exactly_one(tmp_path, start):
    save_language_model(tmp_path, template=start + TEMPLATE)
    path = edit_gguf(to_gguf(tmp_path), {"tokenizer.ggml.add_bos_token": True})
    assert Decoder.from_pretrained(path).generator.prompts.of_chat(HELLO, {})[:2] == [2, 4]


def test_a_file_ends_where_llama_cpp_does(tmp_path):
    ends = [AddedToken(text, special=True) for text in ("<|end_of_text|>", "</s>", "<eos>")]
    _, tokenizer = save_language_model(tmp_path, backend=with_tokens(byte_level, *ends))
    decoder = Decoder.from_pretrained(to_gguf(tmp_path))
    for end in ends:
        assert scripted(decoder, ids_of(tokenizer, f"ok{end}hm")).chat(HELLO) == "ok"
