"""The class that users hold."""

import os
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from bitlean.backends.threads import safe_from_fork
from bitlean.convert.hub import HubOptions
from bitlean.decoder.sampling import Sampling
from bitlean.decoder.scheduler import Generation, Scheduler
from bitlean.decoder.sources import Source, open_source
from bitlean.decoder.text import Prompts, TextStream
from bitlean.decoder.weights import AS_STORED, read_weights
from bitlean.encoder.loading import DEFAULT_QUANT
from bitlean.errors import UserError
from bitlean.formats.schemes import check_scheme
from bitlean.runtime.language_model import Chunk, LanguageModel
from bitlean.runtime.memory import release_freed_memory

Prompt = str | Sequence[int]
Chat = Sequence[Mapping[str, Any]]
_TOKENS_AT_ONCE = 512


class Output(NamedTuple):
    logits: Tensor


class Decoder:
    """A language model on the native kernels, on a CPU. Threads may share one."""

    def __init__(self, source: Source, scheme: str | None) -> None:
        """Use `from_pretrained`."""
        self.quant, self.max_length = scheme, source.spec.max_length
        self._model = LanguageModel(source.spec, read_weights(source, scheme), scheme is not None)
        self._tokenization = source.tokenization
        self._prompts = Prompts(source.tokenization, self.max_length)
        self._end_ids = [
            id for id in source.tokenization.end_ids if 0 <= id < source.spec.vocabulary
        ]

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        quant: str | None = DEFAULT_QUANT,
        *,
        revision: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
    ) -> Self:
        """Load a folder, a hub name, a GGUF file or a LoRA adapter.

        Args:
            quant: a scheme, or None for float. Left out, it is int8, but a quantized model runs as
                it is stored.
        """
        if quant is not None:
            check_scheme(quant)
        hub = HubOptions(revision, cache_dir, token, local_files_only)
        source = safe_from_fork(lambda: open_source(name, hub))
        scheme = None if quant is None else str(quant)
        stored = source.config.get("quantization_config", {}).get("scheme")
        if source.checkpoint.is_quantized() and quant is DEFAULT_QUANT:
            scheme = stored or AS_STORED
        elif source.checkpoint.is_quantized() and quant not in (None, stored):
            message = f"{name} is quantized already, and {quant} rounds it again: leave out quant"
            warnings.warn(message, stacklevel=2)
        decoder = cls(source, scheme)
        del source
        release_freed_memory()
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
        scheduler = Scheduler(self._model)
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
        prompts = [self._prompts.of_chat(chat, variables) for chat in chats]
        return self.generate(prompts if are_many else prompts[0], **options)

    def __call__(self, input_ids: Any, attention_mask: Any = None) -> Output:
        """As a transformers model does. Padding is left out, and its logits are zeros."""
        ids = torch.as_tensor(input_ids, device="cpu")
        mask = torch.ones_like(ids) if attention_mask is None else torch.as_tensor(attention_mask)
        if ids.ndim != 2 or mask.shape != ids.shape:
            raise UserError("input_ids and any attention_mask must be [sequences, tokens]")
        logits = torch.zeros(
            *ids.shape, self._model.spec.vocabulary, dtype=torch.float32, device="cpu"
        )
        for row, kept, output in zip(ids, mask.cpu().bool(), logits, strict=True):
            tokens, places, pages = (
                self._checked(row[kept].tolist(), 0),
                kept.nonzero()[:, 0],
                list[Tensor](),
            )
            for first in range(0, len(tokens), _TOKENS_AT_ONCE):
                some = slice(first, first + _TOKENS_AT_ONCE)
                found = self._model.step([Chunk(tokens[some], first, pages)], of_all=True)
                output[places[some]] = torch.from_numpy(found)
        return Output(logits)

    def _checked(self, ids: Any, room: int) -> list[int]:
        vocabulary = self._model.spec.vocabulary
        if not isinstance(ids, list | tuple):
            raise TypeError(f"a prompt is a text or a list of token ids, not {type(ids).__name__}")
        if len(ids) + room > self.max_length:
            raise self._prompts.too_long(f"{len(ids):,} tokens")
        for id in ids:
            if not (isinstance(id, int | Integral) and 0 <= int(id) < vocabulary):
                raise UserError(
                    f"{id!r} is none of the model's token ids, 0 to {vocabulary - 1:,}: use its "
                    "own tokenizer"
                )
        return [*map(int, ids)]

    def _start(self, prompt: Any, sampling: Sampling) -> Generation:
        ids = self._checked(self._prompts.of_text(prompt) if isinstance(prompt, str) else prompt, 1)
        if not ids:
            raise UserError("the prompt is empty: give at least one token")
        self._checked([*sampling.logit_bias], -len(sampling.logit_bias))
        stream = TextStream(self._tokenization.tokenizer, ids, sampling.stop)
        return Generation(ids, sampling, self._end_ids, stream, self.max_length)
