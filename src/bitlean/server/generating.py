"""What all routes that generate share: starting a request's replies, and following them."""

import hashlib
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from bitlean.chat.prompting import Chat, Prompt
from bitlean.decoder.generation import Generation
from bitlean.decoder.generator import Generator
from bitlean.decoder.logprobs import Logprob
from bitlean.decoder.reply import Event, Reply, Usage
from bitlean.decoder.sampling import MODEL_SETTINGS, MOST_LOGPROBS, Sampling
from bitlean.server.bodies import Body, Json, Length, Many, Strict
from bitlean.server.call import Call
from bitlean.server.dialects import Refusal
from bitlean.server.settings import MOST_CHOICES
from bitlean.server.worker import Worker

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Stops = Annotated[Many[Stop], Field(max_length=64)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Share = Annotated[float, Field(ge=0, le=1)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]

ENDLESS = 2**31  # new tokens. A reply still ends with the context.
MOST_MESSAGES = 2**14
ANY_OBJECT = {"type": "object"}
_USUAL = {"temperature": 1.0}  # for a model without settings of its own


class Drawing(Strict):
    """How tokens are drawn. What is left out comes from the model's own settings."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Length | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None

    def sampling(self, *limits: int | None, **others: Any) -> Sampling:
        """The first of the `limits` that is given is that of new tokens."""
        limit = next((limit for limit in limits if limit is not None), ENDLESS)
        return Sampling(limit, **{name: getattr(self, name) for name in MODEL_SETTINGS} | others)


@dataclass
class Replies:
    """One request's, checked and not yet queued."""

    worker: Worker
    generator: Generator
    name: str
    started: list[Generation]
    choices: int  # of each prompt

    @property
    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        each = [one.usage for one in self.started]
        prompt, _, cached, _ = map(sum, zip(*each[:: self.choices], strict=True))
        _, new, _, reasoned = map(sum, zip(*each, strict=True))
        return Usage(prompt, new, cached, reasoned)

    async def events(self) -> AsyncGenerator[tuple[int, Event], None]:
        """Each with the index of its reply. The last of a reply has a `finish_reason`."""
        places = {one: index for index, one in enumerate(self.started) if not one.finish_reason}
        for index in sorted({*range(len(self.started))} - {*places.values()}):
            yield index, Event(finish_reason="length")
        queue = self.worker.generate(self.generator.model, list(places))
        try:
            while places:
                one, event = await queue.get()
                if event.error:
                    raise event.error
                yield places.pop(one) if event.finish_reason else places[one], event
        finally:
            self.worker.forget(self.started)

    async def all_events(self) -> list[list[Event]]:
        found: list[list[Event]] = [[] for _ in self.started]
        async with aclosing(self.events()) as events:
            async for index, event in events:
                found[index].append(event)
        return found

    async def whole(self) -> list[Reply]:
        return [*map(Generation.reply, self.started, await self.all_events())]

    def logprobs(self, entries: Iterable[Logprob]) -> list[Json]:
        """As OpenAI's chats have them, without the end token."""

        def described(one: Logprob) -> Json:
            return {"token": one.token, "logprob": one.logprob, "bytes": list(one.bytes)}

        return [
            described(one) | {"top_logprobs": [*map(described, one.top)]}
            for one in entries
            if one.id not in self.generator.end_ids
        ]


async def started(
    call: Call,
    body: Body,
    prompts: Sequence[Chat | Callable[[Generator], Prompt]],
    sampling: Sampling,
    choices: int = 1,
    defaults: Mapping[str, Any] = _USUAL,
    has_grammar: bool = False,
) -> Replies:
    """So many choices for each prompt."""
    model = call.model(body, "generate")
    if (count := len(prompts) * choices) > MOST_CHOICES:
        raise Refusal(422, f"{count:,} choices are over the limit of {MOST_CHOICES}: ask for fewer")

    def start() -> list[Generation]:
        generator, generations = model.generator, []
        for given in prompts:
            prompt = generator.chats.prompt(given) if isinstance(given, Chat) else given(generator)
            call.count_tokens(len(prompt.ids))
            for index in range(choices):
                own = replace(sampling, seed=_seed_of_choice(sampling.seed, index))
                generations.append(generator.start(prompt, own, defaults))
        return generations

    # However short its request is, a grammar can take long to compile.
    has_grammar |= any(isinstance(one, Chat) and bool(one.tools or one.schema) for one in prompts)
    generations = await call.read(start, ENDLESS if has_grammar else None)
    return Replies(call.server.worker, model.generator, model.name, generations, choices)


def _seed_of_choice(seed: int | None, index: int) -> int | None:
    """The first draws as Decoder does. A sum would give the others the draws of the next seeds."""
    if seed is None or index == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest())


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def text_of(content: str | Iterable[Any] | None) -> str:
    """Of a message whose parts each have a `text`."""
    if content is None or isinstance(content, str):
        return content or ""
    parts: list[Any] = [*content]
    return "\n".join(part.text for part in parts)


def function_tool(name: str, description: str | None, schema: Json | None, is_strict: Any) -> Json:
    function = {"name": name, "description": description, "parameters": schema, "strict": is_strict}
    return {"type": "function", "function": function}


def function_call(id: str | None, name: str, arguments: Any) -> Json:
    return {"id": id, "function": {"name": name, "arguments": arguments}}
