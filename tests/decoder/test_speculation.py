import json
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chi2_contingency

from bitlean.decoder import Decoder
from bitlean.decoder.speculation import Lookup
from tests.decoder.language_models import save_language_model
from tests.decoder.test_adapters import save_adapter
from tests.decoder.test_generation import counting_tokens, tokens
from tests.helpers import INSTRUCTION_SETS

pytestmark = pytest.mark.skipif(not INSTRUCTION_SETS, reason="only the native kernels speculate")
PROMPT = [*range(40, 100), 9, *range(40, 46)]


def copying(decoder, slip=23):
    """Its model tends to go on as the prompt does. At some places its own logits decide."""

    def prefer(logits, ids, prompt):
        if len(ids) % slip:
            logits[40 + (len(ids) - 61) % 60] += 1000

    for generator in (decoder.generator, *decoder.adapters.values()):
        generator.settings.biases[:] = [prefer]
    return decoder


@pytest.mark.sampled(2)
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text", "lfm2_moe", "phi3"])
@pytest.mark.parametrize("quant", ["int8", "int4", None])
def test_no_reply_changes_and_steps_are_spared(family, quant, tmp_path, monkeypatch):
    save_language_model(tmp_path, family)
    decoder = copying(Decoder.from_pretrained(tmp_path, quant))
    prompts = [PROMPT, [7, *PROMPT[1:]]]
    for options in ({}, {"seed": 1}):
        expected = tokens(decoder, prompts, 200, speculate=False, reuse_prefix=False, **options)
        steps = counting_tokens(decoder, monkeypatch)
        assert tokens(decoder, prompts, 200, **options) == expected
        assert len(steps) < 130
    # What it has remembered has no trace of wrong guesses.
    longer = [[*ids[:-2], 5] for ids in expected]
    assert tokens(decoder, longer, 30) == tokens(decoder, longer, 30, reuse_prefix=False)


def test_with_a_grammar_an_adapter_and_logprobs(tmp_path, monkeypatch):
    save_adapter(save_language_model(tmp_path / "base")[0], tmp_path / "a", r=2)
    decoder = Decoder.from_pretrained(tmp_path / "base", adapters={"a": tmp_path / "a"})
    item = {"type": "object", "properties": {"kind": {"enum": ["so great", "so awful"]}}}
    item |= {"required": ["kind"], "additionalProperties": False}
    schema = {"type": "array", "items": item, "minItems": 12, "maxItems": 12}
    steps, chat = counting_tokens(decoder, monkeypatch), [{"role": "user", "content": "a"}]
    for options in ({"seed": 1}, {"logprobs": 2}):
        options |= {"schema": schema, "adapter": "a", "reuse_prefix": False}
        steps.clear()
        expected, count = decoder.respond(chat, speculate=False, **options), len(steps)
        assert decoder.respond(chat, **options) == expected and len(json.loads(expected.text)) == 12
    assert len(steps) < 1.7 * count


def test_sampling_keeps_its_distribution(tmp_path, monkeypatch):
    save_language_model(tmp_path)
    decoder, prompt = Decoder.from_pretrained(tmp_path), [50] * 12
    # Often the token that is guessed, and else one of two others.
    options = {"logit_bias": {50: 42, 51: 40, 52: 40}, "temperature": 3}
    steps, counts = counting_tokens(decoder, monkeypatch), []
    for speculate in (True, False):
        seeds = range(500 * speculate, 500 + 500 * speculate)
        replies = (
            tokens(decoder, [prompt], 4, seed=s, speculate=speculate, **options) for s in seeds
        )
        counts.append(Counter(tuple(ids[-3:]) for (ids,) in replies))
        assert any(1 < size < 12 for (size,) in steps) == speculate
        steps.clear()
    usual = [key for key, count in (counts[0] + counts[1]).items() if count >= 12]
    assert len(usual) > 4
    assert chi2_contingency([[one[key] for key in usual] for one in counts]).pvalue > 0.001


def test_it_backs_off_where_guesses_are_wrong():
    ids, lookup, wasted = np.random.default_rng(0).integers(0, 4, 2000).tolist(), Lookup(), 0
    for length in range(1000, 1980):
        if guesses := lookup.guesses(ids[:length], 15):
            right = next((i for i, id in enumerate(guesses) if id != ids[length + i]), len(guesses))
            lookup.learn(len(guesses), right)
            wasted += len(guesses) - right
    assert wasted / 3 < 0.02 * 980


@pytest.mark.parametrize(("removed", "added"), [(1, [7]), (0, [7, 8]), (3, []), (2, [7, 8, 9])])
def test_a_copy_goes_on_one_token_after_an_edit(removed, added):
    text, lookup = list(range(100, 160)), Lookup()
    ids = [*text, 5, *text[:20]]
    guesses = lookup.guesses(ids, 4)
    assert guesses == text[20:24]
    lookup.learn(4, 2)
    ids += [*text[20:22], *added, text[22 + removed]]
    assert lookup.guesses(ids, 3) == text[23 + removed : 26 + removed]


def test_a_token_that_was_replaced_is_guessed_as_its_replacement():
    text, lookup = [*range(100, 112), 9, *range(112, 116), 9, 116, 117, 9, 118], Lookup()
    ids = [*text, 5, *text[:10]]
    assert lookup.guesses(ids, 4) == [110, 111, 9, 112]
    lookup.learn(4, 2)
    ids += [110, 111, 7, 112]
    assert lookup.guesses(ids, 1) == [113]
    lookup.learn(1, 1)
    assert lookup.guesses([*ids, 113, 114], 4) == [115, 7, 116, 117]
    # Once it has been copied as it is, the replacement is forgotten.
    lookup.learn(4, 1)
    ids += [113, 114, 115, 9]
    assert lookup.guesses(ids, 4) == [116, 117, 9, 118]
