"""What a sentence-transformers folder says about making a vector, or a cross-encoder's score."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bitlean.backends.encoder import POOLINGS, Engine, Floats
from bitlean.convert.files import Checkpoint, optional_json, read_json, weight_files
from bitlean.encoder.folders import naming
from bitlean.encoder.scores import named_function

Step = Callable[[Floats], Floats]

_OLD_POOLING_FLAGS = dict(
    zip(
        (
            "cls_token",
            "max_tokens",
            "mean_tokens",
            "mean_sqrt_len_tokens",
            "weightedmean_tokens",
            "lasttoken",
        ),
        POOLINGS,
        strict=True,
    )
)


class SentenceRecipe:
    """Mean pooling and nothing else, for a folder without modules.json."""

    def __init__(self, folder: Path, hidden: int, engine: Engine) -> None:
        self.poolings: tuple[str, ...] = ("mean",)
        self.pools_prompt = True
        self.width = hidden
        self.steps: list[Step] = []
        self.unsupported: str | None = None  # it stops only `embed`

        with naming(path := folder / "sentence_bert_config.json"):
            settings = optional_json(path)
            self.max_length = int(settings.get("max_seq_length") or 0)
            self.lower_case = bool(settings.get("do_lower_case"))
        with naming(path := folder / "config_sentence_transformers.json"):
            settings = optional_json(path)
            self.prompts = {
                name: text or "" for name, text in (settings.get("prompts") or {}).items()
            }
            default = settings.get("default_prompt_name")
            self.default_prompt = "" + self.prompts[default] if default else ""
            self.score_function: str | None = settings.get("activation_fn")
            kept_width = max(int(settings.get("truncate_dim") or 0), 0)
        if (path := folder / "modules.json").is_file():
            with naming(path):
                for module in read_json(path, list):
                    self._add(module["type"].rpartition(".")[2], folder, module["path"], engine)
        if 0 < kept_width < self.width:
            self.width = kept_width
            self.steps.append(lambda rows: rows[:, :kept_width])

    def _add(self, kind: str, folder: Path, name: str, engine: Engine) -> None:
        if Path(name).name != name or name == "..":
            raise ValueError(f"the module path {name!r} is not a plain subfolder")
        path = folder / name / "config.json"
        try:
            if kind == "Pooling":
                with naming(path):
                    self._add_pooling(read_json(path))
            elif kind == "Dense":
                with naming(path):
                    self._add_dense(
                        read_json(path), Checkpoint(weight_files(path.parent)).tensors, engine
                    )
            elif kind == "Normalize":
                self.steps.append(_normalized)
            elif kind != "Transformer":
                self.unsupported = f"its modules.json has a {kind} module, which bitlean lacks"
        except (FileNotFoundError, NotImplementedError) as error:
            self.unsupported = str(error)

    def _add_pooling(self, config: dict[str, Any]) -> None:
        old = [
            mode for flag, mode in _OLD_POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")
        ]
        modes = config.get("pooling_mode") or old or ["mean"]
        self.poolings = (modes,) if isinstance(modes, str) else tuple(modes)
        if unknown := [mode for mode in self.poolings if mode not in POOLINGS]:
            raise NotImplementedError(f"it pools by {unknown[0]!r}, which bitlean lacks")
        self.pools_prompt = bool(config.get("include_prompt", True))
        self.width *= len(self.poolings)

    def _add_dense(
        self, config: dict[str, Any], tensors: dict[str, Tensor], engine: Engine
    ) -> None:
        if config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
            raise NotImplementedError("its Dense module works on tokens, which bitlean's cannot")
        shape = (int(config["out_features"]), self.width)
        wanted: dict[str, tuple[int, ...]] = {"linear.weight": shape}
        if config.get("bias", True):
            wanted["linear.bias"] = shape[:1]
        if (has_residual := config.get("use_residual")) and shape[0] != shape[1]:
            wanted["residual.weight"] = shape
        if {name: tuple(tensor.shape) for name, tensor in tensors.items()} != wanted or not shape[
            0
        ]:
            raise ValueError(f"the weights beside it should be {wanted}")

        linear = engine.float_layer(tensors["linear.weight"], tensors.get("linear.bias"))
        activate = named_function(config.get("activation_function") or "torch.nn.Tanh")
        residual: Step = np.asarray
        if "residual.weight" in tensors:
            residual = engine.float_layer(tensors["residual.weight"], None)
        if has_residual:
            self.steps.append(lambda rows: activate(linear(rows)) + residual(rows))
        else:
            self.steps.append(lambda rows: activate(linear(rows)))
        self.width = shape[0]

    def prompt(self, name: str | None, text: str | None) -> str:
        if name is not None and text is not None:
            raise ValueError("give prompt or prompt_name, not both")
        if name is not None and name not in self.prompts:
            known = ", ".join(map(repr, self.prompts)) or "none"
            raise ValueError(
                f"this model has no prompt called {name!r} (it has {known}): give its text as "
                "prompt"
            )
        return (
            text
            if text is not None
            else self.default_prompt
            if name is None
            else self.prompts[name]
        )


def _normalized(rows: Floats) -> Floats:
    norms = np.sqrt(np.square(rows, dtype=np.float64).sum(axis=1, keepdims=True))
    return np.asarray(rows / np.maximum(norms, 1e-12), np.float32)
