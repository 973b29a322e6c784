"""A GGUF file as a transformers model, whose linear layers keep their blocks' values."""

from collections.abc import Callable
from typing import Any

import torch

from bitlean.convert.sites import sites_of
from bitlean.decoder.sources import open_source
from bitlean.errors import UserError
from bitlean.nn.quantized_weight import QuantizedWeight


def load_gguf(
    name: str, head: str, configure: Callable[[Any], None] | None
) -> tuple[Any, Any, list[str]]:
    """Return the model, its tokenizer, and the weights that start at random."""
    import transformers
    from accelerate import init_empty_weights

    if head != "ForCausalLM":
        raise UserError(f"{name} is a GGUF file, which trains only with --task causal-lm")
    try:
        source = open_source(name)
    except NotImplementedError as error:
        raise UserError(str(error)) from None
    backend, special, end_ids, template = source.tokenization
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **special
    )
    ids: dict[str, Any] = {
        f"{role}_id": source.tokenization.id_of(role)
        for role in ("bos_token", "eos_token", "pad_token")
    }
    config = transformers.AutoConfig.for_model(**source.config, **ids)
    if configure:
        configure(config)
    with init_empty_weights(include_buffers=False):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for site in sites_of(model):
        if site.key not in source.checkpoint.tensors:  # a tied head
            site.install(model.get_input_embeddings().weight)
        elif not isinstance(weight := source.checkpoint.tensors[site.key], QuantizedWeight):
            site.install(torch.nn.Parameter(weight.float()))
        elif site.is_linear:
            site.install(weight.as_parameter())
        else:
            site.install(torch.nn.Parameter(weight.dequantize()))
    model.generation_config.eos_token_id = list(end_ids)
    return model.eval(), tokenizer, []
