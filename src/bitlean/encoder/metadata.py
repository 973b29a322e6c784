"""What a model's folder holds beside its weights. It is kept in memory, to be saved again."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bitlean.backends.encoder import Engine, Floats
from bitlean.convert.files import optional_json
from bitlean.convert.hub import side_files
from bitlean.encoder import scores
from bitlean.encoder.folders import OPTIONS_KEY, ModelFolder, naming
from bitlean.encoder.sentence_transformers import SentenceRecipe
from bitlean.encoder.tokenizer import Tokenizer

# tokenizer.json is written anew, and makes vocabularies needless.
_KEPT_FILES = ("modules.json", "*_config.json", "config_*.json", "special_tokens_map.json", "*/*")


class Metadata:
    def __init__(self, folder: ModelFolder, engine: Engine) -> None:
        self._path, self._values = folder.path, folder.values
        self._tokenizer = Tokenizer.find(folder.path)
        self.recipe = SentenceRecipe(folder.path, folder.config.hidden_size, engine)
        with naming(path := folder.path / "tokenizer_config.json"):
            self.max_length = int(optional_json(path).get("model_max_length") or 0)
        with naming(folder.path / "config.json"):
            names = {int(i): str(name) for i, name in (folder.values.get("id2label") or {}).items()}
            self.labels = [names.get(i, f"LABEL_{i}") for i in range(folder.config.num_labels or 2)]
            self._rerank_function = (
                self.recipe.score_function
                or (folder.values.get("sentence_transformers") or {}).get("activation_fn")
                or folder.values.get("sbert_ce_default_activation_function")
            )
        kept = [name for name in side_files(folder.path) if any(map(name.match, _KEPT_FILES))]
        self._files = {name: (folder.path / name).read_bytes() for name in kept}

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise FileNotFoundError(
                f"{self._path} has no tokenizer: save one beside the model, or call the encoder "
                "with token ids"
            )
        return self._tokenizer

    def label_function(self) -> Callable[[Floats], Floats]:
        """What turns logits into the scores of labels."""
        if len(self.labels) == 1 and self._rerank_function:
            return self.rerank_function()
        problem = self._values.get("problem_type")
        if problem == "regression":
            return scores.identity
        is_exclusive = len(self.labels) > 1 and problem != "multi_label_classification"
        return scores.softmax if is_exclusive else scores.sigmoid

    def rerank_function(self) -> Callable[[Floats], Floats]:
        if len(self.labels) > 2:
            raise ValueError(
                f"this model has {len(self.labels)} labels, and rerank needs one score: give "
                "classify the pairs (query, document)"
            )
        if len(self.labels) == 2:
            return scores.softmax
        return scores.named_function(self._rerank_function or "torch.nn.Sigmoid")

    def write(self, folder: Path, options: dict[str, Any]) -> None:
        """`options` are those of `from_pretrained` that the folder is to remember."""
        if self.recipe.unsupported:
            warnings.warn(f"the saved model cannot embed: {self.recipe.unsupported}", stacklevel=3)
        values = {
            name: value for name, value in self._values.items() if name != "quantization_config"
        }
        values[OPTIONS_KEY] = options
        files = self._files | {Path("config.json"): json.dumps(values, indent=2).encode()}
        if self._tokenizer:
            files[Path("tokenizer.json")] = self._tokenizer.to_json().encode()
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
