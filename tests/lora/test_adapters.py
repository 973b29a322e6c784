import copy

import peft
import pytest
import torch
import transformers

import bitlean
from bitlean.integrations.transformers import BitleanConfig
from bitlean.lora import get_loraconfig, merge, use_int8_matmuls
from bitlean.nn.quantized_weight import QuantizedWeight
from tests.helpers import ROUND_INPUTS, SCHEMES, assert_same, relative_error
from tests.tiny_models import tiny_config

IDS = torch.randint(4, 12, (4, 16), generator=torch.Generator().manual_seed(0))
BODY = {"llama": "layers", "gpt2": ".h."}


def base(scheme="nf4", model_type="llama", dtype=torch.float32):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        tiny_config(model_type), dtype=dtype
    ).eval()
    return bitlean.quantize(model, scheme) if scheme else model


def with_adapter(model, size=0.02, include=None, **changes):
    config = get_loraconfig(model, 4, 4, include=include or BODY[model.config.model_type])
    model = peft.get_peft_model(model, peft.LoraConfig(**config.to_dict() | changes)).eval()
    for name, param in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(param, std=size)
    return model


def logits(model):
    with torch.no_grad():
        return model(IDS).logits.float()


def gradients(model):
    return torch.cat(
        [
            g.flatten()
            for g in torch.autograd.grad(
                model(IDS, labels=IDS, use_cache=False).loss,
                [p for p in model.parameters() if p.requires_grad],
            )
        ]
    )


@pytest.mark.sampled(3)
@pytest.mark.parametrize("model_type", BODY)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_adapter_learns_saves_loads_and_merges(scheme, model_type, tmp_path):
    model = with_adapter(use_int8_matmuls(base(scheme, model_type)), size=0.0)
    optimizer, losses = bitlean.optim.AdamW8bit(model.parameters(), 0.01), []
    for _ in range(10):
        optimizer.zero_grad()
        (loss := model(IDS, labels=IDS).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.1
    expected = logits(use_int8_matmuls(model, False))
    model.save_pretrained(tmp_path)
    assert_same(
        logits(peft.PeftModel.from_pretrained(base(scheme, model_type), tmp_path)), expected
    )
    merged = merge(model)
    assert {type(param) for param in merged.parameters()} == {torch.nn.Parameter}
    assert merged.state_dict().keys() == base(None, model_type).state_dict().keys()
    assert relative_error(logits(merged), expected) < (0.03 if scheme in ROUND_INPUTS else 1e-5)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_int8_matmuls_give_near_gradients_and_checkpointing_the_same(scheme):
    model = with_adapter(base(scheme)).train()
    state, exact = copy.deepcopy(model.state_dict()), gradients(model)
    rounded = gradients(use_int8_matmuls(model))
    assert 0.001 < relative_error(rounded, exact) < 0.06
    assert_same(model.state_dict(), state)
    assert_same(gradients(copy.deepcopy(model)), rounded)
    model.gradient_checkpointing_enable()
    assert_same(gradients(model), rounded)
    assert_same(gradients(use_int8_matmuls(model, False)), exact)


def test_int8_matmuls_leave_a_few_rows_in_float():
    model = base()
    expected = model(IDS[:1]).logits
    assert_same(use_int8_matmuls(model)(IDS[:1]).logits, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_adapter_worth_a_hundredth_of_a_step_is_kept(dtype, caplog):
    model = with_adapter(base(dtype=dtype), size=1e-4)
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    before, change = layer.weight.float().dequantize(), layer.get_delta_weight("default")
    merged = merge(model)
    assert relative_error(merged.model.layers[0].mlp.up_proj.weight - before, change) < 1e-3
    assert {param.dtype for param in merged.parameters()} == {torch.float32}
    assert ("is float32" in caplog.text) == (dtype is torch.bfloat16)


@pytest.mark.parametrize(("size", "dtype"), [(0.02, None), (1e-4, torch.bfloat16)])
def test_the_dtype_stays_if_it_can_or_must(size, dtype, caplog):
    merged = merge(with_adapter(base(dtype=torch.bfloat16), size), dtype=dtype)
    assert {param.dtype for param in merged.parameters()} == {torch.bfloat16}
    assert ("merge in float32" in caplog.text) == bool(dtype)


@pytest.mark.parametrize(
    ("scheme", "size", "is_lost"), [("int8-weight", 0.02, False), ("nf4", 1e-4, True)]
)
def test_requantizing_logs_what_survives(scheme, size, is_lost, caplog, tmp_path):
    merged = merge(with_adapter(base(scheme), size), requantize=True)
    assert merged.model.layers[0].mlp.up_proj.weight.scheme == scheme
    assert "% of the adapter survives" in caplog.text
    assert ("merge without requantize" in caplog.text) == is_lost
    merged.save_pretrained(tmp_path)
    assert_same(logits(type(merged).from_pretrained(tmp_path)), logits(merged))


def test_a_merged_model_loads_as_a_float_one(tmp_path):
    base(None).save_pretrained(tmp_path / "base")
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = with_adapter(
        load(tmp_path / "base", quantization_config=BitleanConfig("nf4")), use_dora=True
    )
    expected = logits(model)
    merge(model).save_pretrained(tmp_path / "merged")
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()
    assert relative_error(logits(load(tmp_path / "merged")), expected) < 1e-5


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_an_adapter_on_a_tied_head_leaves_the_embedding_table(tmp_path):
    model = with_adapter(base("nf4", "gpt2"), include="lm_head")
    expected = logits(model)
    (merged := merge(model)).save_pretrained(tmp_path)
    assert relative_error(logits(type(merged).from_pretrained(tmp_path)), expected) < 1e-5


def test_pefts_own_merge_refuses_and_loses_nothing():
    model = with_adapter(base())
    expected = logits(model)
    with pytest.raises(RuntimeError, match=r"bitlean\.lora\.merge"):
        model.merge_and_unload()
    assert relative_error(logits(merge(model)), expected) < 1e-5


def test_a_lost_adapter_is_refused_before_anything_is_merged():
    model = with_adapter(base())
    model.base_model.model.model.layers[0].mlp.down_proj.lora_B.default.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="down_proj has NaN"):
        merge(model)
    assert sum(isinstance(param, QuantizedWeight) for param in model.parameters()) == 7
    with pytest.raises(ValueError, match="no adapter"):
        merge(base())


def train_all(model):
    for param in model.parameters():
        if param.requires_grad:
            param.data += 0.05 * torch.randn_like(param)
    return model.eval()


@pytest.mark.parametrize("how", ["get_peft_model", "add_adapter", "inside a module"])
@pytest.mark.parametrize("scheme", [None, "nf4"])
def test_a_classifiers_trained_head_is_merged(scheme, how, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_config(tiny_config())
    model = bitlean.quantize(model, scheme, skip="pooler") if scheme else model
    config = peft.LoraConfig(task_type="SEQ_CLS", modules_to_save=["pooler", "classifier"])
    if how == "add_adapter":
        model.add_adapter(config)
    else:
        model = peft.get_peft_model(model, config)
    expected = logits(train_all(model))
    merged = merge(torch.nn.Sequential(model))[0] if how == "inside a module" else merge(model)
    merged.save_pretrained(tmp_path)
    assert relative_error(logits(type(merged).from_pretrained(tmp_path)), expected) < 1e-5


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize(
    "changes",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["wte", "ln_f"]},
        {"modules_to_save": ["wte", "lm_head"], "ensure_weight_tying": True},
        {"bias": "all"},
        {"lora_bias": True, "init_lora_weights": True},
        {"use_rslora": True},
    ],
    ids=str,
)
def test_all_that_an_adapter_trains_is_merged(changes, tmp_path):
    model = train_all(with_adapter(base("nf4", "gpt2"), **changes))
    expected = logits(model)
    (merged := merge(model)).save_pretrained(tmp_path)
    assert relative_error(logits(type(merged).from_pretrained(tmp_path)), expected) < 1e-5


@pytest.mark.filterwarnings("ignore:Already following adapters")
def test_a_second_adapter_is_merged_after_a_first():
    model = with_adapter(base(None))
    model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "second"])
    expected = logits(train_all(model))
    model.merge_adapter(["default"])
    assert relative_error(logits(merge(model)), expected) < 1e-5
