"""A setting that changes a model's result is followed, or refused by its name."""

import dataclasses
import inspect
import json
import re
import shutil

import peft
import pytest
import torch
import transformers

from bitlean.checkpoints import adapter
from bitlean.decoder import Decoder
from bitlean.encoder import Encoder
from bitlean.models import spec_of
from bitlean.models.config import Config
from tests.decoder.language_models import STORABLE, edit_gguf, save_language_model, to_gguf
from tests.encoder.text_models import edit_json
from tests.families import FAMILIES, SIZES, save_family
from tests.helpers import relative_error

IDS = torch.arange(5, 290, 4)[None]
YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
# What transformers reads, and no result in inference depends on.
HARMLESS = re.compile(
    "dropout|initializer|use_cache|output_|return_dict|_attn_impl|chunk_size|deterministic|sparse_pred"
    "|sinusoidal|problem_type|num_labels|pad_token_id|get_text_config|image|vision_config|text_config"
    # Only beside a key that is refused, or with weights of other shapes.
    "|add_cross_attention|is_encoder_decoder|conv_act|conv_groups|embedding_size|pooler_hidden_size"
)


def error_of(source, expected):
    return relative_error(Decoder.from_pretrained(source, None)(IDS).logits, expected(IDS).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_key_that_transformers_reads_has_been_looked_at(family, monkeypatch):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    source = inspect.getsource(inspect.getmodule(transformers.MODEL_MAPPING[type(config)]))
    theirs = set(re.findall(r'(?:config\.|attr\((?:self\.)?config, ")([a-z_0-9]+)', source))
    ours, get = set(), Config.get
    monkeypatch.setattr(
        Config, "get", lambda self, key, *rest: ours.add(key) or get(self, key, *rest)
    )
    for head in ("ForSequenceClassification", "ForMaskedLM"):
        spec_of(
            config.to_dict()
            | {"architectures": [head], "use_sliding_window": True, "sliding_window": 8}
        )
    assert not {key for key in theirs - ours if not HARMLESS.search(key)}


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize(
    "added",
    [
        {"rope_scaling": {"type": "yarn", **YARN}},
        {
            "rope_scaling": {"rope_type": "yarn", **YARN, "original_max_position_embeddings": 500},
            "original_max_position_embeddings": 16,
        },
    ],
)
def test_yarn_added_to_a_saved_config(tmp_path, family, added):
    save_language_model(
        tmp_path, family, max_position_embeddings=20, rope_parameters={"rope_theta": 500.0}
    )
    edit_json(tmp_path / "config.json", **added)
    rope = {"rope_type": "yarn", "rope_theta": 500.0, **YARN}
    config = transformers.AutoConfig.for_model(
        family, **SIZES | FAMILIES[family] | {"vocab_size": 320, "rope_parameters": rope}
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, config=config)
    for source in (tmp_path, to_gguf(tmp_path)):
        decoder = Decoder.from_pretrained(source, None)
        assert decoder.max_length == 64
        assert relative_error(decoder(IDS[:, :64]).logits, theirs(IDS[:, :64]).logits) < 3e-3


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "distilbert", "nomic_bert", "mpnet", "modernbert"]
)
@pytest.mark.parametrize(
    "setting", [{"is_causal": True}, {"per_layer_config": {"0": {"hidden_act": "relu"}}}]
)
def test_what_an_encoder_cannot_follow_is_refused(family, setting):
    with pytest.raises(NotImplementedError, match=next(iter(setting))):
        spec_of({"model_type": family} | setting)


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("modernbert", {"sliding_window": 2}),
        ("distilbert", {"num_attention_heads": 4}),
        ("bert", {"quantization_config": None}),
        ("bert", {"transformers_weights": "other.safetensors"}),
    ],
)
def test_what_an_encoder_follows(tmp_path, family, setting):
    model = save_family(tmp_path, family)
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "other.safetensors")
    if "transformers_weights" in setting:
        model.apply(model._init_weights).embeddings.LayerNorm.weight.mul_(2)
        model.save_pretrained(tmp_path)
    ids, path = torch.randint(4, 12, (1, 30)), tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    if "quantization_config" not in setting:
        model = transformers.AutoModel.from_pretrained(tmp_path)
    found = Encoder.from_pretrained(tmp_path, None)(ids).last_hidden_state
    assert relative_error(found, model(ids).last_hidden_state) < 1e-4


def test_a_null_quantization_config(tmp_path):
    model, _ = save_language_model(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": None}))
    assert error_of(tmp_path, model) < 1e-5 and error_of(to_gguf(tmp_path), model) < 3e-3


def lora(folder, kind=transformers.AutoModelForCausalLM, **options):
    options = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | options
    model = peft.get_peft_model(kind.from_pretrained(folder), peft.LoraConfig(**options))
    for param in model.parameters():
        if param.requires_grad:
            param.data += 0.05 * torch.randn(param.shape)
    return model.eval()


@pytest.mark.filterwarnings("ignore:.*(tie_word_emb|save_embedding)")
@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head", "norm"]},
        {"target_modules": ["lm_head", "v_proj"]},
        {"alpha_pattern": {"layers.1.mlp.down_proj": 40}, "rank_pattern": {"q_proj": 2}},
    ],
    ids=str,
)
def test_an_adapter_of_a_tied_model(tmp_path, options):
    save_language_model(tmp_path / "base", tie_word_embeddings=True)
    (model := lora(tmp_path / "base", **options)).save_pretrained(folder := tmp_path / "adapted")
    assert error_of(folder, model) < 1e-5 and error_of(to_gguf(folder), model) < 3e-3


def test_an_adapter_beside_the_weights(tmp_path):
    save_language_model(tmp_path / "llama")
    (model := lora(tmp_path / "llama")).save_pretrained(tmp_path / "llama")
    edit_json(tmp_path / "llama" / "adapter_config.json", base_model_name_or_path="elsewhere")
    assert error_of(tmp_path / "llama", model) < 1e-5

    save_family(folder := tmp_path / "bert", "bert", "ForSequenceClassification")
    kind = transformers.AutoModelForSequenceClassification
    model = lora(folder, kind, target_modules=["query", "dense"], task_type="SEQ_CLS", bias="all")
    model.save_pretrained(folder)
    ids = torch.randint(4, 12, (2, 9))
    assert (
        relative_error(Encoder.from_pretrained(folder, None)(ids).logits, model(ids).logits) < 1e-4
    )


def test_any_other_key_of_an_adapter_is_refused(tmp_path):
    save_language_model(tmp_path / "base")
    lora(tmp_path / "base").save_pretrained(tmp_path)
    saved = json.loads((path := tmp_path / "adapter_config.json").read_text())
    others = {field.name for field in dataclasses.fields(peft.LoraConfig)} - adapter.KNOWN_SETTINGS
    for key in {*others, "use_dora", "use_tomorrows_lora"}:
        path.write_text(json.dumps(saved | {key: True}))
        with pytest.raises(NotImplementedError, match=key):
            Decoder.from_pretrained(tmp_path)


def test_older_and_ollamas_keys_of_a_gguf_file(tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    model, _ = save_language_model(tmp_path / "llama", rope_parameters=rope)
    changes = {"llama.rope.scaling.type": None, "llama.rope.scaling.factor": None}
    assert (
        error_of(
            edit_gguf(to_gguf(tmp_path / "llama"), changes | {"llama.rope.scale_linear": 4.0}),
            model,
        )
        < 3e-3
    )

    slides = [False, True, True, False, True, False]
    kinds = ["sliding_attention" if slide else "full_attention" for slide in slides]
    rope = {"full_attention": {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 50.0}}
    settings = STORABLE["gemma3_text"] | {"rope_parameters": rope}
    model, _ = save_language_model(
        tmp_path / "other", "gemma3_text", **settings | {"layer_types": kinds}
    )
    save_language_model(tmp_path / "gemma", "gemma3_text", **settings)
    changes = {
        **dict.fromkeys(("gemma3.rope.freq_base", "gemma3.rope.freq_base_swa")),
        "gemma3.rope.global.freq_base": 1e6,
        "gemma3.rope.local.freq_base": 50.0,
        "gemma3.attention.sliding_window_pattern": slides,
    }
    assert error_of(edit_gguf(to_gguf(tmp_path / "gemma"), changes), model) < 3e-3


@pytest.mark.parametrize(
    "key",
    [
        "rope.scaling.attn_factor",
        "rope.scaling.yarn_log_multiplier",
        "attention.scale",
        "attention.clamp_kqv",
        "tomorrows_key",
    ],
)
def test_any_other_key_of_a_gguf_file_is_refused(tmp_path, key):
    save_language_model(tmp_path)
    with pytest.raises(NotImplementedError, match=key):
        Decoder.from_pretrained(edit_gguf(to_gguf(tmp_path), {f"llama.{key}": 0.7}))
