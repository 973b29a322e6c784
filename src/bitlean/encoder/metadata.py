"""What a model's folder holds beside its weights. It is kept in memory, to be saved again."""

import json
import warnings
from pathlib import Path

from bitlean.checkpoints.encoder_folder import SavedEncoder, SavedOptions
from bitlean.checkpoints.opening import config_path
from bitlean.checkpoints.source import Source
from bitlean.encoder import scores
from bitlean.encoder.chat_inputs import QWEN3_RERANKER, ChatInputs
from bitlean.encoder.sentence_transformers import SCORES, VECTOR, SentenceRecipe
from bitlean.encoder.text_settings import TextSettings
from bitlean.errors import naming
from bitlean.files.hub import side_files, transformer_folder
from bitlean.files.json_files import read_json
from bitlean.models.config import Config
from bitlean.text.tokenizer import Tokenizer

# The tokenizer writes its own files.
_KEPT_FILES = ("modules.json", "*_config.json", "config_*.json", "*/config.json", "*/*.safetensors")
_STATIC_LENGTH = 512


class Metadata:
    """A model's labels, tokenizer and sentence-transformers modules."""

    def __init__(self, source: Source, threads: int | None) -> None:
        self.path, self.config = folder, values = source.path, source.config
        self._inner = transformer_folder(folder).relative_to(folder)
        self.text = TextSettings(folder / self._inner, values)
        self.saved_config = read_json(config_path(folder))  # which may be TensorRT-LLM's
        with naming(folder / "config.json"):
            is_saved = isinstance(source, SavedEncoder)
            self.saved = SavedOptions.read(values) if is_saved else SavedOptions()
            self.architecture, count = Config(values).architecture, Config(values).labels
            names = {int(i): str(name) for i, name in (values.get("id2label") or {}).items()}
            saved_function = (values.get("sentence_transformers") or {}).get("activation_fn")
        self.is_causal = self.architecture.endswith("ForCausalLM")
        pooling = "lasttoken" if self.is_causal and values.get("is_causal", True) else "mean"
        widths = {VECTOR: source.spec.hidden}
        if source.spec.head and source.spec.head.kind == "sequence":
            widths[SCORES] = count
        self.recipe = recipe = SentenceRecipe(folder, widths, pooling, threads)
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
            folder, self.text.tokenizer_keywords, lenient=not self.saved.is_strict
        )
        if self._tokenizer and self.text.lower_case:
            self._tokenizer.add_lowercasing()
        if self._tokenizer and not self.text.adds_special_tokens:
            self._tokenizer.drop_special_tokens()
        self.max_length = self.text.max_length or (
            self._tokenizer.max_length if self._tokenizer else 0
        )
        if not source.spec.blocks:
            self._read_as_static(source)
        self._refused = ", ".join(self.text.refused + recipe.refused)
        if self._refused and not self.saved.is_strict:
            warnings.warn(
                f"{folder} runs without {self._refused}, as it always has: its results may "
                "differ from sentence-transformers'",
                stacklevel=4,
            )
        kept = [name for name in side_files(folder) if any(map(name.match, _KEPT_FILES))]
        self._files = {name: (folder / name).read_bytes() for name in kept}
        self._files.pop(self._inner / "config.json", None)

    def _read_as_static(self, source: Source) -> None:
        """As model2vec does."""
        self.saved_config = self.config
        self.max_length = self.config.get("max_length", _STATIC_LENGTH) or 0
        if self.config.get("normalize"):
            self.recipe.normalize_last()
        if self._tokenizer:
            self._tokenizer.keep_only_known_tokens(blank=source.spec.vocabulary - 1)

    def wanted_length(self) -> int:
        """The tokens that the folder says to read, or 0."""
        if not (saved := self.saved.max_length):
            return self.max_length
        # A folder of ours may be older than our reading of its own length.
        if not self.saved.is_strict and self.text.overrules_length and saved != self.max_length:
            warnings.warn(
                f"{self.path} was saved with max_length={saved}, and its {self.text.path.name} "
                f"says {self.max_length}: give that as max_length to read as the model was trained",
                stacklevel=5,
            )
        return saved

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise FileNotFoundError(
                f"{self.path} has no tokenizer: save one beside the model, or call the encoder "
                "with token ids"
            )
        if self._refused and self.saved.is_strict:
            raise NotImplementedError(
                f"{self.path} asks for {self._refused}, which bitlean cannot follow: run it with "
                "sentence-transformers, or remove that"
            )
        return self._tokenizer

    def embedding_chat(self) -> ChatInputs | None:
        """Without modules.json, sentence-transformers takes any template that it finds."""
        if self.recipe.has_modules or not self.text.template:
            return self.text.chat
        return ChatInputs(self.text.template)

    def scoring_chat(self, has_pairs: bool) -> ChatInputs | None:
        """A plain classifier takes none, as in transformers."""
        chat = self.embedding_chat() if self.is_causal else self.text.chat
        if not has_pairs or (chat and chat.carries_pairs(self.tokenizer.special_tokens)):
            return chat
        is_plain = self.is_causal and not self.recipe.has_modules
        if is_plain and self.config.get("model_type") == "qwen3":
            return ChatInputs(QWEN3_RERANKER, "flat")
        if chat:
            raise ValueError(
                f"the chat template of {self.path} drops the roles 'query' and 'document': use a "
                "model that is trained to rerank"
            )
        return None

    def label_function(self) -> scores.Function:
        """What turns logits into the scores of labels."""
        if len(self.labels) == 1 and self._score_function:
            return self.rerank_function()
        problem = self.config.get("problem_type")
        if problem == "regression":
            return scores.identity
        is_exclusive = len(self.labels) > 1 and problem != "multi_label_classification"
        return scores.softmax if is_exclusive else scores.sigmoid

    def rerank_function(self) -> scores.Function:
        if len(self.labels) == 1:
            return scores.named_function(self._score_function or "torch.nn.Sigmoid")
        return scores.softmax if len(self.labels) == 2 else self.label_function()

    def write(self, folder: Path, options: SavedOptions) -> None:
        """`options` are those of `from_pretrained` that the folder is to remember."""
        is_strict = self.saved.is_strict or not self._refused
        if problem := self.recipe.unsupported or (is_strict and self._refused):
            warnings.warn(f"the saved model cannot embed: {problem}", stacklevel=3)
        values = {
            name: value
            for name, value in self.saved_config.items()
            if name != "quantization_config"
        }
        values |= options._replace(is_strict=is_strict).to_config()
        files = self._files | {Path("config.json"): json.dumps(values, indent=2).encode()}
        if self.text.template:
            files[self._inner / "chat_template.jinja"] = self.text.template.encode()
        (folder / self._inner).mkdir(exist_ok=True)
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        if self._tokenizer:
            self._tokenizer.save(folder / self._inner)
