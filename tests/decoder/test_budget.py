import gc

import pytest
import torch

from bitlean.decoder import Decoder
from bitlean.decoder.sampling import Sampling
from bitlean.decoder.scheduler import Scheduler
from bitlean.engine.budget import Budget, budget_of, free_memory
from tests.chat.speaking import speaking
from tests.chat.syntaxes import TOOLS, WAYS, save_way
from tests.decoder.language_models import save_language_model
from tests.decoder.test_generation import counting_tokens


class Watched(Budget):
    peak = 0

    def take(self, size):
        self.peak = max(self.peak, self.used + size)
        return super().take(size)


def tight(folder, tokens):
    """A budget for one sequence of so many tokens."""
    size = Decoder.from_pretrained(folder).generator.model.memories.size
    return Watched(size(tokens) + size(1))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_two_models_keep_to_one_budget_and_no_reply_changes(family, tmp_path):
    save_language_model(tmp_path, family)
    prompts = [torch.randint(5, 290, (size,)).tolist() for size in (30, 200, 60, 120, 5) * 2]
    prompts += [[*prompts[1][:150], 7], prompts[1]]
    sampling, budget = Sampling(90, 90, seed=1), tight(tmp_path, 384)
    decoders = [
        Decoder.from_pretrained(tmp_path, cache_memory=one) for one in (budget, budget, None)
    ]
    schedulers = [Scheduler(one.generator.model, waits=True) for one in decoders]
    started = [[one.generator.start(prompt, sampling) for prompt in prompts] for one in decoders]
    for scheduler, some in zip(schedulers, started, strict=True):
        scheduler.waiting += some
    ends = []
    while any(schedulers):
        for index, scheduler in enumerate(schedulers):
            ends += [(index, e.finish_reason) for _, e in scheduler.step() if e.finish_reason]
    assert {reason for _, reason in ends} == {"length"}
    assert (
        [one.ids for one in started[0]]
        == [one.ids for one in started[1]]
        == [one.ids for one in started[2]]
    )
    assert budget.limit * 0.7 < budget.peak <= budget.limit
    assert {index for index, _ in [end for end in ends if end[0] < 2][:8]} == {
        0,
        1,
    }  # neither starves
    del decoders, schedulers, scheduler, started, some
    gc.collect()
    assert budget.used == 0


def test_what_can_never_fit_is_refused_and_a_reply_ends_with_the_room(tmp_path):
    save_language_model(tmp_path)
    decoder = Decoder.from_pretrained(tmp_path, cache_memory=(budget := tight(tmp_path, 128)))
    with pytest.raises(ValueError, match=r"129 tokens need.*--cache-memory"):
        decoder.generate([5] * 129, stream=True)
    reply = decoder.respond([{"role": "user", "content": "a"}], min_new_tokens=512)
    assert (reply.finish_reason, reply.usage.total_tokens) == ("length", 129)
    assert budget.peak <= budget.limit
    # A paused stream holds the room, and must not hold up its own thread.
    next(paused := decoder.generate([5] * 100, min_new_tokens=20, seed=1, stream=True))
    assert decoder.generate([6] * 100, min_new_tokens=20, seed=1) and list(paused)


@pytest.mark.parametrize("tokens", [2300, 10**5])
def test_an_agents_second_turn_computes_only_what_is_new(tokens, tmp_path, monkeypatch):
    decoder = Decoder.from_pretrained(
        save_way(tmp_path, "hermes"), cache_memory=tight(tmp_path, tokens)
    )
    speaking(decoder.generator, lambda _: WAYS["hermes"].calls)
    chat = [{"role": "user", "content": "7" * 1500}]
    first = decoder.respond(chat, tools=TOOLS)
    steps = counting_tokens(decoder, monkeypatch)
    chat += [first.message, {"role": "tool", "content": "9"}]
    second = decoder.respond(chat, tools=TOOLS, max_new_tokens=1).usage
    assert second.cached_tokens >= first.usage.total_tokens - 2
    assert steps == [[second.prompt_tokens - second.cached_tokens]]


def test_a_sequence_that_fails_takes_no_other_along_and_frees_its_room(tmp_path):
    save_language_model(tmp_path)
    generator = Decoder.from_pretrained(tmp_path, cache_memory=(budget := Budget(2**20))).generator
    generator.settings.biases.append(lambda logits, ids, prompt: 1 / (ids[0] - 5))
    scheduler = Scheduler(generator.model, waits=True)
    scheduler.waiting += [
        generator.start([id], Sampling(1, 1, reuse_prefix=False)) for id in (5, 6)
    ]
    (_, failed), (_, other) = scheduler.step()
    assert (type(failed.error), other.finish_reason) == (ZeroDivisionError, "length")
    assert budget.used == 0


def test_sizes(tmp_path):
    sizes = [budget_of(given).limit for given in ("2GiB", "1.5 gb", "500M", 4096)]
    assert sizes == [2**31, 15 * 10**8, 5 * 10**8, 4096]
    for given in ("much", -1, "0"):
        with pytest.raises(ValueError, match="such as 2GiB"):
            budget_of(given)
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/memory.max").write_text("max")
    assert free_memory(tmp_path) == pytest.approx(2 * Budget().limit, rel=0.2)
    (tmp_path / "sys/fs/cgroup/memory.max").write_text(str(2**24))
    assert free_memory(tmp_path) < 2**24
