"""Tiny language models with real kinds of tokenizer, as GGUF can hold them."""

import json

import gguf
import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from bitlean.chat.parser import Parts, TextParser
from bitlean.cli.main import main
from tests.families import LONG_ROPE, random_model

TEXT = "the film was great, so great. A naïve book of 1984 was awful!\n日本語 and the café 🙂 "
SPECIAL = ["<unk>", "<pad>", "<s>", "<|im_end|>", "<|im_start|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# What GGUF can say of each family.
STORABLE = {
    "llama": {},
    "qwen2": {"use_sliding_window": False, "layer_types": None, "tie_word_embeddings": True},
    "qwen3": {},
    "gemma3_text": {"layer_types": None, "num_hidden_layers": 6, "query_pre_attn_scalar": 32},
}
# In whole blocks, and without what GGUF has no key for.
_WHOLE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
_EXPERTS = {"moe_intermediate_size": 32}
_QWEN3_5 = _WHOLE | {"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_GEMMA_4 = _WHOLE | {"head_dim": 32, "global_head_dim": 64}
_HALF_TURNED = {"short_factor": [1.0, 1.1, 1.3, 1.5], "long_factor": [1.2, 2.0, 4.0, 9.0]}
STORABLE |= {
    "granite": _WHOLE,
    "granitemoehybrid dense": _WHOLE | {"shared_intermediate_size": 96},
    "smollm3": _WHOLE,
    "mistral": _WHOLE | {"sliding_window": None},
    "ministral3": _WHOLE | {"head_dim": 32},
    "phi3": _WHOLE | {"rope_parameters": LONG_ROPE | _HALF_TURNED},
    "qwen3_5_text": _QWEN3_5,
    "lfm2": _WHOLE | {"conv_bias": False},
    "qwen3_moe": _WHOLE | _EXPERTS | {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_5_moe_text": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 64},
    "lfm2_moe": _WHOLE | _EXPERTS | {"routed_scaling_factor": 1.0},
    "granitemoe": _WHOLE,
    "granitemoehybrid": _WHOLE | {"shared_intermediate_size": 64},
    "gpt_oss": _WHOLE | {"head_dim": 32, "swiglu_limit": 7.0},
    "gemma4_text": _GEMMA_4 | {"hidden_size_per_layer_input": 32},
    "gemma4_text experts": _GEMMA_4 | _EXPERTS,
    "gemma4_unified_text": _GEMMA_4,
}


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), in_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    options = {"special_tokens": SPECIAL, "initial_alphabet": in_bytes.alphabet()}
    tokenizer.train_from_iterator(
        [TEXT], trainers.BpeTrainer(vocab_size=290, show_progress=False, **options)
    )
    return tokenizer


def sentencepiece():
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(
        [TEXT[:60]], trainers.BpeTrainer(vocab_size=50, show_progress=False)
    )
    learned = json.loads(learner.to_str())["model"]
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    ids, merges = {token: id for id, token in enumerate(tokens)}, [*map(tuple, learned["merges"])]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    return tokenizer


def save_language_model(folder, family="llama", backend=byte_level, template=TEMPLATE, **settings):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend(), bos_token="<s>", eos_token="<|im_end|>", chat_template=template
    )
    model = random_model(family, "ForCausalLM", vocab_size=320, **settings).requires_grad_(False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def divergence(logits, expected):
    ours, theirs = logits.log_softmax(-1), expected.log_softmax(-1)
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def scripted(decoder, ids):
    """The decoder, with a model that writes these tokens in each reply, and then its end token."""

    def prefer(logits, written, prompt):
        logits[[*ids, decoder.generator.end_ids[0]][len(written) - prompt]] += 1000

    decoder.generator.settings.biases[:] = [prefer]
    return decoder


def edit_gguf(path, changes):
    """None takes a key away."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(
        new := path.with_suffix(".new"), reader.fields["general.architecture"].contents()
    )
    keys = {name: field.contents() for name, field in [*reader.fields.items()][4:]} | changes
    for name, value in keys.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for step in ("write_header_to_file", "write_kv_data_to_file", "write_tensors_to_file", "close"):
        getattr(writer, step)()
    return new.replace(path)


def to_gguf(folder, quant="f16"):
    assert (
        main(
            ["convert", str(folder), "-o", str(folder / "m.gguf"), "--quant", quant, "--overwrite"]
        )
        == 0
    )
    return folder / "m.gguf"


def streamed(tokenization, ids):
    parser, parts = TextParser(tokenization, (), ()), Parts()
    for id in ids:
        parser.add(id, parts)
    parser.finish(parts)
    return parts.text
