"""The one thread that computes, and its queue. Each turn has a batch and a step of generation."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from bitlean.decoder.generation import Generation
from bitlean.decoder.reply import Event
from bitlean.decoder.scheduler import Scheduler
from bitlean.engine.language_model import LanguageModel
from bitlean.server.metrics import Metrics
from bitlean.server.models import Run
from bitlean.server.settings import Settings
from bitlean.text.tokenizer import Sequence

Listener = asyncio.Queue[tuple[Generation, Event]]
Delivery = tuple[Callable[..., None], Any, Any]

# The seconds for which a lone request may hold up the event loop.
_QUICK = 0.02
# Tokens go out at most so often, since the event loop then takes a core from the kernels.
_FRAME_SECONDS = 0.04


@dataclass(eq=False)
class QueuedInputs:
    """One request's sequences for an encoder, and the results that they have so far."""

    key: tuple[Hashable, ...]  # its model comes first; those with equal keys can share a batch
    run: Run
    sequences: list[Sequence]
    done: "asyncio.Future[None]"  # cancelled, it costs no more work
    results: list[Any] = field(default_factory=list)
    started: float = 0.0


def _finish(done: "asyncio.Future[None]", error: Exception | None) -> None:
    if not done.done():
        if error:
            done.set_exception(error)
        else:
            done.set_result(None)


def _deliver(deliveries: list[Delivery]) -> None:
    for function, *arguments in deliveries:
        function(*arguments)


class Worker:
    """Its public methods are for the event loop, which also gets its results."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._arrivals, self._queue = deque[QueuedInputs](), list[QueuedInputs]()
        self._schedulers: dict[LanguageModel, Scheduler] = {}
        self._listeners: dict[Generation, Listener] = {}
        self._paces: dict[Hashable, float] = {}  # the last batch's seconds per token, by model
        self._untold, self._told_at = list[Delivery](), 0.0
        self._has_work, self._is_stopping = threading.Event(), False
        self._is_waiting = True  # not so while it ends the work of a client that has gone
        self._thread = threading.Thread(target=self._work, name="bitlean", daemon=True)
        metrics.queue_size.set_function(lambda: len(self._arrivals) + len(self._queue))
        metrics.cache_bytes.set_function(
            lambda: next((model.memories.budget.used for model in self._schedulers), 0)
        )

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        self._is_stopping = True
        self._has_work.set()
        self._thread.join()

    def submit(self, inputs: QueuedInputs) -> None:
        self._arrivals.append(inputs)
        self._has_work.set()

    def is_quick(self, inputs: QueuedInputs) -> bool:
        """Whether the worker is idle, and the last batch shows that these will take no time."""
        tokens = sum(len(sequence.ids) for sequence in inputs.sequences)
        is_free = self._is_waiting and tokens <= self._settings.max_batch_tokens
        return is_free and tokens * self._paces.get(inputs.key[0], _QUICK) < _QUICK

    def run_here(self, inputs: QueuedInputs) -> None:
        """On the caller's thread: waking the worker and being woken take up to a millisecond."""
        _finish(inputs.done, self._run({inputs: inputs.sequences}))

    def generate(self, model: LanguageModel, generations: list[Generation]) -> Listener:
        """Call `forget` for them in the end."""
        if model not in self._schedulers:
            scheduler = Scheduler(model, self._settings.max_batch_requests, waits=True)
            self._schedulers = self._schedulers | {model: scheduler}
        self._listeners |= dict.fromkeys(generations, events := Listener())
        self._schedulers[model].waiting += generations
        self._has_work.set()
        return events

    def forget(self, generations: list[Generation]) -> None:
        """Stop those that still run, and tell nobody of them any more."""
        for generation in generations:
            generation.finish_reason = generation.finish_reason or "cancelled"
            self._listeners.pop(generation, None)

    def _work(self) -> None:
        while not self._is_stopping:
            self._is_waiting = False
            self._has_work.clear()
            while self._arrivals:
                self._queue.append(self._arrivals.popleft())
            self._queue = [inputs for inputs in self._queue if not inputs.done.cancelled()]
            busy = [scheduler for scheduler in self._schedulers.values() if scheduler]
            if self._queue:
                self._hand_over(self._run_batch())
            elif not (busy or self._is_stopping):
                self._is_waiting = True
                self._has_work.wait()
            for scheduler in busy:
                self._step(scheduler)

    def _step(self, scheduler: Scheduler) -> None:
        news = scheduler.step()
        self._untold += [(self._tell, one, event) for one, event in news]
        is_due = time.perf_counter() - self._told_at > _FRAME_SECONDS
        if self._untold and (is_due or any(event.finish_reason for _, event in news)):
            self._hand_over(self._untold)
            self._untold, self._told_at = [], time.perf_counter()

    def _hand_over(self, deliveries: list[Delivery]) -> None:
        """Have the event loop make these calls, since its futures and queues know no threads."""
        if deliveries:
            self._loop.call_soon_threadsafe(_deliver, deliveries)

    def _shares(self) -> dict[QueuedInputs, list[Sequence]]:
        """Short requests go whole and in order. A long one gets a share, and then goes last."""
        budget, first = self._settings.max_batch_tokens, self._queue[0]
        alike = [inputs for inputs in self._queue if inputs.key == first.key][
            : self._settings.max_batch_requests
        ]
        quota, shares = budget // min(len(alike), 4), dict[QueuedInputs, list[Sequence]]()
        for inputs in alike:
            start = end = len(inputs.results)
            used = 0
            while end < len(inputs.sequences) and used < quota:
                if used + (size := len(inputs.sequences[end].ids)) > budget and (shares or used):
                    break
                used, end = used + size, end + 1
            if not used:
                break
            shares[inputs], budget = inputs.sequences[start:end], budget - used
        return shares

    def _run(self, shares: dict[QueuedInputs, list[Sequence]]) -> Exception | None:
        """Compute one batch, and add its results to their requests'."""
        first, started = next(iter(shares)), time.perf_counter()
        batch = [sequence for share in shares.values() for sequence in share]
        self._metrics.batch(len(batch), tokens := sum(len(sequence.ids) for sequence in batch))
        try:
            results = iter(first.run(batch))
            for inputs, share in shares.items():
                inputs.results += [next(results) for _ in share]
                inputs.started = inputs.started or started
        except Exception as error:
            return error
        self._paces[first.key[0]] = (time.perf_counter() - started) / tokens
        return None

    def _run_batch(self) -> list[Delivery]:
        error = self._run(shares := self._shares())
        going_on = [
            inputs for inputs in shares if not error and len(inputs.results) < len(inputs.sequences)
        ]
        while self._arrivals:
            self._queue.append(self._arrivals.popleft())
        self._queue = [inputs for inputs in self._queue if inputs not in shares] + going_on
        return [(_finish, inputs.done, error) for inputs in shares if inputs not in going_on]

    def _tell(self, generation: Generation, event: Event) -> None:
        if (events := self._listeners.get(generation)) is not None:
            events.put_nowait((generation, event))
