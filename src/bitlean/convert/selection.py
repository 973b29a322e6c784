"""Which of a model's weights to quantize, and why not the others."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from bitlean.convert.sites import Site, sites_of, tied_sites
from bitlean.formats.layouts import MAX_SIDE
from bitlean.models.patterns import name_matches
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.ops.linear import FLOAT_DTYPES

_ADAPTER_PATTERNS = ("lora_*", "modules_to_save")
_REASONS = "_bitlean_reasons"


class Plan(NamedTuple):
    chosen: list[list[Site]]  # each list shares a weight
    skipped: list[tuple[Site, str]]

    def note_reasons(self) -> None:
        for site, reason in self.skipped:
            site.module.__dict__.setdefault(_REASONS, {})[site.name] = reason
        for site in (site for sites in self.chosen for site in sites):
            site.module.__dict__.get(_REASONS, {}).pop(site.name, None)


def noted_reason(site: Site) -> str | None:
    reasons: dict[str, str] = site.module.__dict__.get(_REASONS, {})
    return reasons.get(site.name)


def forget_reasons(model: nn.Module) -> None:
    for module in model.modules():
        module.__dict__.pop(_REASONS, None)


@dataclass(frozen=True)
class Selection:
    skip: tuple[str, ...] = ()
    embeddings: bool = False
    heads: bool = False
    trainable: bool = False

    def plan(self, model: nn.Module, ties: dict[str, str] | None = None) -> Plan:
        """Raises if `skip` has a name that fits nothing, or if nothing is left to quantize."""
        names = [site.key for site in sites_of(model)]
        names += [name for name, _ in model.named_modules(remove_duplicate=False)]
        for pattern in self.skip:
            if not any(name_matches(name, pattern) for name in names):
                raise ValueError(
                    f"skip has {pattern!r}, which names no module: see model.named_modules()"
                )
        plan, heads = Plan([], []), heads_of(model)
        for sites in tied_sites(model, ties):
            if isinstance(sites[0].weight, QuantizedWeight) or not any(map(is_matrix, sites)):
                continue
            reasons = [self._reason(site, heads) for site in sites]
            if not any(reasons) and len({site.transposed for site in sites}) == 1:
                plan.chosen.append(sites)
                continue
            cause = sites[max(range(len(sites)), key=lambda index: bool(reasons[index]))]
            tied = f"tied to {cause.label}, which stays in float"
            plan.skipped.extend((s, r or tied) for s, r in zip(sites, reasons, strict=True))
        if not plan.chosen:
            examples = "; ".join(f"{site.label}: {reason}" for site, reason in plan.skipped[:3])
            reason = examples or "the model has no linear layer that is still in float"
            if any(isinstance(param, QuantizedWeight) for param in model.parameters()):
                reason += ". A quantized model changes its scheme by way of bitlean.dequantize"
            raise ValueError(f"there is nothing to quantize: {reason}")
        others = [site for site, _ in plan.skipped if not (site.is_linear or site.is_embedding)]
        if _size(others) > _size([sites[0] for sites in plan.chosen]):
            warnings.warn(
                f"most weights stay in float, such as {others[0].label}: bitlean quantizes only "
                "linear layers and embedding tables. bitlean.summary(model) lists them",
                stacklevel=3,
            )
        return plan

    def _reason(self, site: Site, heads: set[nn.Module]) -> str | None:
        weight = site.weight
        if pattern := next((p for p in self.skip if name_matches(site.key, p)), None):
            return f"skip has {pattern!r}"
        if not (site.is_linear or site.is_embedding):
            if ".parametrizations." in f".{site.key}" or isinstance(site.module, nn.Linear):
                return "its weight is computed from other tensors"
            return f"{type(site.module).__name__} is no linear layer or embedding table"
        if type(weight) is not nn.Parameter or weight.dtype not in FLOAT_DTYPES:
            return f"its weight is no plain float parameter, but {type(weight).__name__}"
        if weight.ndim != 2 or not 0 < min(weight.shape) <= max(weight.shape) <= MAX_SIDE:
            return f"its shape is {tuple(weight.shape)}"
        if is_adapter(site):
            return "it belongs to an adapter"
        if site.is_embedding and not self.embeddings:
            return "an embedding table; embeddings=True takes those"
        if site.is_embedding and site.module.max_norm is not None:
            return "max_norm rewrites its rows"
        if site.module in heads and not self.heads:
            return "an output head; heads=True takes those"
        if self.trainable and not site.can_change_class:
            return f"only nn.Linear trains in int8, not {type(site.module).__name__}"
        return None


def _size(sites: list[Site]) -> int:
    return sum(site.weight.numel() for site in sites if not nn.parameter.is_lazy(site.weight))


def is_adapter(site: Site) -> bool:
    return any(name_matches(site.key, pattern) for pattern in _ADAPTER_PATTERNS)


def is_matrix(site: Site) -> bool:
    """Worth a line in a report: not a bias or a norm."""
    return site.is_linear or (not nn.parameter.is_lazy(site.weight) and site.weight.ndim > 1)


def heads_of(model: nn.Module) -> set[nn.Module]:
    """What a transformers model has on top of its base model."""
    heads: set[nn.Module] = set()
    module: Any
    for module in model.modules():
        if hasattr(type(module), "base_model_prefix"):
            heads |= set(module.modules()) - set(module.base_model.modules())
            if isinstance(output := module.get_output_embeddings(), nn.Module):
                heads.add(output)
            for name in ("classifier", "classification_head", "score", "qa_outputs"):
                if head := module._modules.get(name):
                    heads.update(head.modules())
    return heads
