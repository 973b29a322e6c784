"""Each family of language model beside transformers, on random weights at awkward sizes."""

import json

import pytest
import torch

from bitlean.decoder import Decoder
from bitlean.decoder.sampling import Sampling
from bitlean.decoder.scheduler import Scheduler
from bitlean.engine.language_model import Chunk
from tests.decoder.language_models import save_language_model
from tests.families import LANGUAGE_MODELS
from tests.helpers import INSTRUCTION_SETS, assert_same, relative_error, use_kernels, use_threads

# Past the windows, past LongRoPE's limit, and so far that a window's pages are let go.
IDS = torch.randint(5, 290, (340,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module", params=LANGUAGE_MODELS)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    return folder, save_language_model(folder, request.param)[0]


def logits_of(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0]


def assert_near(found, expected):
    assert relative_error(torch.as_tensor(found), expected) < 5e-5


@pytest.mark.parametrize("kernels", ["reference", *INSTRUCTION_SETS])
def test_logits_by_prompt_and_token_by_token_in_a_batch(kernels, saved):
    folder, theirs = saved
    expected, short = logits_of(theirs, IDS), logits_of(theirs, IDS[::-1][:24])
    with use_kernels(kernels):
        decoder = Decoder.from_pretrained(folder, None)
        assert_near(decoder([IDS]).logits[0], expected)
        model = decoder.generator.model
        ours, other = model.memories.new(len(IDS)), model.memories.new()
        for step, end in enumerate([1, 2, 63, 65, 300, 301, 302, 339, 340]):
            chunks = [
                Chunk(IDS[::-1][2 * step : 2 * step + 2], other),
                Chunk(IDS[ours.length : end], ours),
            ]
            beside, found = model.step(chunks)
            assert_near(found, expected[end - 1])
            assert_near(beside, short[2 * step + 1])


def greedy(decoder, prompt, count, reuse_prefix=True):
    """Return the reply's ids, and how many tokens the model has read for it."""
    model, scheduler = decoder.generator.model, Scheduler(decoder.generator.model)
    read, step = [], type(model).step
    model.step = lambda chunks: read.append(len(chunks[0].ids)) or step(model, chunks)
    sampling = Sampling(count, count, reuse_prefix=reuse_prefix)
    scheduler.waiting.append(one := decoder.generator.start(prompt, sampling))
    list(scheduler.run())
    return one.ids[len(prompt) :], sum(read)


def assert_is_greedy(model, prompt, reply):
    for count, token in enumerate(reply):
        logits = logits_of(model, prompt + reply[:count])[-1]
        logits[3] = -torch.inf  # the end token
        assert logits[token] > logits.max() - 1e-4


def test_a_chat_reuses_its_prefix(saved):
    folder, theirs = saved
    decoder = Decoder.from_pretrained(folder, None)
    reply, read = greedy(decoder, IDS[:300], 3)
    assert read == 302
    for prompt, most in (
        (IDS[:300] + reply + IDS[300:], 43),  # the next turn
        (IDS[:295] + IDS[320:], 33),  # one whose template drops what opened the reply
        (IDS[:300], 18),  # the same again
        (IDS[:160] + IDS[200:220], 182),  # another chat, which leaves a snapshot where it parts
        (IDS[:160] + IDS[240:260], 22),
    ):
        reply, read = greedy(decoder, prompt, 3)
        assert read <= most
        assert_is_greedy(theirs, prompt, reply)


def test_a_reply_goes_on_past_the_limit_of_long_rope(tmp_path):
    theirs, _ = save_language_model(tmp_path, "phi3")
    decoder = Decoder.from_pretrained(tmp_path, None)
    for prompt in (IDS[:152], IDS[:170], IDS[:140]):
        assert_is_greedy(theirs, prompt, greedy(decoder, prompt, 7)[0])


def test_each_layer_keeps_only_what_it_needs(tmp_path):
    save_language_model(tmp_path, "gemma4_text")
    model = Decoder.from_pretrained(tmp_path, None).generator.model
    model.step([Chunk(IDS + IDS[:260], memory := model.memories.new())])
    # Two of four layers have keys of their own: 2 heads each, padded to 32.
    sizes = [pool.page_bytes for pool in model.memories.layout.pools]
    assert sizes == [2 * 64 * 4 * (32 + 32)] * 2
    assert [sum(page is not None for page in pages) for pages in memory.pages] == [4, 10]


@pytest.mark.parametrize("scheme", ["int8", "int4", "nf4"])
def test_quantized_kernels_follow_the_reference(scheme, saved):
    folder, theirs = saved
    found = Decoder.from_pretrained(folder, scheme)([IDS[:80]]).logits
    with use_kernels("reference"):
        expected = Decoder.from_pretrained(folder, scheme)([IDS[:80]]).logits
    exact = logits_of(theirs, IDS[:80])
    # Medians, since rounding sends a token to another expert now and then.
    apart, off = ((one - expected).norm(dim=-1).median() for one in (found, exact))
    assert apart < {"int8": 1.3, "int4": 0.4, "nf4": 0.1}[scheme] * off
    assert off < (0.12 if scheme == "int8" else 0.7) * exact.norm(dim=-1).median()


def test_bits_ignore_steps_and_threads(saved):
    model = Decoder.from_pretrained(saved[0], "int4").generator.model
    with use_threads(1):
        whole = model.step([Chunk(IDS[:150], model.memories.new(), 150)])
    memory = model.memories.new()
    for end in (40, 41, 42, 150):
        with use_threads(3):
            assert_same(model.step([Chunk(IDS[memory.length : end], memory)])[0], whole[end - 1])


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "layer_types='mamba'"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "sliding_attention"),
        ("qwen3_5_text", {"hidden_act": "gelu"}, "hidden_act"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 3}}}, "per_layer_config"),
        ("mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope"}}, "short_factor"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "choose 9 of 5"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(family, changes, named, tmp_path):
    save_language_model(tmp_path, family)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | changes))
    with pytest.raises((NotImplementedError, ValueError), match=named):
        Decoder.from_pretrained(tmp_path)
