"""The class that users hold."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from bitlean.chat.prompting import Chat
from bitlean.checkpoints.opening import open_adapter, open_decoder
from bitlean.checkpoints.rounding import table_scheme
from bitlean.checkpoints.source import Source
from bitlean.decoder.generation import Generation
from bitlean.decoder.generator import Generator
from bitlean.decoder.reply import Event, joined
from bitlean.decoder.sampling import MODEL_SETTINGS, Sampling
from bitlean.decoder.scheduler import Scheduler
from bitlean.engine.budget import Budget, budget_of
from bitlean.engine.cache import STEP_TOKENS, common_length
from bitlean.engine.default_quant import DEFAULT_QUANT
from bitlean.engine.language_model import Chunk, LanguageModel
from bitlean.engine.weights import Plan
from bitlean.errors import UserError
from bitlean.files.hub import HubOptions
from bitlean.formats.floats import as_numpy
from bitlean.formats.schemes import check_scheme
from bitlean.native.threads import checked_threads
from bitlean.torch_edge import torch_side

if TYPE_CHECKING:
    from torch import Tensor

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
_NEW_TOKENS = 512
_AS_STORED = "as stored"  # the `quant` of a GGUF file, which may have several types


class Output(NamedTuple):
    logits: "Tensor"


def plan_for(source: Source, scheme: str | None, keeps_stored: bool = False) -> Plan:
    table = scheme and table_scheme(scheme, source.spec.hidden)
    return Plan(None if keeps_stored else scheme, table, generates=True, keeps_stored=keeps_stored)


class Decoder:
    """A language model on the native kernels, on a CPU. Threads may share one."""

    generator: Generator
    adapters: dict[str, Generator]
    quant: str | None
    max_length: int

    def __init__(self, *arguments: Any, **named: Any) -> None:
        raise TypeError("a Decoder is made by Decoder.from_pretrained(name)")

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        quant: str | None = DEFAULT_QUANT,
        *,
        threads: int | None = None,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
        cache_memory: int | str | Budget | None = None,
        revision: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
    ) -> Self:
        """Load a folder, a hub name, a GGUF file or a LoRA adapter.

        Args:
            quant: a scheme, or None for float. Left out, it is int8, but a quantized model runs as
                it is stored.
            threads: by default one for each CPU that the process may use.
            adapters: LoRA adapters by their names. They run beside the model, and are not merged.
            cache_memory: for what it keeps of sequences, such as "2GiB". By default all decoders
                share half of the free memory.
            revision, cache_dir, token, local_files_only: for a hub name, as in transformers.
        """
        if quant is not None:
            check_scheme(quant)
        threads, budget = checked_threads(threads), budget_of(cache_memory)
        source = open_decoder(name, hub := HubOptions(revision, cache_dir, token, local_files_only))
        stored = (source.config.get("quantization_config") or {}).get("scheme")
        keeps_stored = (
            source.is_quantized
            and quant is not None
            and (quant is DEFAULT_QUANT or quant == stored)
        )
        scheme = (stored or _AS_STORED) if keeps_stored else quant and str(quant)
        if source.is_quantized and quant and not keeps_stored:
            message = f"{name} is quantized already, and {quant} rounds it again: leave out quant"
            warnings.warn(message, stacklevel=2)
        # These fail sooner than the weights would.
        tokenization, hub = source.tokenization, hub._replace(revision=None)
        opened = {key: open_adapter(one, source, hub) for key, one in (adapters or {}).items()}
        model = LanguageModel(source, plan_for(source, scheme, keeps_stored), threads, budget)
        decoder = cls.__new__(cls)
        decoder.generator = Generator(model, tokenization)
        decoder.adapters = {
            key: Generator(model, own, model.add_adapter(adapter))
            for key, (adapter, own) in opened.items()
        }
        decoder.quant, decoder.max_length = scheme, source.spec.max_length
        return decoder

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        max_new_tokens: int = _NEW_TOKENS,
        min_new_tokens: int = 0,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        schema: Any = None,
        adapter: str | None = None,
        reuse_prefix: bool = True,
        speculate: bool = True,
        stream: bool = False,
    ) -> Any:
        """Return the text that follows a prompt, or a list for a list of prompts.

        Args:
            prompt: a text, or token ids.
            min_new_tokens: no end token comes before so many.
            temperature: 0 takes the likeliest token. It and the next four are the model's own by
                default. If that has none, it is 0, or 1 with `top_p`, `top_k`, `min_p` or `seed`.
            stop: the reply ends before the first of these texts.
            schema: a JSON Schema or a pydantic model, which the text then follows.
            adapter: the name of one of `adapters`.
            reuse_prefix: skip what the prompt has in common with a recent one, and remember it.
            speculate: check several tokens in a step where the reply copies. No reply changes.
            stream: return an iterator of pieces of text.
        """
        generator = self._generator(adapter)
        sampling = Sampling(
            *(max_new_tokens, min_new_tokens, temperature, top_p, top_k, min_p, repetition_penalty),
            stop=_as_tuple(stop),
            seed=seed,
            reuse_prefix=reuse_prefix,
            speculate=speculate,
        )
        given: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        are_many = isinstance(given, list | tuple) and not (
            given and isinstance(given[0], Integral)
        )
        prompts = (generator.prompt(one, schema) for one in (given if are_many else [given]))
        started = [generator.start(one, sampling) for one in prompts]
        return _texts(self._replies(started, are_many, stream), are_many, stream)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """Return the text of the assistant's answer, or a list for a list of chats.

        Args:
            chat_template_kwargs: variables for the model's template, such as `enable_thinking`.
            options: those of `generate`, and `reasoning_effort`.
        """
        if others := options.keys() & {"tools", "tool_choice", "parallel_tool_calls", "logprobs"}:
            raise TypeError(f"chat returns only text: for {min(others)}, call respond")
        replies = self.respond(messages, chat_template_kwargs=chat_template_kwargs, **options)
        return _texts(replies, isinstance(replies, list), options.get("stream", False))

    def respond(
        self,
        messages: Messages | Sequence[Messages],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        schema: Any = None,
        logprobs: bool | int | None = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        adapter: str | None = None,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """Return the assistant's Reply, or a list for a list of chats.

        Args:
            tools, tool_choice, parallel_tool_calls: as OpenAI takes them.
            logprobs: True for each token's, or a number for so many of the likeliest too.
            reasoning_effort: "none" turns reasoning off, and "low", "medium" or "high" on.
            chat_template_kwargs: variables for the model's template.
            stream: return an iterator of events, which have `reasoning`, `text` and `calls`.
            schema, adapter, options: as in `generate`.
        """
        count = (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs
        generator = self._generator(adapter)
        sampling = _sampling(count, **options)
        given: Any = messages
        are_many = isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple)
        asked = tools, tool_choice, parallel_tool_calls, schema, reasoning_effort
        chats = (
            Chat(one, *asked, chat_template_kwargs) for one in (given if are_many else [given])
        )
        started = [generator.start(generator.chats.prompt(chat), sampling) for chat in chats]
        return self._replies(started, bool(are_many), stream)

    def score(
        self, prompt: Prompt, continuations: Sequence[Prompt], *, adapter: str | None = None
    ) -> list[float]:
        """Return the sum of each continuation's log-probabilities, if it follows the prompt.

        Two texts are tokenized as one. A token that spans both counts with the continuation.
        """
        if not isinstance(continuations, list | tuple):
            raise UserError("continuations must be a list of texts, or of lists of token ids")
        generator, started = self._generator(adapter), []
        ids = generator.prompt(prompt).ids
        for one in continuations:
            if not isinstance(one, str):
                whole = ids + generator.checked(one, room=0)
            elif isinstance(prompt, str):
                whole = generator.prompt(prompt + one).ids
            else:
                whole = ids + generator.prompts.of_text(one, is_whole=False)
            if not (first := common_length(np.array(ids), np.array(whole))):
                raise UserError("no token of the prompt stands before the continuation: give more")
            started.append(generator.start(whole, Sampling(0, logprobs=0, scored_from=first)))
        return [
            sum((entry.logprob for entry in joined(events).prompt_logprobs), 0.0)
            for events in self._events(started).values()
        ]

    def __call__(self, input_ids: Any, attention_mask: Any = None) -> Output:
        """As a transformers model does. Padding is left out, and its logits are zeros."""
        torch = torch_side("a call that returns a Tensor")
        ids = as_numpy(input_ids)
        mask = np.ones_like(ids) if attention_mask is None else as_numpy(attention_mask)
        if ids.ndim != 2 or mask.shape != ids.shape:
            raise UserError("input_ids and any attention_mask must be [sequences, tokens]")
        model = self.generator.model
        logits = np.zeros((*ids.shape, model.spec.vocabulary), np.float32)
        for row, kept, output in zip(ids, mask.astype(bool), logits, strict=True):
            tokens, places = (
                self.generator.checked(row[kept].tolist(), room=0),
                np.flatnonzero(kept),
            )
            memory = model.memories.new(len(tokens))
            for first in range(0, len(tokens), STEP_TOKENS):
                some = slice(first, first + STEP_TOKENS)
                output[places[some]] = model.step([Chunk(tokens[some], memory, len(tokens[some]))])
        return Output(torch.as_tensor(logits))

    def _generator(self, adapter: str | None) -> Generator:
        if adapter is not None and adapter not in self.adapters:
            known = ", ".join(self.adapters) or "none, since from_pretrained was given none"
            raise UserError(f"there is no adapter called {adapter!r}. There are: {known}")
        return self.generator if adapter is None else self.adapters[adapter]

    def _run(self, started: list[Generation]) -> Iterator[tuple[Generation, Event]]:
        (scheduler := Scheduler(self.generator.model)).waiting += started
        return scheduler.run()

    def _events(self, started: list[Generation]) -> dict[Generation, list[Event]]:
        events = {one: list[Event]() for one in started}
        for one, event in self._run(started):
            events[one].append(event)
        return events

    def _replies(self, started: list[Generation], are_many: bool, stream: bool) -> Any:
        if stream and are_many:
            raise UserError("only one prompt can stream: leave out stream, or give one")
        if stream:
            return (event for _, event in self._run(started))
        replies = [one.reply(events) for one, events in self._events(started).items()]
        return replies if are_many else replies[0]


def _texts(replies: Any, are_many: bool, stream: bool) -> Any:
    if stream:
        return (event.text for event in replies if event.text)
    return [reply.text for reply in replies] if are_many else replies.text


def _sampling(
    logprobs: int | None, max_new_tokens: int = _NEW_TOKENS, stop: Any = None, **options: Any
) -> Sampling:
    if unknown := options.keys() - {
        *MODEL_SETTINGS,
        "min_new_tokens",
        "seed",
        "reuse_prefix",
        "speculate",
    }:
        raise TypeError(f"there is no option called {min(unknown)}: see help(Decoder.generate)")
    return Sampling(max_new_tokens, stop=_as_tuple(stop), logprobs=logprobs, **options)


def _as_tuple(stop: Any) -> tuple[str, ...]:
    return tuple(stop) if isinstance(stop, list | tuple) else () if stop is None else (stop,)
