"""The class that users hold."""

import os
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from bitlean.checkpoints.opening import open_decoder
from bitlean.checkpoints.rounding import table_scheme
from bitlean.checkpoints.source import Source
from bitlean.decoder.generation import Generation, Generator
from bitlean.decoder.sampling import Sampling
from bitlean.decoder.scheduler import Scheduler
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
Chat = Sequence[Mapping[str, Any]]
_TOKENS_AT_ONCE = 512
_AS_STORED = "as stored"  # the `quant` of a GGUF file, which may have several types


class Output(NamedTuple):
    logits: "Tensor"


class _ChatIds(list[int]):
    """A prompt whose reply is a text of its own, and not its continuation."""


def plan_for(source: Source, scheme: str | None, keeps_stored: bool = False) -> Plan:
    table = scheme and table_scheme(scheme, source.spec.hidden)
    return Plan(None if keeps_stored else scheme, table, generates=True, keeps_stored=keeps_stored)


class Decoder:
    """A language model on the native kernels, on a CPU. Threads may share one."""

    generator: Generator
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
            revision, cache_dir, token, local_files_only: for a hub name, as in transformers.
        """
        if quant is not None:
            check_scheme(quant)
        threads = checked_threads(threads)
        source = open_decoder(name, HubOptions(revision, cache_dir, token, local_files_only))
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
        tokenization = source.tokenization  # which fails sooner than the weights would
        model = LanguageModel(source, plan_for(source, scheme, keeps_stored), threads)
        decoder = cls.__new__(cls)
        decoder.generator = Generator(model, tokenization)
        decoder.quant, decoder.max_length = scheme, source.spec.max_length
        return decoder

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        max_new_tokens: int = 512,
        min_new_tokens: int = 0,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        reuse_prefix: bool = True,
        stream: bool = False,
    ) -> Any:
        """Return the text that follows a prompt, or a list for a list of prompts.

        Args:
            prompt: a text, or token ids.
            min_new_tokens: no end token comes before so many.
            temperature: 0 takes the likeliest token. That is the default, unless `top_p`, `top_k`
                or `seed` is given: then it is 1.
            stop: the reply ends before the first of these texts.
            reuse_prefix: skip what the prompt has in common with a recent one, and remember it.
            stream: return an iterator of pieces of text.
        """
        if temperature is None:
            temperature = float(any(value is not None for value in (top_p, top_k, seed)))
        stops: Any = (
            tuple(stop) if isinstance(stop, list | tuple) else () if stop is None else (stop,)
        )
        top_p, top_k = 1.0 if top_p is None else top_p, top_k or 0
        sampling = Sampling(
            max_new_tokens, min_new_tokens, temperature, top_p, top_k, stops, seed, reuse_prefix
        )
        given: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        are_many = isinstance(given, list | tuple) and not (
            given and isinstance(given[0], Integral)
        )
        if stream and are_many:
            raise UserError("only one prompt can stream: leave out stream, or give one")
        scheduler = Scheduler(self.generator.model)
        scheduler.waiting += [
            self._start(one, sampling) for one in (given if are_many else [given])
        ]
        if stream:
            return (text for _, text in scheduler.run() if text)
        pieces: dict[Generation, list[str]] = {one: [] for one in scheduler.waiting}
        for one, text in scheduler.run():
            pieces[one].append(text)
        replies = ["".join(texts) for texts in pieces.values()]
        return replies if are_many else replies[0]

    def chat(
        self,
        messages: Chat | Sequence[Chat],
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """Return the assistant's reply, or a list for a list of chats.

        Args:
            chat_template_kwargs: variables for the model's template, such as `enable_thinking`.
            options: those of `generate`.
        """
        given: Any = messages
        are_many = isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple)
        chats, variables = given if are_many else [given], chat_template_kwargs or {}
        prompts = [_ChatIds(self.generator.prompts.of_chat(chat, variables)) for chat in chats]
        return self.generate(prompts if are_many else prompts[0], **options)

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
            for first in range(0, len(tokens), _TOKENS_AT_ONCE):
                some = slice(first, first + _TOKENS_AT_ONCE)
                output[places[some]] = model.step([Chunk(tokens[some], memory)], of_all=True)
        return Output(torch.as_tensor(logits))

    def _start(self, prompt: Any, sampling: Sampling) -> Generation:
        start = self.generator.start_reply if isinstance(prompt, _ChatIds) else self.generator.start
        return start(prompt, sampling)
