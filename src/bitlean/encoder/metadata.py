"""What a model's folder holds beside its weights. It is kept in memory, to be saved again."""

import json
import warnings
from pathlib import Path
from typing import Any

from bitlean.convert.hub import side_files, transformer_folder
from bitlean.encoder import scores
from bitlean.encoder.chat_template import QWEN3_RERANKER, ChatTemplate
from bitlean.encoder.folders import OPTIONS_KEY, VERSION, ModelFolder, naming
from bitlean.encoder.sentence_transformers import SCORES, VECTOR, SentenceRecipe
from bitlean.encoder.text_settings import TextSettings
from bitlean.encoder.tokenizer import Tokenizer

# The tokenizer writes its own files.
_KEPT_FILES = ("modules.json", "*_config.json", "config_*.json", "*/config.json", "*/*.safetensors")


class Metadata:
    def __init__(self, folder: ModelFolder, head: str | None) -> None:
        self._path, self._values = folder.path, folder.values
        self._inner = transformer_folder(folder.path).relative_to(folder.path)
        values, config = folder.values, folder.config
        self.text = TextSettings(folder.path / self._inner, values)
        with naming(folder.path / "config.json"):
            # Folders that we saved without this key have always run without such settings.
            self._is_lenient = folder.is_own and not values.get(OPTIONS_KEY, {}).get("strict")
            names = {int(i): str(name) for i, name in (values.get("id2label") or {}).items()}
            saved_function = (values.get("sentence_transformers") or {}).get("activation_fn")
        self.is_causal = config.architecture.endswith("ForCausalLM")
        pooling = "lasttoken" if self.is_causal and values.get("is_causal", True) else "mean"
        count = config.num_labels or 2
        widths = {VECTOR: config.hidden_size} | ({SCORES: count} if head == "sequence" else {})
        self.recipe = recipe = SentenceRecipe(folder.path, widths, pooling)
        if recipe.is_pooled and self.text.task in ("fill-mask", "text-generation"):
            recipe.refused.append(f"Pooling of transformer_task={self.text.task!r}")
        count = recipe.widths.get(SCORES, 1 if self.is_causal else count)
        self.labels = [names.get(index, f"LABEL_{index}") for index in range(count)]
        self._score_function = (
            recipe.score_function
            or saved_function
            or values.get("sbert_ce_default_activation_function")
        )

        self._tokenizer = Tokenizer.find(
            folder.path, self.text.tokenizer_keywords, lenient=self._is_lenient
        )
        if self._tokenizer and self.text.lower_case:
            self._tokenizer.add_lowercasing()
        if self._tokenizer and not self.text.adds_special_tokens:
            self._tokenizer.drop_special_tokens()
        self.max_length = self.text.max_length or (
            self._tokenizer.max_length if self._tokenizer else 0
        )
        self._refused = ", ".join(self.text.refused + recipe.refused)
        if self._refused and self._is_lenient:
            warnings.warn(
                f"{folder.path} runs without {self._refused}, as it always has: its results may "
                "differ from sentence-transformers'",
                stacklevel=4,
            )
        kept = [name for name in side_files(folder.path) if any(map(name.match, _KEPT_FILES))]
        self._files = {name: (folder.path / name).read_bytes() for name in kept}
        self._files.pop(self._inner / "config.json", None)

    def saved_length(self, saved: int) -> int:
        """The max_length of a folder of ours, which may be older than our reading of its own."""
        if self._is_lenient and self.text.overrules_length and saved != self.max_length:
            warnings.warn(
                f"{self._path} was saved with max_length={saved}, and its {self.text.path.name} "
                f"says {self.max_length}: give that as max_length to read as the model was trained",
                stacklevel=4,
            )
        return saved

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise FileNotFoundError(
                f"{self._path} has no tokenizer: save one beside the model, or call the encoder "
                "with token ids"
            )
        if self._refused and not self._is_lenient:
            raise NotImplementedError(
                f"{self._path} asks for {self._refused}, which bitlean cannot follow: run it with "
                "sentence-transformers, or remove that"
            )
        return self._tokenizer

    def embedding_chat(self) -> ChatTemplate | None:
        """Without modules.json, sentence-transformers takes any template that it finds."""
        if self.recipe.has_modules or not self.text.template:
            return self.text.chat
        return ChatTemplate(self.text.template)

    def scoring_chat(self, has_pairs: bool) -> ChatTemplate | None:
        """A plain classifier takes none, as in transformers."""
        chat = self.embedding_chat() if self.is_causal else self.text.chat
        if not has_pairs or (chat and chat.carries_pairs(self.tokenizer.special_tokens)):
            return chat
        is_plain = self.is_causal and not self.recipe.has_modules
        if is_plain and self._values.get("model_type") == "qwen3":
            return ChatTemplate(QWEN3_RERANKER, "flat")
        if chat:
            raise ValueError(
                f"the chat template of {self._path} drops the roles 'query' and 'document': use a "
                "model that is trained to rerank"
            )
        return None

    def label_function(self) -> scores.Function:
        """What turns logits into the scores of labels."""
        if len(self.labels) == 1 and self._score_function:
            return self.rerank_function()
        problem = self._values.get("problem_type")
        if problem == "regression":
            return scores.identity
        is_exclusive = len(self.labels) > 1 and problem != "multi_label_classification"
        return scores.softmax if is_exclusive else scores.sigmoid

    def rerank_function(self) -> scores.Function:
        if len(self.labels) == 1:
            return scores.named_function(self._score_function or "torch.nn.Sigmoid")
        return scores.softmax if len(self.labels) == 2 else self.label_function()

    def write(self, folder: Path, options: dict[str, Any]) -> None:
        """`options` are those of `from_pretrained` that the folder is to remember."""
        is_strict = not (self._is_lenient and self._refused)
        if problem := self.recipe.unsupported or (is_strict and self._refused):
            warnings.warn(f"the saved model cannot embed: {problem}", stacklevel=3)
        values = {
            name: value for name, value in self._values.items() if name != "quantization_config"
        }
        values[OPTIONS_KEY] = options | {"version": VERSION, "strict": is_strict}
        files = self._files | {Path("config.json"): json.dumps(values, indent=2).encode()}
        if self.text.template:
            files[self._inner / "chat_template.jinja"] = self.text.template.encode()
        (folder / self._inner).mkdir(exist_ok=True)
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        if self._tokenizer:
            self._tokenizer.save(folder / self._inner)
