"""The next token of a text, or of an assistant's answer."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitlean.checkpoints.adapter import with_adapter
from bitlean.checkpoints.opening import open_decoder
from bitlean.data.corpus import Document, document_key, read_documents, sample_of, split_documents
from bitlean.data.dataset import Dataset
from bitlean.errors import UserError
from bitlean.files.new_folder import ADAPTER_FOLDER
from bitlean.integrations.fusing.stack import stepping_aside
from bitlean.training import processes
from bitlean.training.batches import IGNORED, Tokens, as_tokens, padded
from bitlean.training.chat_template import ChatTemplate
from bitlean.training.defaults import Pace
from bitlean.training.merged_folder import save_merged
from bitlean.training.metrics import Results
from bitlean.training.options import Options
from bitlean.training.predictors import Host, Stored
from bitlean.training.pretrained import checked_max_length
from bitlean.training.progress import log
from bitlean.training.tasks.task import Task

_CHARACTERS_AT_ONCE = 2**20
_SHOWN_TOKENS = 40


class CausalLM(Task):
    read, key = staticmethod(read_documents), staticmethod(document_key)
    head, peft_type = "ForCausalLM", "CAUSAL_LM"
    decisive, unit = ("perplexity",), "tokens"
    compares_with_base, is_scored_natively = True, False
    pace = Pace(epochs=3, rate=2e-3, batch_size=4)
    split, sample = staticmethod(split_documents), staticmethod(sample_of)  # type: ignore[assignment]

    def __init__(self, options: Options, data: Dataset, checkpoint: Path | None) -> None:
        super().__init__(options, data, checkpoint)
        if fresh := self.pretrained.fresh:
            raise UserError(
                f"{options.model!r} has no weights for {fresh[0]}: use a language model"
            )
        self._limit = checked_max_length(options.max_length, self.pretrained, 2)
        documents = [*data.train, *data.validation, *data.evaluation]
        self._template = template = _template_for(self.tokenizer, documents)
        _encode(self.tokenizer, template, data.evaluation, self._limit, "evaluation")
        has_plain_text = any(isinstance(text, str) for text in documents)
        ends = [self.tokenizer.eos_token_id] if has_plain_text else []
        if template:
            ends.append(template.stop_token)
        _stop_at(self.model.generation_config, ends)
        self._end_ids = self.model.generation_config.eos_token_id
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        self._saved_settings = {key: getattr(self.model.config, key, None) for key in keys}
        self._saved_settings["architectures"] = [type(self.model).__name__]

    def prepare(self, items: list[Document]) -> None:
        self.rows = _encode(self.tokenizer, self._template, items, self._limit, "training")
        if self._template:
            self._template.report_losses()

    def sample_output(self, predictor: Host, items: list[Document]) -> Results:
        """The reply to the first chat. A perplexity may show only that the form is known."""
        chat = next((item for item in items if not isinstance(item, str)), None)
        if not (chat and self._template):
            return {}
        turn = next(i for i, message in enumerate(chat) if message["role"] == "assistant")
        if not turn or len(ids := self._template.prompt(chat[:turn])) >= self._limit:
            return {}
        prompt = torch.tensor([ids], device=self.options.device)
        with stepping_aside():  # the fused block has no key-value cache
            written = predictor.model.generate(
                input_ids=prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=min(_SHOWN_TOKENS, self._limit - len(ids)),
                do_sample=False,
                stop_strings=None,
                eos_token_id=self._end_ids,
                pad_token_id=self.tokenizer.pad_token_id,
            )
        reply = self.tokenizer.decode(written[0, len(ids) :], skip_special_tokens=True)
        asked, wanted = (message["content"] for message in chat[turn - 1 : turn + 1])
        return {"sample": {"asked": asked, "wanted": wanted, "reply": reply}}

    def configure(self, config: Any) -> None:
        from transformers import MODEL_FOR_MASKED_LM_MAPPING

        # With such a model, each token would see the next one, which it is to predict.
        if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
            raise UserError(
                f"{self.options.model!r} is an encoder: --task causal-lm needs a model like GPT-2"
            )

    def forward(self, batch: list[int]) -> Tensor:
        rows = [self.rows[index] for index in batch]
        inputs = padded(rows, self.tokenizer.pad_token_id, self.options.device)
        loss: Tensor = self.model(**inputs, use_cache=False).loss
        return loss

    def save_merged(self, folder: Path, dtype: torch.dtype) -> None:
        """Where the engine knows the family, the whole model is never in memory."""
        try:
            source = with_adapter(open_decoder(self.options.model), folder / ADAPTER_FOLDER)
        except NotImplementedError:
            return super().save_merged(folder, dtype)
        save_merged(source, folder, dtype, self._saved_settings)

    def predictor_of(self, model: Any) -> Any:
        self.tokenizer.model_max_length = self._limit  # the saved one keeps its own
        return super().predictor_of(model)

    @classmethod
    def stored_predictor(cls, stored: Stored) -> Any:
        return cls.host_of(stored)

    @classmethod
    def measure(cls, predictor: Host, items: list[Document]) -> Results:
        @torch.no_grad()
        def losses(rows: list[Tokens]) -> list[float]:
            found = [0.0] * len(rows)
            for places, batch in predictor.batches(rows):
                count = int((batch["labels"][:, 1:] != IGNORED).sum())
                found[places[0]] = float(predictor.model(**batch, use_cache=False).loss) * count
            return found

        rows = _measured_rows(predictor.tokenizer, items)
        count = len(_targets(rows))
        mean = sum(processes.shared_out(losses, rows)) / count
        return {"perplexity": math.exp(min(mean, 700)), "evaluated_tokens": count}

    @classmethod
    def guess(cls, predictor: Host, items: list[Document]) -> tuple[str, Results]:
        from scipy.stats import entropy

        counts = np.bincount(_targets(_measured_rows(predictor.tokenizer, items)))
        return "each token's frequency", {"perplexity": math.exp(entropy(counts))}


def _targets(rows: list[Tokens]) -> Any:
    labels = np.concatenate([row["labels"][1:] for row in rows])
    return labels[labels != IGNORED]


def _measured_rows(tokenizer: Any, documents: list[Document]) -> list[Tokens]:
    return _encode(
        tokenizer, _template_for(tokenizer, documents), documents, tokenizer.model_max_length
    )


def _template_for(tokenizer: Any, documents: list[Document]) -> ChatTemplate | None:
    chat = next((item for item in documents if not isinstance(item, str)), None)
    return ChatTemplate(tokenizer, chat) if chat else None


def _stop_at(generation_config: Any, tokens: list[int | None]) -> None:
    """Generation must end where training taught a text or an answer to."""
    known = generation_config.eos_token_id
    if not isinstance(known, list):
        known = [] if known is None else [known]
    if new := [token for token in dict.fromkeys(tokens) if token not in (None, *known)]:
        generation_config.eos_token_id = [*known, *new]
        generation_config._from_model_config = False  # or loading could derive it anew


def _encode(
    tokenizer: Any,
    template: ChatTemplate | None,
    documents: list[Document],
    limit: int,
    purpose: str | None = None,
) -> list[Tokens]:
    """Texts run on from one to the next, and are cut into rows. Each chat is a row."""
    texts = (text for text in documents if isinstance(text, str))
    stream = np.fromiter((token for text in texts for token in _tokens(tokenizer, text)), np.int32)
    pieces = (stream[start : start + limit] for start in range(0, len(stream) - 1, limit))
    rows, cut, lost = [{"input_ids": piece, "labels": piece} for piece in pieces], 0, 0
    for chat in documents:
        if template and not isinstance(chat, str):
            ids, labels = template.tokens(chat)
            if any(label != IGNORED for label in labels[1:limit]):
                rows.append(as_tokens(input_ids=ids[:limit], labels=labels[:limit]))
            else:
                lost += 1
            if len(ids) > limit:
                cut += 1
    if cut and purpose:
        log.warning(
            f"{cut:,} chats are cut at {limit} tokens; {lost:,} lose every answer, and are left out"
        )
    if not rows:
        raise UserError(
            f"no token is left to predict for {purpose or 'evaluation'}: add text, or raise "
            "--max-length"
        )
    return rows


def _tokens(tokenizer: Any, text: str) -> Iterator[int]:
    # Only the tokens before the text: some tokenizers add their own end, and most do not.
    marked, bos = tokenizer("a").input_ids, tokenizer.bos_token_id
    if marked[0] == bos:
        yield bos
    start = 0
    while start < len(text):
        end = text.find("\n", start + _CHARACTERS_AT_ONCE, start + 2 * _CHARACTERS_AT_ONCE) + 1
        end = end or start + 2 * _CHARACTERS_AT_ONCE
        yield from tokenizer(text[start:end], add_special_tokens=False, verbose=False).input_ids
        start = end
    if tokenizer.eos_token_id is not None:
        yield tokenizer.eos_token_id
