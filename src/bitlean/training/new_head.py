"""Starting a new head from a fit on frozen features, in place of random weights."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bitlean.encoder.sentence_transformers import VECTOR, SentenceRecipe
from bitlean.models import spec_of
from bitlean.models.spec import Dense, ModelSpec
from bitlean.training.pretrained import Pretrained

POOLING_KEY = "bitlean_mean_pooling"  # in a config: its last block only takes the tokens' mean
_PASSING_GAIN = 0.5  # at which tanh is nearly straight for a normalized state
_POOLING_GAIN = 8.0  # twice over, so that the mean outweighs the first token's own state
_FIT_ITERATIONS = 60
_DROPOUT_COST = 50  # of a rate of 0.1, by the curvature of the losses, in usual penalties


def family_of(model: Any) -> ModelSpec | None:
    """With the head of its class. None for a model that the engine does not know."""
    try:
        return spec_of(model.config.to_dict() | {"architectures": [type(model).__name__]})
    except (NotImplementedError, ValueError):
        return None


@torch.no_grad()
def pass_features_on(pretrained: Pretrained, resets_pooler: bool) -> None:
    """A head's new hidden layers start as the identity. BERT's pooler serves another task."""
    if not ((spec := family_of(model := pretrained.model)) and spec.head):
        return
    modules = dict(model.base_model.named_modules()) | dict(model.named_modules())
    for step in spec.head.steps[:-1]:
        is_fresh = any(key.endswith(f"{step.name}.weight") for key in pretrained.fresh)
        if isinstance(step, Dense) and (is_fresh or (resets_pooler and "pooler" in step.name)):
            layer = modules[step.name]
            if type(layer.weight) is nn.Parameter:
                nn.init.eye_(layer.weight).mul_(_PASSING_GAIN)
                if layer.bias is not None:  # ReLU and GELU are straight only above 0
                    layer.bias.fill_(0 if step.activation == "tanh" else 1)


@torch.no_grad()
def pool_as_trained(pretrained: Pretrained) -> None:
    """An embedder has learned the mean of its tokens, and a classifier reads the first.

    So that plain transformers still runs the model, the mean comes from one more block: without
    queries and keys it attends to all tokens alike, and it passes their values on as they are.
    """
    model, config = pretrained.model, pretrained.model.config
    recipe = SentenceRecipe(pretrained.folder, {VECTOR: config.hidden_size}, "cls")
    if recipe.poolings != ("mean",) or not (spec := family_of(model)):
        return
    if hasattr(config, "classifier_pooling"):
        config.classifier_pooling = "mean"
        return
    names, is_biased = spec.blocks[-1].names, spec.relative and not spec.relative.is_disentangled
    if "attention_sum" not in names or is_biased or getattr(config, POOLING_KEY, False):
        return
    body, index = model.base_model, len(spec.blocks)
    blocks = _blocks_of(model, spec)
    blocks.append(copy.deepcopy(blocks[-1]))
    for name, paths in names.items():
        for path in [paths] if isinstance(paths, str) else paths:
            module = body.get_submodule(path.format(index))
            module.weight.fill_(0 if name in ("qkv", "out", "up", "down") else 1)
            if module.bias is not None:
                module.bias.zero_()
    for path in (names["qkv"][2], str(names["out"])):
        nn.init.eye_(body.get_submodule(path.format(index)).weight).mul_(_POOLING_GAIN)
    config.num_hidden_layers = index + 1
    setattr(config, POOLING_KEY, True)


def pooling_modules(model: Any) -> list[nn.Module]:
    """Those of that block, if there is one. None may train: its gain would magnify each step."""
    if getattr(model.config, POOLING_KEY, False) and (spec := family_of(model)):
        return list(_blocks_of(model, spec)[-1].modules())
    return []


def drop_pooling(config: Any) -> bool:
    """Before the model is built: after that block, all tokens are alike. Tells if there was one."""
    if had_one := bool(vars(config).pop(POOLING_KEY, False)):
        config.num_hidden_layers -= 1
    return had_one


def _blocks_of(model: Any, spec: ModelSpec) -> Any:
    return model.base_model.get_submodule(str(spec.blocks[0].names["down"]).partition(".{}")[0])


@contextmanager
def giving_features(layer: Any) -> Iterator[None]:
    """Within it, the layer passes its input on. So a model's logits are what that layer reads."""
    weight, bias = layer.weight, layer.bias
    layer.weight, layer.bias = nn.Parameter(torch.eye(weight.shape[1], device=weight.device)), None
    try:
        yield
    finally:
        layer.weight, layer.bias = weight, bias


def fit(layer: Any, features: Tensor, loss_of: Callable[[Tensor], Tensor], penalty: float) -> None:
    """Minimize `loss_of(logits)`, plus `penalty` times the squared weights.

    The penalty holds for features that are centred and have a mean squared length of 1.
    """
    mean = features.mean(0) if layer.bias is not None else features.new_zeros(features.shape[1])
    scale = (features - mean).square().sum(1).mean().sqrt().clamp(min=1e-6)
    inputs = (features - mean) / scale
    # Dropout takes a feature's mean away too, so one that hardly varies must not weigh much.
    penalties = penalty * (1 + _DROPOUT_COST * (features / scale).square().mean(0))
    weight = torch.zeros_like(layer.weight, requires_grad=True)
    bias = weight.new_zeros(len(weight), requires_grad=layer.bias is not None)
    solver = torch.optim.LBFGS(
        [weight, bias], max_iter=_FIT_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        solver.zero_grad()
        loss = loss_of(torch.addmm(bias, inputs, weight.T)) + (penalties * weight.square()).sum()
        loss.backward()
        return loss

    solver.step(objective)
    with torch.no_grad():
        layer.weight.copy_(weight / scale)
        if layer.bias is not None:
            layer.bias.copy_(bias - layer.weight @ mean)
