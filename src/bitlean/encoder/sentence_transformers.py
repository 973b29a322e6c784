"""The modules that follow a sentence-transformers folder's Transformer, to a vector or a score."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bitlean.checkpoints.decoding import as_array
from bitlean.checkpoints.tensors import read_safetensors, weight_files
from bitlean.encoder.scores import Function, identity, named_function, normalized
from bitlean.engine.choice import DenseLayer
from bitlean.engine.head import layer_norm
from bitlean.engine.interface import POOLINGS
from bitlean.errors import naming
from bitlean.files.json_files import optional_json, read_json
from bitlean.formats.floats import Array, Floats

# The names by which modules hand their results on.
VECTOR, SCORES, _TOKENS = "sentence_embedding", "scores", "token_embeddings"

_OLD_POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class Step(NamedTuple):
    input: str
    output: str
    function: Function


class Splade(NamedTuple):
    sums: bool = False  # over tokens, in place of their maximum
    logarithms: int = 1


@dataclass(frozen=True)
class _Dense:
    linear: Function
    activate: Function
    residual: Function | None

    def __call__(self, rows: Floats) -> Floats:
        result = self.activate(self.linear(rows))
        return result + self.residual(rows) if self.residual else result


def run_steps(steps: list[Step], rows: Floats) -> Floats:
    for step in steps:
        rows = step.function(rows)
    return rows


class SentenceRecipe:
    """`widths` are those of what the model itself gives: a vector, and a classifier's scores."""

    def __init__(
        self, folder: Path, widths: dict[str, int], pooling: str, threads: int | None = None
    ) -> None:
        self.widths, self._threads = widths, threads
        self.poolings: tuple[str, ...] = (pooling,)
        self.pools_prompt = True
        self.steps: list[Step] = []
        self.splade: Splade | None = None
        self.answer_tokens: list[int] = []  # the logit of the first, less that of any second
        self.unsupported: str | None = None  # a module that cannot run
        self.refused: list[str] = []  # settings that are not followed
        self.is_pooled = False

        with naming(path := folder / "config_sentence_transformers.json"):
            settings = optional_json(path)
            saved = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
            self.prompts = saved | {n: "" for n in ("query", "document") if n not in saved}
            default = settings.get("default_prompt_name")
            self.default_prompt = "" + self.prompts[default] if default else ""
            self.score_function: str | None = settings.get("activation_fn")
            self.similarity: str = settings.get("similarity_fn_name") or "cosine"
            self.kept_width = max(int(settings.get("truncate_dim") or 0), 0)
            self.most_active = max(int(settings.get("max_active_dims") or 0), 0)
        self.has_modules = (path := folder / "modules.json").is_file()
        if self.has_modules:
            with naming(path):
                for module in read_json(path, list):
                    self._add(module["type"], folder, module["path"])

    def _add(self, class_path: str, folder: Path, name: str) -> None:
        if class_path.endswith(".StaticEmbedding") and name == ".":  # model2vec's table
            return
        if Path(name).name != name or name == "..":
            raise ValueError(f"the module path {name!r} is not a plain subfolder")
        kind, path = class_path.rpartition(".")[2], folder / name / "config.json"
        if not class_path.startswith("sentence_transformers."):
            self.refused.append(f"the module {class_path}, which is code of the model's own")
        if kind in ("Transformer", "MLMTransformer", "Dropout") or self.unsupported:
            return
        try:
            with naming(path):
                if kind == "Pooling":
                    self._add_pooling(read_json(path))
                elif kind == "SpladePooling":
                    self._add_splade(optional_json(path))
                elif kind == "LogitScore":
                    self._add_logit_score(read_json(path))
                elif kind == "Normalize":
                    self._add_step(kind, optional_json(path) if name else {}, {})
                elif kind in ("Dense", "LayerNorm"):
                    stored = read_safetensors(weight_files(path.parent)).items()
                    tensors = {key: as_array(tensor.read()) for key, tensor in stored}
                    self._add_step(kind, read_json(path), tensors)
                else:
                    self.unsupported = f"its modules.json has a {kind} module, which bitlean lacks"
        except (FileNotFoundError, NotImplementedError) as error:
            self.unsupported = str(error)

    def normalize_last(self) -> None:
        if not any(step.function is normalized for step in self.steps):
            self._add_step("Normalize", {}, {})

    def _add_pooling(self, config: dict[str, Any]) -> None:
        if self.is_pooled:
            raise NotImplementedError("its modules.json pools twice, which bitlean cannot")
        old = [
            mode for flag, mode in _OLD_POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")
        ]
        modes = config.get("pooling_mode") or old or ["mean"]
        self.poolings = (modes,) if isinstance(modes, str) else tuple(modes)
        if unknown := [mode for mode in self.poolings if mode not in POOLINGS]:
            raise NotImplementedError(f"it pools by {unknown[0]!r}, which bitlean lacks")
        self.pools_prompt, self.is_pooled = bool(config.get("include_prompt", True)), True
        self.widths[VECTOR] *= len(self.poolings)

    def _add_splade(self, config: dict[str, Any]) -> None:
        strategy = config.get("pooling_strategy", "max")
        activation = config.get("activation_function", "relu")
        if strategy not in ("max", "sum") or activation not in ("relu", "log1p_relu"):
            raise NotImplementedError(f"bitlean lacks SpladePooling by {strategy} of {activation}")
        self.splade = Splade(strategy == "sum", 2 if activation == "log1p_relu" else 1)

    def _add_logit_score(self, config: dict[str, Any]) -> None:
        if (name := config.get("module_input_name", "causal_logits")) != "causal_logits":
            raise NotImplementedError(f"bitlean lacks LogitScore with module_input_name={name!r}")
        tokens = (config["true_token_id"], config.get("false_token_id"))
        self.answer_tokens = [int(token) for token in tokens if token is not None]
        self.widths[SCORES] = 1

    def _add_step(self, kind: str, config: dict[str, Any], tensors: dict[str, Array]) -> None:
        input = config.get("module_input_name") or VECTOR
        output = config.get("module_output_name") or input
        if self.splade:
            raise NotImplementedError(f"bitlean lacks a {kind} module after SpladePooling")
        if input not in self.widths:
            if kind != "Normalize":
                raise NotImplementedError(
                    f"its {kind} module has module_input_name={input!r}, and bitlean's works only "
                    "on a text's vector or scores"
                )
            if input == _TOKENS and not self.is_pooled:
                self.refused.append(f"Normalize with module_input_name={input!r}")
            return  # it changes nothing that is read later
        function, width = normalized, self.widths[input]
        if kind == "Dense":
            function, width = (
                _dense(config, tensors, width, self._threads),
                int(config["out_features"]),
            )
        elif kind == "LayerNorm":
            _check_shapes(tensors, {"norm.weight": (width,), "norm.bias": (width,)})
            gain, bias = (tensors[f"norm.{name}"].astype(np.float32) for name in ("weight", "bias"))
            function = partial(layer_norm, gain, bias, 1e-5)
        self.steps.append(Step(input, output, function))
        self.widths[output] = width

    def steps_to(self, result: str) -> list[Step]:
        """The chain of those on which it depends, each of which reads the one before."""
        needed, steps = result, []
        for step in reversed(self.steps):
            if step.output == needed:
                needed = step.input
                steps.append(step)
        return steps[::-1]

    def prompt(self, name: str | None, text: str | None) -> str:
        if name is None:
            return self.default_prompt if text is None else text
        if text is not None:
            raise ValueError("give prompt or prompt_name, not both")
        if name not in self.prompts:
            raise ValueError(
                f"this model has no prompt called {name!r} (it has "
                f"{', '.join(map(repr, self.prompts))}): give its text as prompt"
            )
        return self.prompts[name]


def _dense(
    config: dict[str, Any], tensors: dict[str, Array], width: int, threads: int | None
) -> Function:
    shape = (int(config["out_features"]), width)
    wanted: dict[str, tuple[int, ...]] = {"linear.weight": shape}
    if config.get("bias", True):
        wanted["linear.bias"] = shape[:1]
    residual: Function | None = identity if config.get("use_residual") else None
    if residual and shape[0] != shape[1]:
        wanted["residual.weight"] = shape
    _check_shapes(tensors, wanted)
    if "residual.weight" in tensors:
        residual = DenseLayer(tensors["residual.weight"], None, threads=threads)
    linear = DenseLayer(tensors["linear.weight"], tensors.get("linear.bias"), threads=threads)
    activate = named_function(config.get("activation_function") or "torch.nn.Tanh")
    return _Dense(linear, activate, residual)


def _check_shapes(tensors: dict[str, Array], wanted: dict[str, tuple[int, ...]]) -> None:
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    if shapes != wanted or not all(shape[0] for shape in shapes.values()):
        raise ValueError(f"the weights beside it should be {wanted}")
