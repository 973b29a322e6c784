"""What the tasks share whose head gives numbers for a whole text, or for a pair."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from bitlean.data.dataset import Example
from bitlean.encoder.sentence_transformers import SCORES, VECTOR, SentenceRecipe
from bitlean.encoder.text_settings import TextSettings
from bitlean.errors import UserError
from bitlean.files.hub import transformer_folder
from bitlean.training import new_head, processes
from bitlean.training.batches import padded
from bitlean.training.predictors import reads_the_end
from bitlean.training.pretrained import Pretrained
from bitlean.training.progress import log
from bitlean.training.tasks.headed import Headed
from bitlean.training.tokens import text_rows


class Labelled(Headed):
    head, peft_type = "ForSequenceClassification", "SEQ_CLS"
    problem_type: ClassVar[str | None]
    targets: Tensor

    def configure(self, config: Any) -> None:
        super().configure(config)
        config.problem_type = self.problem_type
        # It is a cross-encoder's, and would also be applied to a regressor's numbers.
        older = vars(config).pop("sbert_ce_default_activation_function", None)
        saved = vars(config).pop("sentence_transformers", None) or {}
        self.earlier_activation = saved.get("activation_fn") or older

    def load(self, name: str, quant: str | None) -> Pretrained:
        """With what sentence-transformers has saved beside a trained head."""
        pretrained = super().load(name, quant)
        folder, config = pretrained.folder, pretrained.model.config
        self.scores_by_modules = False
        if not (folder / "modules.json").is_file():
            return pretrained
        recipe = SentenceRecipe(folder, {VECTOR: config.get_text_config().hidden_size}, "mean")
        self.scores_by_modules = SCORES in recipe.widths
        if not self.keeps_head:
            return pretrained
        text = TextSettings(transformer_folder(folder), config.to_dict())
        unfollowed = {
            "a default prompt": recipe.default_prompt,
            "a chat template": text.chat,
            "do_lower_case": text.lower_case,
            "modules after its head": recipe.unsupported or recipe.steps,
        }
        for setting, is_there in unfollowed.items():
            if is_there:
                raise would_be_lost(name, setting)
        self.earlier_activation = recipe.score_function or self.earlier_activation
        if text.max_length:
            pretrained.tokenizer.model_max_length = text.max_length
        return pretrained

    def set_up_new_head(self, pretrained: Pretrained) -> None:
        super().set_up_new_head(pretrained)
        if not self.options.lora and (pretrained.folder / "modules.json").is_file():
            new_head.pool_as_trained(pretrained)

    def tokenize(self, items: Sequence[tuple[str, ...]]) -> None:
        tokenizer, pairs = self.tokenizer, len(items[0]) == 2
        least = tokenizer.num_special_tokens_to_add(pair=pairs) + 1 + pairs
        limit, saved_limit = self.lengths(least)
        tokenizer.model_max_length = limit
        if not reads_the_end(self.model):
            tokenizer.padding_side = "right"
        self.rows = text_rows(tokenizer, items)
        tokenizer.model_max_length = saved_limit
        if full := sum(len(row["input_ids"]) == limit for row in self.rows):
            log.warning(f"{full:,} of {len(items):,} rows reach {limit} tokens, and are cut there")

    def outputs(self, batch: list[int]) -> tuple[Tensor, Tensor]:
        rows, on_left = [self.rows[index] for index in batch], reads_the_end(self.model)
        inputs = padded(rows, self.tokenizer.pad_token_id, self.options.device, on_left)
        return self.model(**inputs).logits.float(), self.targets_of(batch).to(self.options.device)

    def targets_of(self, batch: list[int]) -> Tensor:
        return self.targets[batch]


def would_be_lost(name: str, cause: str) -> UserError:
    return UserError(
        f"{name!r} scores with {cause}, which finetune cannot keep, so what it has learned would "
        "be lost: train it with sentence-transformers, or start from its base model"
    )


def scores_for(predictor: Any, examples: list[Example]) -> Any:
    """A row for each example, and a column for each of the predictor's labels."""
    items = [e.texts if e.texts[1:] else e.texts[0] for e in examples]
    found = processes.shared_out(predictor.classify, items)
    return np.array([[one["scores"][label] for label in predictor.labels] for one in found])
