import json

import pytest
import torch
import transformers

from bitlean.encoder import BERTConfig, Mapping, QuantConfig

BERT = {"model_type": "bert", "hidden_size": 64, "num_attention_heads": 4}


def test_from_a_config_a_dict_or_a_folder(tmp_path):
    theirs = transformers.RobertaConfig(
        hidden_size=48,
        num_attention_heads=3,
        intermediate_size=100,
        layer_norm_eps=1e-7,
        num_labels=5,
    )
    theirs.save_pretrained(tmp_path)
    config = BERTConfig.from_hugging_face(theirs)
    for source in (theirs.to_dict(), tmp_path, str(tmp_path)):
        assert BERTConfig.from_hugging_face(source) == config
    expected = {
        "architecture": "RobertaModel",
        "dtype": "float16",
        "logits_dtype": "float32",
        "norm_epsilon": 1e-7,
        "position_embedding_type": "learned_absolute",
        "num_key_value_heads": 3,
        "head_size": 16,
        "intermediate_size": 100,
        "is_roberta": True,
        "type_vocab_size": 2,
        "pad_token_id": 1,
        "num_labels": 5,
    }
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("given", "options", "name", "value"),
    [
        ({"kv_channels": 8, "head_dim": 32}, {}, "head_size", 8),
        ({"head_dim": 32}, {}, "head_size", 32),
        ({"num_key_value_heads": 2}, {}, "num_key_value_heads", 2),
        ({"architectures": ["BertForMaskedLM", "Other"]}, {}, "architecture", "BertForMaskedLM"),
        ({"torch_dtype": "float32"}, {}, "dtype", "float16"),
        ({"torch_dtype": "bfloat16"}, {}, "dtype", "bfloat16"),
        ({"dtype": torch.bfloat16}, {}, "dtype", "bfloat16"),
        ({}, {"dtype": torch.float32}, "dtype", "float32"),
        ({"model_type": "xlm-roberta"}, {}, "is_roberta", True),
        ({"model_type": "camembert"}, {}, "architecture", "CamembertModel"),
        ({}, {"num_labels": 7}, "num_labels", 7),
        ({}, {"anything": 1}, "anything", 1),
    ],
)
def test_fields(given, options, name, value):
    assert BERTConfig.from_hugging_face(BERT | given, **options).to_dict()[name] == value


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"position_embedding_type": "relative_key"}, NotImplementedError, "relative_key"),
        ({"model_type": "distilbert"}, NotImplementedError, "distilbert"),
        ({"is_decoder": True}, NotImplementedError, "is_decoder"),
        ({"hidden_size": 2**40}, ValueError, "hidden_size must be a whole number from 1"),
        ({"num_hidden_layers": "12"}, ValueError, "num_hidden_layers"),
        ({"num_attention_heads": 5}, ValueError, "no multiple"),
        ({"dtype": "int8"}, ValueError, "dtype must be"),
    ],
)
def test_refusals(given, error, message):
    with pytest.raises(error, match=message):
        BERTConfig.from_hugging_face(BERT | given)


def test_round_trip_through_json():
    mapping, quant = Mapping(2, 1, tp_size=2), QuantConfig("W4A16", group_size=64)
    config = BERTConfig.from_hugging_face(BERT, mapping=mapping, quant_config=quant, note="x")
    values = json.loads(json.dumps(config.to_dict()))
    assert "rank" not in values["mapping"]
    again = BERTConfig.from_dict(values)
    assert (again, again.quantization, again.mapping.tp_size, again.note) == (config, quant, 2, "x")


def test_mapping_resolves_its_sizes():
    mapping = Mapping(8, 6, tp_size=4, pp_size=2)
    assert (mapping.tp_rank, mapping.pp_rank) == (2, 1)
    assert (mapping.moe_tp_size, mapping.moe_ep_size, mapping.attn_tp_size) == (4, 1, 4)
    assert Mapping.from_dict(mapping.to_dict() | {"auto_parallel": False}) == mapping


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Mapping(2), ValueError, "must equal world_size"),
        (lambda: Mapping(2, 2, tp_size=2), ValueError, "rank must be below"),
        (lambda: Mapping(rank=-1), ValueError, "rank must be a whole"),
        (lambda: Mapping(0, tp_size=0), ValueError, "world_size must be"),
        (lambda: Mapping(2, tp_size=2, moe_tp_size=2, moe_ep_size=2), ValueError, "moe_tp_size"),
        (lambda: Mapping(2, tp_size=2, attn_tp_size=1), ValueError, "attn_tp_size"),
        (lambda: Mapping.from_dict({"auto_parallel": True}), ValueError, "auto_parallel"),
        (lambda: QuantConfig("W4A16_AWQ"), NotImplementedError, "W4A16_AWQ"),
        (lambda: QuantConfig("W3"), ValueError, "no quant_algo 'W3'"),
        (lambda: QuantConfig("FP8", kv_cache_quant_algo="FP8"), NotImplementedError, "kv_cache"),
        (lambda: QuantConfig("W8A16", group_size=64), NotImplementedError, "group_size"),
        (lambda: QuantConfig("W4A16", group_size=48), ValueError, "group_size must be"),
    ],
)
def test_validation(make, error, message):
    with pytest.raises(error, match=message):
        make()
