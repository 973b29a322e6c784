"""A PEFT adapter, merged into each weight as that is read."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from bitlean.convert.files import Checkpoint, CheckpointError, LazyCheckpoint
from bitlean.nn.quantized_weight import QuantizedWeight

_OTHER_KINDS = (
    "use_dora",
    "alpha_pattern",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
)
_MERGE_FIRST = "merge it with PEFT and bitlean.lora.merge, and save the model"


def with_adapter(base: Checkpoint, folder: Path, settings: dict[str, Any]) -> Checkpoint:
    other = [name for name in _OTHER_KINDS if settings.get(name)]
    # These start by changing the base.
    other += ["init_lora_weights"] * (
        settings.get("init_lora_weights") not in (None, True, False, "gaussian")
    )
    if other or settings.get("peft_type") != "LORA":
        cause = other[0] if other else settings.get("peft_type")
        raise NotImplementedError(f"{folder} is no plain LoRA adapter ({cause}): {_MERGE_FIRST}")
    if not (path := folder / "adapter_model.safetensors").is_file():
        raise FileNotFoundError(f"{folder} has no {path.name}, and pickled weights are not read")
    saved = Checkpoint([path]).tensors
    own = {
        key.removeprefix("base_model.model.").replace(".base_layer", ""): saved[key]
        for key in saved
    }
    alpha, power = float(settings["lora_alpha"]), 0.5 if settings.get("use_rslora") else 1

    def merged(key: str, down: Tensor, up: Tensor, whole: Tensor | None) -> Tensor:
        weight = base.tensors[key] if whole is None else whole
        weight = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
        if down.ndim != 2 or (up.shape, down.shape[1:]) != (
            (len(weight), len(down)),
            weight.shape[1:],
        ):
            raise CheckpointError(
                f"{path} does not fit the {key} of its base: check the base's name"
            )
        return weight.float().addmm(up.float(), down.float(), alpha=alpha / len(down) ** power)

    readers: dict[str, Any] = {}
    for key in base.tensors:
        factors = [f"{key.removesuffix('.weight')}.lora_{name}.weight" for name in "AB"]
        whole = own.pop(key, None)
        if all(name in own for name in factors):
            readers[key] = partial(merged, key, own.pop(factors[0]), own.pop(factors[1]), whole)
        else:
            readers[key] = partial(base.tensors.__getitem__, key) if whole is None else whole.detach
    if (head := own.pop("lm_head.weight", None)) is not None:
        readers["lm_head.weight"] = head.detach
    if own:
        raise NotImplementedError(
            f"the base of {folder} has no place for {min(own)}: {_MERGE_FIRST}"
        )
    return LazyCheckpoint(readers, path, is_quantized=False)
