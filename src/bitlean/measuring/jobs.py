"""Embedding, training and generation, each as bitlean does it and as plain PyTorch does."""

import copy
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch

from bitlean.checkpoints.opening import generates, open_decoder
from bitlean.convert import dequantize
from bitlean.decoder import Decoder
from bitlean.encoder import Encoder
from bitlean.errors import UserError
from bitlean.integrations.fusing import fuse
from bitlean.measuring.machine import Limits, seconds_of
from bitlean.models.layout import modules_of
from bitlean.models.spec import ModelSpec
from bitlean.optim import AdamW8bit
from bitlean.training.adapter import with_adapter
from bitlean.training.pretrained import Pretrained, is_quantized, load_pretrained

OURS = "bitlean"
_WORDS = "the old road ran down to the sea and the people of the town came out to see the ships"
_LORA_RANK = 16
_MEMORY_SHARE = 0.8  # of what is free


class Contest(NamedTuple):
    """One job, as a call for bitlean and one for each way of plain PyTorch."""

    description: str
    tokens: int  # of one call
    calls: dict[str, Callable[[], object]]
    least_seconds: float  # of a call, if nothing but `limit` counted
    limit: str
    remark: str = ""  # why plain PyTorch is missing

    def tokens_per_second(self, seconds: float) -> dict[str, float]:
        """In turns, so that a busy spell slows all alike. The first turn warms up."""
        turns, end = list[list[float]](), time.perf_counter() + seconds
        while len(turns) < 2 or time.perf_counter() + sum(turns[-1]) < end:
            turns.append([seconds_of(call) for call in self.calls.values()])
        medians = map(statistics.median, zip(*turns[1:], strict=True))
        return {name: self.tokens / time for name, time in zip(self.calls, medians, strict=True)}


class Subject:
    """A model, and its jobs in sizes that plain PyTorch takes about `seconds` for."""

    def __init__(self, name: str, limits: Limits, seconds: float, **quant: Any) -> None:
        self._name, self._limits, self._seconds, self._quant = name, limits, seconds, quant
        self.generates = generates(name)
        self._spec: ModelSpec = (
            open_decoder(name).spec
            if self.generates
            else Encoder.from_pretrained(name).pipeline.model.spec
        )
        sizes = [(module.role, math.prod(module.shape)) for module in modules_of(self._spec)]
        self._weights = sum(size for _, size in sizes)
        self._body = sum(size for role, size in sizes if role == "linear")
        self._head = self._spec.vocabulary * self._spec.hidden * self.generates

    def _plain(self, head: str, bytes_per_weight: int) -> Pretrained:
        if (needed := bytes_per_weight * self._weights) > (
            free := _MEMORY_SHARE * psutil.virtual_memory().available
        ):
            raise UserError(f"it needs {needed / 1e9:.0f} GB, and {free / 1e9:.0f} GB are free")
        pretrained = load_pretrained(self._name, head)
        if is_quantized(pretrained.model):
            dequantize(pretrained.model)
        return pretrained

    def _with_plain(self, job: Contest, head: str, run: Callable[[Any, Any], object]) -> Contest:
        try:
            plain = self._plain(head, 4 + 2 * len(_dtypes()))
        except UserError as error:
            return job._replace(remark=f"Plain PyTorch did not run: {error}")
        for name, dtype in _dtypes().items():
            model = plain.model if dtype is torch.float32 else copy.deepcopy(plain.model).to(dtype)
            job.calls[name] = torch.inference_mode()(partial(run, model, plain.tokenizer))
        return job

    def _rows(self, products_per_row: float, most: int) -> int:
        rows = self._seconds * self._limits.float_products / 2 / products_per_row
        return max(1, min(most, int(rows)))

    def embedding(self) -> Contest:
        encoder = Encoder.from_pretrained(self._name, **self._quant)
        encoder.progress, words = False, _WORDS.split()[: encoder.max_length // 4]
        # Of one length, so that plain PyTorch has no padding.
        texts = [" ".join(words[i % len(words) :] + words[: i % len(words)]) for i in range(256)]
        texts = texts[: self._rows(len(words) * self._body, 256)]
        sequences = encoder.pipeline.embedding_reader("").sequences([*texts])
        tokens = sum(len(sequence.ids) for sequence in sequences)

        def embed(model: Any, tokenizer: Any) -> None:
            for first in range(0, len(texts), 32):
                batch = tokenizer(texts[first : first + 32], padding=True, return_tensors="pt")
                model(batch.input_ids, batch.attention_mask)[0].mean(1)

        job = Contest(
            f"{len(texts)} sentences, in {encoder.quant or 'float32'}",
            tokens,
            {OURS: partial(encoder.embed, texts)},
            tokens * self._body / self._limits.int8_products,
            "the int8 peak",
        )
        return self._with_plain(job, "", embed)

    def generation(self) -> Contest:
        decoder = Decoder.from_pretrained(self._name, **self._quant)
        count = int(self._seconds * self._limits.memory_bytes / 8 / self._weights)
        count = min(max(count, 4), 64, decoder.max_length - 1)
        lengths: dict[str, Any] = {"max_new_tokens": count, "min_new_tokens": count}
        # Each token is a step of its own, as in plain PyTorch.
        own: dict[str, Any] = {"temperature": 0, "reuse_prefix": False, "speculate": False}
        job = Contest(
            f"{count} tokens, in {decoder.quant or 'float32'}",
            count,
            {OURS: partial(decoder.generate, [5], **own, **lengths)},
            count * decoder.generator.model.step_bytes / self._limits.memory_bytes,
            "the memory's speed",
        )
        ids = torch.tensor([[5]])
        options = lengths | {"do_sample": False, "attention_mask": torch.ones_like(ids)}
        return self._with_plain(job, "ForCausalLM", lambda model, _: model.generate(ids, **options))

    def training(self) -> Contest:
        """As `finetune` does it by default, but a language model gets an adapter."""
        head = "ForCausalLM" if self.generates else "ForSequenceClassification"
        try:
            plain = self._plain(head, 8 if self.generates else 28)
        except UserError as error:
            raise UserError(f"cannot measure training: {error}. Leave it out with --job") from None
        model = with_adapter(plain, "CAUSAL_LM", _LORA_RANK) if self.generates else plain.model
        # A frozen weight has no gradient of its own.
        products = (2 if self.generates else 3) * (self._body + self._head)
        length = min(128 if self.generates else 32, self._spec.max_length)
        rows = self._rows(length * products / 2, 4 if self.generates else 32)
        ids = torch.arange(rows * length).view(rows, -1) * 7919 % (self._spec.vocabulary - 4) + 4
        labels = ids if self.generates else torch.zeros(rows, dtype=torch.long)
        model.config.problem_type = "single_label_classification"
        params = [param for param in model.train().parameters() if param.requires_grad]
        twin = fuse(copy.deepcopy(model, {id(param): param for param in model.parameters()}))

        def step(model: Any, optimizer: torch.optim.Optimizer, dtype: torch.dtype) -> None:
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.bfloat16):
                loss = model(input_ids=ids, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        theirs = torch.optim.AdamW(params, 1e-6, fused=True)
        calls: dict[str, Callable[[], object]] = {
            OURS: partial(step, twin, AdamW8bit(params, 1e-6), torch.float32)
        }
        calls |= {name: partial(step, model, theirs, dtype) for name, dtype in _dtypes().items()}
        kind = f"LoRA of rank {_LORA_RANK}" if self.generates else "all weights"
        least = ids.numel() * products / self._limits.int8_products
        return Contest(
            f"{rows} by {length} tokens, {kind}", ids.numel(), calls, least, "the int8 peak"
        )


def _dtypes() -> dict[str, torch.dtype]:
    """Without instructions of its own, bfloat16 is the slower."""
    has = torch.cpu.get_capabilities()
    is_native = has.get("avx512_bf16") or has.get("bf16")
    return {"PyTorch fp32": torch.float32} | ({"PyTorch bf16": torch.bfloat16} if is_native else {})
