"""One request's way through the server: its limits, its tokens, and its turn in the queue."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from bitlean.encoder.texts import Reader, chunks
from bitlean.server.bodies import Body
from bitlean.server.dialects import CONTEXT_EXCEEDED, Dialect, Refusal
from bitlean.server.metrics import Metrics
from bitlean.server.models import Run, Served, ServedEncoder, choose
from bitlean.server.settings import Settings
from bitlean.server.worker import QueuedInputs, Worker
from bitlean.text.prompts import ContextError
from bitlean.text.tokenizer import Sequence

Result = TypeVar("Result")

_READ_AT_ONCE = 4096  # characters; fewer take less time than handing them to a thread


class Server:
    """What all requests share."""

    def __init__(self, models: list[Served], settings: Settings) -> None:
        self.models, self.settings, self.metrics = models, settings, Metrics()
        self.worker, self.started = Worker(settings, self.metrics), int(time.time())
        self.readers = ThreadPoolExecutor(settings.tokenization_workers)
        self.requests = self.bytes = 0  # under way


class Route(NamedTuple):
    """The handler's docstring describes it in the OpenAPI document."""

    method: str
    paths: tuple[str, ...]
    handler: Callable[["Call", Any], Awaitable[Any]]
    body: type[Body] | None
    dialect: Dialect
    needs_key: bool = True


class Call:
    """One request, with what it has cost so far."""

    def __init__(self, server: Server, path_params: dict[str, str]) -> None:
        self.path_params = path_params
        self.server, self.settings, self.began = server, server.settings, time.perf_counter()
        self.data, self.size, self.tokens = b"", 0, 0  # its body, and what has come of that
        self.has_cut, self.seconds = False, dict[str, float]()
        self.most_tokens = self.settings.max_request_tokens

    def model(self, body: Body | None, *tasks: str) -> Any:
        """The one that the body names, or else the first that has one of these tasks."""
        return choose(self.server.models, body.model if body else None, *tasks)

    def check_count(self, count: int) -> None:
        """Refuse a request with no inputs, or too many."""
        if not count:
            raise Refusal(400, "there are no inputs: send at least one")
        if count > (most := self.settings.max_client_batch_size):
            raise Refusal(
                422, f"there are {count:,} inputs, over the limit of {most:,}: send fewer"
            )

    def count_tokens(self, count: int) -> None:
        """Add to the request's tokens, and refuse it past their limit."""
        self.tokens += count
        if self.tokens > (most := self.most_tokens):
            raise Refusal(
                422, f"the request has over {most:,} tokens, the limit: send fewer inputs"
            )

    async def read(self, work: Callable[[], Result], characters: int | None = None) -> Result:
        """Long work goes to a thread, so that other requests are answered meanwhile."""
        started = time.perf_counter()
        try:
            if (characters or self.size) <= _READ_AT_ONCE:
                return work()
            return await asyncio.get_running_loop().run_in_executor(self.server.readers, work)
        except (ValueError, NotImplementedError) as error:
            code = CONTEXT_EXCEEDED if isinstance(error, ContextError) else None
            raise Refusal(422, str(error), code=code) from None
        finally:
            spent = time.perf_counter() - started
            self.seconds["tokenization"] = self.seconds.get("tokenization", 0) + spent

    def prompt(self, model: ServedEncoder, task: str, name: str | None) -> str:
        """The text of the named prompt, or else of the server's or the model's default."""
        defaults = self.settings.default_prompt_name, self.settings.default_prompt
        given = (name, None) if name is not None or not task.startswith("embed") else defaults
        try:
            return model.recipe.prompt(*given)
        except ValueError as error:
            raise Refusal(422, str(error), "prompt_name") from None

    async def run(
        self, model: ServedEncoder, task: str, items: list[Any], body: Body, *options: Any
    ) -> list[Any]:
        """Return the result for each text, pair of texts, or list of ids."""
        self.check_count(len(items))
        prompt = self.prompt(model, task, getattr(body, "prompt_name", None))
        direction, cuts = (
            getattr(body, "truncation_direction", None),
            getattr(body, "truncate", None),
        )
        reader = await self.read(lambda: model.reader(task, items, prompt, direction), 1)
        run, sequences = model.runner(task, reader, *options), list[Sequence]()
        if prompt and type(items[0]) is list:
            raise Refusal(422, "a prompt cannot go before token ids: send texts")
        # In parts, so that a refusal comes early, and other requests get their turn.
        for some in [items] if type(items[0]) is list else chunks(items):
            size = self.size + sum(len(item[0]) for item in some if type(item) is tuple)
            sequences += await self.read(lambda: _sequences(model, reader, some), size)  # noqa: B023
            self.count_tokens(sum(len(sequence.ids) for sequence in sequences[-len(some) :]))
            if reader.has_cut and not (self.settings.auto_truncate if cuts is None else cuts):
                message = f"an input has over {reader.max_length:,} tokens: shorten it, or truncate"
                raise Refusal(422, message, code=CONTEXT_EXCEEDED)
        self.has_cut |= reader.has_cut
        return await self.queued((model, task, prompt, options), run, sequences)

    async def queued(
        self, key: tuple[Hashable, ...], run: Run, sequences: list[Sequence]
    ) -> list[Any]:
        """Return each sequence's result. Requests with the same key share batches."""
        queued = time.perf_counter()
        done = asyncio.get_running_loop().create_future()
        inputs = QueuedInputs(key, run, sequences, done)
        worker = self.server.worker
        is_quick = self.server.requests == 1 and worker.is_quick(inputs)
        if is_quick:
            await asyncio.sleep(0)  # requests that came with it then count too, and share its batch
        if is_quick and self.server.requests == 1:
            worker.run_here(inputs)
        else:
            worker.submit(inputs)
        await done
        self.seconds |= {
            "queue": inputs.started - queued,
            "inference": time.perf_counter() - inputs.started,
        }
        return inputs.results


def _sequences(model: ServedEncoder, reader: Reader, items: list[Any]) -> list[Any]:
    """All is checked here, since an error in a batch would be that of every request in it."""
    sequences = reader.of_ids(items) if type(items[0]) is list else list(reader.sequences(items))
    spec = model.pipeline.model.spec
    for index, (ids, types, _) in enumerate(sequences):
        if not ids:
            raise Refusal(400, f"input {index} has no token: leave it out")
        if min(ids) < 0 or max(ids) >= spec.vocabulary or 0 < spec.types <= types[-1]:
            raise ValueError(f"input {index} has a token, or a second text, that the model lacks")
    return sequences
