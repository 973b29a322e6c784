"""What `from_pretrained` calls to quantize a model as it loads, or to load a quantized one."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from bitlean.convert.files import Checkpoint
from bitlean.convert.hosts import METHOD, update_config
from bitlean.convert.quantization import dequantize, install, quantize_weight
from bitlean.convert.selection import Plan
from bitlean.convert.sites import Site, sites_of, tied_sites
from bitlean.formats.stored_keys import companions
from bitlean.integrations.transformers.config import BitleanConfig, check_one_device
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.nn.weight_state import from_tensors, with_threshold
from bitlean.numerics.nibble_weights import TABLES


@register_quantizer(METHOD)
class BitleanQuantizer(HfQuantizer):
    """The model is built in float, on the meta device, and its weights arrive quantized."""

    quantization_config: BitleanConfig

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._plan = Plan([], [])
        self._sites: dict[str, Site] = {}
        self._chosen: set[str] = set()
        self._stored_names: set[str] = set()
        self._element_sizes: dict[str, float] = {}
        self._own_dtypes: dict[str, torch.dtype] = {}

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        check_one_device(device_map)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """For device_map="auto"."""
        return self._element_sizes.get(param_name, param.element_size())

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._sites = {site.key: site for site in sites_of(model)}
        # transformers reports damage without the file's name, or not at all.
        files = [str(path) for path in kwargs.get("checkpoint_files") or ()]
        checkpoint = Checkpoint(path for path in files if path.endswith(".safetensors"))
        # Some models keep a few layers in float32, such as T5 in float16.
        for pattern, dtype in model._get_dtype_plan(model.dtype).items():
            matches = re.compile(pattern.replace("*", ".*")).search
            self._own_dtypes |= dict.fromkeys(filter(matches, self._sites), dtype)
        if self.pre_quantized:
            self._element_sizes = {
                key: tensor.stored_bytes / tensor.numel()
                for key, tensor in checkpoint.tensors.items()
                if isinstance(tensor, QuantizedWeight)
            }
            self._stored_names = {"weight"} | {
                key.rpartition(".")[2] for key in self._element_sizes
            }
        else:
            self._plan = self.quantization_config.selection().plan(
                model, model.all_tied_weights_keys
            )
            self._chosen = {site.key for sites in self._plan.chosen for site in sites}
            sizes = {"int4": 0.57, **dict.fromkeys(TABLES, 0.54)}
            size = sizes.get(self.quantization_config.scheme, 1.03)
            self._element_sizes = dict.fromkeys(self._chosen, size)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._chosen

    def get_quantize_ops(self) -> ConversionOps:
        return _Step(self, self._quantize)

    def _quantize(self, tensors: dict[str, Tensor], _: str) -> dict[str, Tensor]:
        config, results = self.quantization_config, dict(tensors)
        for key in self._chosen.intersection(tensors):
            site = self._sites[key]
            if tensors[key].shape != site.weight.shape:
                raise ValueError(
                    f"{key} is {tuple(tensors[key].shape)} in the checkpoint and "
                    f"{tuple(site.weight.shape)} in the model: add its layer to skip"
                )
            weight = quantize_weight(site, tensors[key], config.scheme)
            results[key] = with_threshold(weight, config.threshold).as_parameter()
        return results

    def get_weight_conversions(self) -> list[WeightConverter]:
        return [
            WeightConverter(
                [_as_pattern(key) for key in (name, *companions(name))],
                name,
                [_Step(self, self._assemble)],
            )
            for name in sorted(self._stored_names)
        ]

    def _assemble(self, by_pattern: dict[str, Tensor], key: str) -> dict[str, Tensor]:
        site = self._sites[key]
        dtype = self._own_dtypes.get(key, site.weight.dtype)
        names = (site.name, *companions(site.name))
        tensors = {n: by_pattern[_as_pattern(n)] for n in names if _as_pattern(n) in by_pattern}
        if list(tensors) == [site.name]:
            if site.weight.is_floating_point() and not tensors[site.name].is_floating_point():
                raise ValueError(f"{key} has codes, and no scales: fetch the checkpoint again")
            return {key: tensors[site.name].to(dtype)}
        weight = from_tensors(tensors, site.name, dtype, site.transposed)
        threshold = weight.threshold or self.quantization_config.threshold
        return {key: with_threshold(weight, threshold).as_parameter()}

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for sites in tied_sites(model):
            if isinstance(sites[0].weight, QuantizedWeight):
                install(sites, sites[0].weight)
            elif sites[0].key in self._chosen:
                self._plan.skipped.extend((site, "the checkpoint lacks it") for site in sites)
        if self._chosen and not any(isinstance(p, QuantizedWeight) for p in model.parameters()):
            raise ValueError(
                "the checkpoint has none of this model's linear layers: check its class"
            )
        Plan([], self._plan.skipped).note_reasons()
        update_config(model)
        self._plan, self._sites = Plan([], []), {}  # the model keeps this object
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        return dequantize(model).to(dtype)

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_qat_trainable(self) -> bool:
        """Lets Trainer train what is in float, such as a new head, without an adapter."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _as_pattern(name: str) -> str:
    return rf"(?<!\w){re.escape(name)}$"


class _Step(ConversionOps):
    def __init__(self, quantizer: HfQuantizer, function: Any) -> None:
        self.hf_quantizer = quantizer  # tells transformers not to cast the scales
        self._function = function

    def __deepcopy__(self, memo: Any) -> "_Step":
        return self  # transformers copies a converter for each weight, and this refers to the model

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        tensors = {k: v[0] if isinstance(v, list) else v for k, v in input_dict.items()}
        return self._function(tensors, kwargs["full_layer_name"])
