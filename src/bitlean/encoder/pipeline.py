"""What Encoder, the server and evaluation share: a model, and the way from texts to results."""

from typing import Any, NoReturn

from bitlean.encoder import ranking
from bitlean.encoder.metadata import Metadata
from bitlean.encoder.sentence_transformers import SCORES
from bitlean.encoder.texts import Reader
from bitlean.encoder.vectors import Embedder
from bitlean.engine.model import Model
from bitlean.formats.floats import Floats


class Pipeline:
    def __init__(self, model: Model, metadata: Metadata, max_length: int) -> None:
        self.model, self.metadata, self.max_length = model, metadata, max_length
        self.architecture = metadata.architecture or f"a bare {metadata.config['model_type']}"
        self.embedder = Embedder(model, metadata.recipe)

    def embedding_reader(
        self, prompt: str, progress: bool | None = False, task: str | None = None
    ) -> Reader:
        """`task` is "query" or "document", for which a model may have a length of its own."""
        metadata, length = self.metadata, self.max_length
        if task and (own := metadata.text.lengths.get(task)):
            length = min(own, self.model.max_length)
        chat = metadata.embedding_chat()
        return Reader(metadata.tokenizer, length, prompt, progress, chat, task)

    def text_logits(self, items: list[Any], prompt: str, progress: bool | None) -> Floats:
        """A row for each text, or for each pair."""
        metadata = self.metadata
        chat = metadata.scoring_chat(has_pairs=not all(isinstance(item, str) for item in items))
        reader = Reader(metadata.tokenizer, self.max_length, prompt, progress, chat)
        logits = ranking.text_logits(self.model, metadata, reader, items)
        reader.warn(stacklevel=4)
        return logits

    def require_scores(self, task: str) -> None:
        """Refuse the task unless the model gives scores for a whole text."""
        recipe = self.metadata.recipe
        has_only_its_head = self.metadata.text.task == "feature-extraction"
        if recipe.unsupported and not (self.model.head == "sequence" and has_only_its_head):
            raise NotImplementedError(f"this model cannot {task} here: {recipe.unsupported}")
        if recipe.answer_tokens and self.model.head != "lm":
            self.refuse(task, "ForCausalLM")
        judges = self.model.head == "lm" and self.metadata.is_causal and not recipe.has_modules
        if not (SCORES in recipe.widths or judges):
            self.refuse(task, "ForSequenceClassification")

    def refuse(self, task: str, ending: str) -> NoReturn:
        """`ending` is that of the architectures that have the task's head."""
        if self.architecture.endswith(ending) and not self.model.head:
            raise ValueError(
                f"{task} needs the model's head, which its checkpoint lacks: use the original"
            )
        raise ValueError(
            f"{task} needs a model saved as Bert{ending} or the like, and this one is "
            f"{self.architecture}: choose one that is fine-tuned for the task"
        )
