"""A GGUF file as a transformers model, whose linear layers keep their blocks' values."""

from collections.abc import Callable
from typing import Any

import torch

from bitlean.backends.arrays import to_matrix, to_tensor
from bitlean.checkpoints.decoding import as_array
from bitlean.checkpoints.opening import open_decoder
from bitlean.convert.sites import sites_of
from bitlean.errors import UserError
from bitlean.formats.quantized import Quantized
from bitlean.nn.quantized_weight import QuantizedWeight, unknown_error
from bitlean.text.template import rendered
from bitlean.text.tokenization import Tokenization


def load_gguf(
    name: str, head: str, configure: Callable[[Any], None] | None
) -> tuple[Any, Any, list[str]]:
    """Return the model, its tokenizer, and the weights that start at random."""
    import transformers
    from accelerate import init_empty_weights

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
    config = transformers.AutoConfig.for_model(**source.config, **ids)
    if configure:
        configure(config)
    with init_empty_weights(include_buffers=False):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for site in sites_of(model):
        if site.key not in source.tensors:  # a tied head
            site.install(model.get_input_embeddings().weight)
        elif isinstance(weight := source.tensors[site.key].read(), Quantized) and site.is_linear:
            unknown = unknown_error(torch.device("cpu"))
            site.install(
                QuantizedWeight(to_matrix(weight), torch.float32, False, unknown).as_parameter()
            )
        else:
            site.install(torch.nn.Parameter(to_tensor(as_array(weight)).float()))
    model.generation_config.eos_token_id = list(end_ids)
    return model.eval(), tokenizer, []


def _whole_template(tokenization: Tokenization) -> str | None:
    """llama.cpp puts a first token before a chat. In transformers, the template has to."""
    template, special = tokenization.template, tokenization.special
    if not (template and tokenization.chats_get_bos and "bos_token" in special):
        return template
    text = rendered(template, [{"role": "user", "content": "a"}], special, "Use another file")
    return template if text.startswith(special["bos_token"]) else "{{ bos_token }}" + template
