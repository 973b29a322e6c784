"""bitlean inside diffusers. Importing this lets `from_pretrained` read its checkpoints."""

from typing import Any

import torch
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor, nn

from bitlean.convert.files import Checkpoint
from bitlean.convert.hosts import METHOD, update_config
from bitlean.convert.quantization import dequantize, install, quantize_weight
from bitlean.convert.selection import Plan
from bitlean.convert.sites import Site, tied_sites
from bitlean.formats.stored_keys import companions, quantized_keys
from bitlean.integrations.transformers.config import BitleanConfig, check_one_device
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.nn.weight_state import with_threshold

__all__ = ["BitleanConfig"]


class _Quantizer(DiffusersQuantizer):
    """The model is built in float, on the meta device, and its weights arrive one by one."""

    quantization_config: Any
    use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._forget()

    def _forget(self) -> None:
        self._stored: dict[str, QuantizedWeight] = {}
        self._parts: set[str] = set()
        self._sites: dict[str, list[Site]] = {}
        self._plan = Plan([], [])
        self._in_float32: set[str] = set()

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        check_one_device(device_map)

    def maybe_update_loaded_keys(
        self, loaded_keys: list[str], checkpoint_files: list[str]
    ) -> list[str]:
        """The files decide, whatever the config says. A weight's parts may lie in two shards."""
        if keys := quantized_keys(loaded_keys):
            if not all(str(path).endswith(".safetensors") for path in checkpoint_files):
                raise ValueError("quantized weights load only from safetensors: save them so")
            tensors = Checkpoint(checkpoint_files).tensors
            self._stored = {k: t for k, t in tensors.items() if isinstance(t, QuantizedWeight)}
            self._parts = {part for key in keys for part in companions(key)}
        self.pre_quantized = bool(keys)
        return [key for key in loaded_keys if key not in self._parts]

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in state_dict.items() if key not in self._parts}

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._in_float32 = set(options.get("keep_in_fp32_modules") or ())
        if self.pre_quantized:
            groups = [sites for sites in tied_sites(model) if sites[0].key in self._stored]
        else:
            self._plan = self.quantization_config.selection().plan(model)
            groups = self._plan.chosen
        self._sites = {site.key: sites for sites in groups for site in sites}

    def check_if_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, *args: Any, **kwargs: Any
    ) -> bool:
        return param_name in self._sites

    def create_quantized_param(
        self, model: nn.Module, value: Tensor, key: str, device: Any, *args: Any, **options: Any
    ) -> Any:
        config, sites = self.quantization_config, self._sites[key]
        if (stored := self._stored.get(key)) is None:
            weight = quantize_weight(sites[0], value.to(device), config.scheme)
        elif stored.shape != sites[0].weight.shape:
            raise ValueError(
                f"{key} is {tuple(stored.shape)} in the checkpoint and "
                f"{tuple(sites[0].weight.shape)} in the model: check its config.json"
            )
        else:
            dtype = options.get("dtype") or sites[0].weight.dtype
            dtype = dtype if self._in_float32.isdisjoint(key.split(".")) else torch.float32
            weight = stored.with_tensors(lambda t: t.to(device, copy=True)).like(dtype=dtype)
        install(sites, with_threshold(weight, weight.threshold or config.threshold).as_parameter())

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self._plan.note_reasons()
        model.hf_quantizer = self
        model.is_quantized = False  # or diffusers would refuse casts, which change only a label
        update_config(model)
        self._forget()  # the model keeps this object
        return model

    def dequantize(self, model: Any) -> Any:
        return dequantize(model)

    def get_cuda_warm_up_factor(self) -> int:
        return 8

    @property
    def supports_parallel_loading(self) -> bool:
        return False

    @property
    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


auto.AUTO_QUANTIZER_MAPPING[METHOD] = _Quantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = BitleanConfig
