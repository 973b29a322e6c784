import json

import pytest
import torch

from bitlean.decoder import Decoder
from tests.decoder.language_models import (
    TEXT,
    byte_level,
    save_language_model,
    sentencepiece,
    to_gguf,
)
from tests.decoder.test_generation import HELLO


def exact(model, ids):
    """Each token's but the first's."""
    scores = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    return scores, scores[range(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize("backend", [byte_level, sentencepiece])
def test_those_of_a_reply_are_the_models_own(backend, tmp_path):
    model, tokenizer = save_language_model(tmp_path, backend=backend)
    decoder = Decoder.from_pretrained(tmp_path, None)
    options = {"max_new_tokens": 20, "min_new_tokens": 20, "temperature": 0.5, "seed": 1}
    reply = decoder.respond(HELLO, logprobs=3, repetition_penalty=2, **options)
    assert reply.text == decoder.chat(HELLO, repetition_penalty=2, **options)
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    scores, chosen = exact(model, prompt + [one.id for one in reply.logprobs])
    assert [one.logprob for one in reply.logprobs] == pytest.approx(chosen[-20:].tolist(), abs=1e-4)
    assert [[o.id for o in one.top] for one in reply.logprobs] == scores[-20:].topk(
        3
    ).indices.tolist()
    assert decoder.respond(HELLO, max_new_tokens=1).logprobs is None
    ids = tokenizer(TEXT, add_special_tokens=False).input_ids
    assert b"".join(map(decoder.generator.logprobs.bytes_of, ids)).decode().lstrip() == TEXT


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_scores_are_transformers_without_a_whole_prompts_logits(family, tmp_path, monkeypatch):
    model, _ = save_language_model(tmp_path, family)
    decoder, ids = Decoder.from_pretrained(tmp_path, None), torch.randint(5, 290, (620,)).tolist()
    steps, step = [], decoder.generator.model.step
    monkeypatch.setattr(decoder.generator.model, "step", lambda c: steps.append(c) or step(c))
    continuations = [ids[150:], [7], [], ids[150:152]]
    expected = [float(exact(model, ids[:150] + one)[1][149:].sum()) for one in continuations]
    assert decoder.score(ids[:150], continuations) == pytest.approx(expected, rel=1e-5)
    assert max(sum(chunk.wanted for chunk in chunks) for chunks in steps) <= 128
    assert sum(len(chunk.ids) for chunks in steps for chunk in chunks) < 620 + 2 * 20


def test_texts_are_tokenized_as_one(tmp_path):
    model, tokenizer = save_language_model(tmp_path)
    decoder, ids = (
        Decoder.from_pretrained(tmp_path, None),
        tokenizer("the film was great").input_ids,
    )
    expected = float(exact(model, ids)[1][len(tokenizer("the film").input_ids) - 1 :].sum())
    for prompt, rest in ("the film", " was great"), ("the film ", "was great"):
        assert decoder.score(prompt, [rest]) == pytest.approx([expected], rel=1e-5)
    for prompt, rest, message in ("", ["a"], "give more"), ("a", "b", "must be a list"):
        with pytest.raises(ValueError, match=message):
            decoder.score(prompt, rest)


def test_what_a_caller_leaves_out_comes_from_the_model(tmp_path):
    def reply(source=tmp_path, **options):
        return Decoder.from_pretrained(source, None).generate("the", max_new_tokens=30, **options)

    save_language_model(tmp_path)
    own = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.2, "repetition_penalty": 1.3}
    greedy, sampled, hotter = (
        reply(),
        reply(seed=1, **own),
        reply(seed=1, **own | {"temperature": 2}),
    )
    assert len({greedy, sampled, hotter, reply(seed=1)}) == 4
    (path := tmp_path / "generation_config.json").write_text(json.dumps(own | {"do_sample": True}))
    assert (reply(seed=1), reply(seed=1, temperature=2)) == (sampled, hotter)
    assert reply() != reply() and reply(temperature=0, repetition_penalty=1) == greedy
    assert Decoder.from_pretrained(to_gguf(tmp_path)).generator.settings.sampling == own
    assert "PARAMETER repeat_penalty 1.3\n" in (tmp_path / "m.Modelfile").read_text()
    path.write_text(json.dumps({"do_sample": False, "temperature": 0.7}))
    assert reply() == greedy
    assert Decoder.from_pretrained(to_gguf(tmp_path)).generator.settings.sampling == {
        "temperature": 0
    }
