"""Choosing the layers that get an adapter."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import nn

from bitlean.convert.sites import sites_of
from bitlean.lora.peft_import import import_peft
from bitlean.nn.quantized_weight import QuantizedWeight

if TYPE_CHECKING:
    from peft import LoraConfig

_CANDIDATES_SHOWN = 40
_STARTS_THAT_EDIT_THE_BASE = ("pissa", "olora", "loftq", "corda", "lora_ga", "astra")


def get_loraconfig(
    transformer: nn.Module,
    rank: int = 128,
    alpha: float = 128,
    init_lora_weights: bool | str = "gaussian",
    *,
    include: str | Iterable[str] = "blocks",
    exclude: str | Iterable[str] = ("face", "modulation"),
) -> "LoraConfig":
    """Return a `peft.LoraConfig` for the model's linear layers, quantized or not.

    A layer is chosen if its name contains any of the words in `include`, and none in `exclude`.
    """
    if isinstance(rank, bool) or not isinstance(rank, int) or rank < 1:
        raise ValueError(f"rank must be a whole number above 0, not {rank!r}")
    wanted, unwanted = _words(include, "include"), _words(exclude, "exclude")
    layers = {s.label: s for s in sites_of(transformer) if s.is_linear and s.name == "weight"}
    if any(".lora_A." in name for name in layers):
        raise ValueError("the model has an adapter already: make the config before get_peft_model")
    targets = [
        name
        for name in layers
        if any(word in name for word in wanted) and not any(word in name for word in unwanted)
    ]
    if not targets:
        raise ValueError(
            f"no linear layer has any of {wanted} in its name and none of {unwanted}: choose other "
            f"words with include= and exclude=. The candidates are {_candidates(layers)}"
        )
    edits_base = str(init_lora_weights).lower().startswith(_STARTS_THAT_EDIT_THE_BASE)
    if edits_base and any(isinstance(layers[name].weight, QuantizedWeight) for name in targets):
        raise ValueError(
            f"{init_lora_weights} rewrites the base weights, and these are quantized: choose "
            'init_lora_weights="gaussian", or quantize after get_peft_model'
        )
    # PEFT takes a name for a suffix, so "blocks.0.q" would also fit "face.blocks.0.q".
    suffixes, names = tuple(f".{t}" for t in targets), dict(transformer.named_modules()).keys()
    look_alikes = [name for name in names - set(targets) if name.endswith(suffixes)]
    config: LoraConfig = import_peft().LoraConfig(
        r=rank,
        lora_alpha=alpha,
        init_lora_weights=init_lora_weights,
        target_modules=targets,
        exclude_modules="|".join(map(re.escape, sorted(look_alikes))) or None,
        fan_in_fan_out=all(layers[name].transposed for name in targets),
    )
    return config


def _words(words: str | Iterable[str] | None, argument: str) -> list[str]:
    listed = [words] if isinstance(words, str) else list(words or ())
    if not all(isinstance(word, str) for word in listed):
        raise TypeError(f"{argument} takes a word or a list of words, not {words!r}")
    return listed


def _candidates(names: Iterable[str]) -> str:
    """Names that differ only in their first number are listed once."""
    names = list(names)
    patterns = [re.sub(r"(?<![^.])\d+(?=\.)", "*", name, count=1) for name in names]
    counts = Counter(patterns)
    shown = list(
        {p: p if counts[p] > 1 else n for p, n in zip(patterns, names, strict=True)}.values()
    )
    more = f" and {len(shown) - _CANDIDATES_SHOWN} more" if shown[_CANDIDATES_SHOWN:] else ""
    return ", ".join(shown[:_CANDIDATES_SHOWN]) + more or "none: the model has no linear layer"
