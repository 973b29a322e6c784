"""A language model of transformers, filled from a Source a tensor at a time.

Quantized weights keep their values, and no more than one tensor is ever in float beside them.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bitlean.backends.arrays import to_tensor
from bitlean.checkpoints.decoding import as_array
from bitlean.checkpoints.opening import open_decoder
from bitlean.checkpoints.source import Source
from bitlean.checkpoints.tensors import LazyTensor
from bitlean.convert.hosts import update_config
from bitlean.convert.quantization import quantize_weight
from bitlean.convert.sites import Site, sites_of
from bitlean.errors import UserError
from bitlean.formats.quantized import Quantized
from bitlean.models.layout import block_modules, entries_of, modules_of
from bitlean.models.sublayers import Experts
from bitlean.native.allocator import release_freed_memory
from bitlean.nn.experts import FrozenExperts
from bitlean.nn.quantized_weight import QuantizedWeight, frozen_weight
from bitlean.text.template import rendered
from bitlean.text.tokenization import Tokenization

Configure = Callable[[Any], None] | None

_LARGE_TABLE = 2**27  # weights. In float32, such a table of words rivals all the rounded blocks.


def model_from(
    source: Source, config: Any, configure: Configure, quant: str | None, tokens: int = 0
) -> Any:
    """`config` is transformers' own. `quant` rounds linear layers and experts.

    It also brings large tables to 8 bits, unless they must grow to hold so many `tokens`.
    """
    import transformers
    from accelerate import init_empty_weights

    release_freed_memory()  # such as an earlier model's
    vars(config).pop("quantization_config", None)
    config.tie_word_embeddings = not source.pieces(entries_of(source.spec)[-1])
    if configure:
        configure(config)
    with init_empty_weights(include_buffers=False):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for index in range(len(source.spec.blocks)):
        _freeze_experts(model, source, index, quant)
    tensors, modules = source.in_transformers(), modules_of(source.spec)
    linears = {f"model.{name}" for m in modules if m.role == "linear" for name in m.sources[0]}
    for site in sites_of(model):
        if site.key not in tensors:  # a tied head
            site.install(model.get_input_embeddings().weight)
        elif site.label in linears:
            weight = _linear_weight(site, tensors[site.key], quant)
            site.install(nn.Parameter(weight, not isinstance(weight, QuantizedWeight)))
        elif quant and tokens <= source.spec.vocabulary and _is_large_table(site):
            table = quantize_weight(site, _floats(tensors[site.key]), "int8-weight")
            site.install(table.as_parameter())
        else:
            site.install(nn.Parameter(_floats(tensors[site.key])))
    for key, buffer in model.named_buffers():
        if key in tensors:
            buffer.copy_(_floats(tensors[key]))
    if quant:
        update_config(model)
    release_freed_memory()
    return model.eval()


def _is_large_table(site: Site) -> bool:
    return (site.is_embedding or site.label == "lm_head") and site.weight.numel() >= _LARGE_TABLE


def _floats(tensor: LazyTensor) -> Tensor:
    return to_tensor(as_array(tensor.read())).to(torch.float32, copy=True)


def _linear_weight(site: Site, tensor: LazyTensor, quant: str | None) -> Tensor:
    if tensor.is_quantized and isinstance(matrix := tensor.read(), Quantized):
        return frozen_weight(matrix)
    return quantize_weight(site, _floats(tensor), quant) if quant else _floats(tensor)


def _freeze_experts(model: Any, source: Source, index: int, quant: str | None) -> None:
    """If the block has any, and they are to be quantized or are so already."""
    if not isinstance(experts := source.spec.blocks[index].sublayers[1], Experts):
        return
    modules = [module for module in block_modules(source.spec, index) if module.role == "experts"]
    stored = {entry: source.pieces(entry)[0] for module in modules for entry in module.entries()}
    if not (quant or any(tensor.is_quantized for tensor in stored.values())):
        return
    path = modules[0].sources[0][0].rpartition(".")[0]
    site = Site(f"model.{path}", model.model.get_submodule(path), "down_proj")
    tensors = {
        entry.name.split(".", 2)[2]: _linear_weight(
            site, tensor, quant if entry.kind == "weight" else None
        )
        for entry, tensor in stored.items()
    }
    model.model.set_submodule(path, FrozenExperts(experts, tensors))


def load_gguf(name: str, head: str, configure: Configure, quant: str | None) -> tuple[Any, Any]:
    """Return the model and its tokenizer."""
    import transformers

    if head != "ForCausalLM":
        raise UserError(f"{name} is a GGUF file, which trains only with --task causal-lm")
    try:
        source = open_decoder(name)
    except NotImplementedError as error:
        raise UserError(str(error)) from None
    backend, special, end_ids, *_ = source.tokenization
    template = _whole_template(source.tokenization)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **special
    )
    ids: dict[str, Any] = {
        f"{role}_id": source.tokenization.id_of(role)
        for role in ("bos_token", "eos_token", "pad_token")
    }
    if quant and source.is_quantized:
        raise quantized_already(name)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(source.config), **ids)
    model = model_from(source, config, configure, quant)
    model.generation_config.eos_token_id = list(end_ids)
    return model, tokenizer


def quantized_already(name: str) -> UserError:
    return UserError(f"{name!r} is quantized already: give --lora RANK, and no --quant")


def _whole_template(tokenization: Tokenization) -> str | None:
    """llama.cpp puts a first token before a chat. In transformers, the template has to."""
    template, special = tokenization.template, tokenization.special
    if not (template and tokenization.chats_get_bos and "bos_token" in special):
        return template
    text = rendered(template, [{"role": "user", "content": "a"}], special, "Use another file")
    return template if text.startswith(special["bos_token"]) else "{{ bos_token }}" + template
