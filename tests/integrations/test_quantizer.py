import json
import subprocess
import sys

import accelerate
import bitsandbytes
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import bitlean
from bitlean.integrations.transformers import BitleanConfig, load_bitsandbytes
from bitlean.nn.quantized_weight import QuantizedWeight
from tests.helpers import SCHEMES, assert_same, relative_error
from tests.tiny_models import save_tiny_model, tiny_config

IDS = torch.tensor([[4, 5, 6, 7, 8, 9]])


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def language_model(request, tmp_path_factory):
    config = tiny_config(request.param)
    config.tie_word_embeddings = True
    AutoModelForCausalLM.from_config(config).save_pretrained(
        folder := tmp_path_factory.mktemp("lm")
    )
    return folder


def load(folder, scheme=None, **options):
    config = {"quantization_config": BitleanConfig(scheme, **options)} if scheme else {}
    return AutoModelForCausalLM.from_pretrained(folder, **config)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_loading_quantizes_and_saving_is_exact(language_model, tmp_path, scheme):
    model = load(language_model, scheme)
    afterwards = bitlean.quantize(load(language_model), scheme)
    assert_same(model.state_dict(), afterwards.state_dict())
    assert type(model.lm_head.weight) is torch.nn.Parameter
    assert str(bitlean.summary(model)) == str(bitlean.summary(afterwards))
    for source in (model, afterwards):
        source.save_pretrained(tmp_path, max_shard_size="8KB")
        again = load(tmp_path)
        assert_same(again.state_dict(), model.state_dict())
        assert_same(again(IDS).logits, model(IDS).logits)
        assert again.lm_head.weight is again.get_input_embeddings().weight
    assert_same(bitlean.load(load(language_model), tmp_path).state_dict(), model.state_dict())


def test_generate(language_model):
    exact, model = load(language_model), load(language_model, "int8")
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "pad_token_id": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (m.generate(IDS, **options) for m in (model, exact))
    assert_same(ours.sequences, theirs.sequences)
    assert 0 < relative_error(torch.cat(ours.logits), torch.cat(theirs.logits)) < 0.02


def test_a_tied_head_and_table_can_be_quantized(language_model, tmp_path):
    model = load(language_model, "int8", embeddings=True, heads=True, threshold=3.0)
    model.save_pretrained(tmp_path)
    again = load(tmp_path)
    for tied in (model, again):
        assert tied.lm_head.weight is tied.get_input_embeddings().weight
        assert tied.lm_head.threshold == 3.0
    assert_same(again(IDS).logits, model(IDS).logits)


def test_dtype_is_honoured_on_both_paths(language_model, tmp_path):
    config = BitleanConfig("nf4")
    options = {"quantization_config": config, "dtype": torch.bfloat16}
    model = AutoModelForCausalLM.from_pretrained(language_model, **options)
    model.save_pretrained(tmp_path)
    again = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.half)
    for loaded, dtype in ((model, torch.bfloat16), (again, torch.half)):
        assert {param.dtype for param in loaded.parameters()} == {dtype}
        assert loaded(IDS).logits.dtype is dtype


@pytest.mark.parametrize("undo", [bitlean.dequantize, lambda model: model.dequantize()])
def test_a_dequantized_model_saves_as_a_float_one(language_model, tmp_path, undo):
    model = load(language_model, "nf4")
    expected = model(IDS).logits
    undo(model).save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    torch.testing.assert_close(load(tmp_path)(IDS).logits, expected)


def test_damage_is_reported_with_the_file(language_model, tmp_path):
    load(language_model, "nf4").save_pretrained(tmp_path)
    weights, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    data = weights.read_bytes()
    weights.write_bytes(data.replace(b'{"version": 1', b'{"version": 3'))
    with pytest.raises(ValueError, match=r"model\.safetensors.*checksum of .*_layout is wrong"):
        load(tmp_path)
    save_file({key: tensor.clone() for key, tensor in load_file(weights).items()}, weights)
    with pytest.raises(ValueError, match=r"model\.safetensors.*upgrade bitlean"):
        load(tmp_path)
    weights.write_bytes(data[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors.*damaged or incomplete"):
        load(tmp_path)
    config.write_text(config.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(ValueError, match=r"config\.json.*upgrade bitlean"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"scheme": "int3"}, "no scheme"), ({"scheme": "nf4", "threshold": 6}, "leave out threshold")],
)
def test_bad_configs(options, message):
    with pytest.raises(ValueError, match=message):
        BitleanConfig(**options)


def test_a_head_trained_over_a_quantized_base_is_saved(tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(
        save_tiny_model(tmp_path / "base"), quantization_config=BitleanConfig("nf4")
    )
    before = model.classifier.weight.detach().clone()
    rows = [{"input_ids": IDS[0].roll(i), "labels": i % 2} for i in range(8)]
    arguments = transformers.TrainingArguments(
        tmp_path / "run", learning_rate=0.01, max_steps=2, use_cpu=True, report_to=[]
    )
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert not torch.equal(model.classifier.weight, before)
    model.save_pretrained(tmp_path / "tuned")
    again = AutoModelForSequenceClassification.from_pretrained(tmp_path / "tuned")
    assert_same(again(IDS).logits, model.eval()(IDS).logits)


def with_lora(model):
    torch.manual_seed(0)
    is_gpt2 = model.config.model_type == "gpt2"
    return peft.get_peft_model(
        model, peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=is_gpt2)
    )


@pytest.mark.parametrize("scheme", ["int8", "nf4"])
def test_lora_has_the_same_gradients_with_checkpointing(language_model, scheme):
    gradients = []
    for checkpointing in (False, True):
        model = peft.prepare_model_for_kbit_training(load(language_model, scheme).bfloat16())
        if checkpointing:
            model.gradient_checkpointing_enable()
        model = with_lora(model).train()
        model(IDS, labels=IDS, use_cache=False).loss.backward()
        gradients.append([p.grad for p in model.parameters() if p.requires_grad])
    assert all(grad.any() for grad in gradients[0])
    assert_same(*gradients)


def test_a_small_adapter_is_not_merged_away(language_model):
    model = with_lora(load(language_model, "nf4")).eval()
    for name, param in model.named_parameters():
        if "lora_B" in name:
            param.data *= 1e-2
    with model.disable_adapter():
        base = model(IDS).logits
    effect = model(IDS).logits - base
    with pytest.raises(RuntimeError, match=r"bitlean\.dequantize"):
        model.merge_and_unload()
    merged = bitlean.dequantize(model).merge_and_unload()
    assert relative_error(merged(IDS).logits - base, effect) < 0.01


def save_with_bitsandbytes(source, target, **options):
    config = transformers.BitsAndBytesConfig(**options)
    theirs = AutoModelForCausalLM.from_pretrained(source, quantization_config=config)
    theirs.save_pretrained(target)
    return theirs


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    ],
)
def test_bitsandbytes_models(language_model, tmp_path, options):
    theirs = save_with_bitsandbytes(language_model, tmp_path / "theirs", **options)
    ours = load_bitsandbytes(AutoModelForCausalLM, tmp_path / "theirs")
    layers = [
        name for name, m in theirs.named_modules() if type(m).__module__.startswith("bitsand")
    ]
    assert layers
    for name in layers:
        weight, their_weight = ours.get_submodule(name).weight, theirs.get_submodule(name).weight
        assert isinstance(weight, QuantizedWeight)
        if "load_in_8bit" in options:
            expected = their_weight.data * their_weight.SCB[:, None] / 127
        else:
            expected = bitsandbytes.functional.dequantize_4bit(
                their_weight.data, their_weight.quant_state
            )
        torch.testing.assert_close(weight.matrix.decode(torch.float32), expected, rtol=3e-7, atol=0)
    assert relative_error(ours(IDS).logits, theirs(IDS).logits) < 0.02
    ours.save_pretrained(tmp_path / "ours")
    assert_same(load(tmp_path / "ours")(IDS).logits, ours(IDS).logits)


WITHOUT_EITHER = """
import sys
sys.modules["bitsandbytes"] = None
from transformers import AutoModelForCausalLM
try:
    AutoModelForCausalLM.from_pretrained(sys.argv[1])
except RuntimeError:
    print("refused")
import bitlean.integrations.transformers
print(bitlean.summary(AutoModelForCausalLM.from_pretrained(sys.argv[2])))
"""


@pytest.mark.exhaustive
def test_ours_fail_without_bitlean_and_theirs_load_without_bitsandbytes(tmp_path):
    AutoModelForCausalLM.from_config(tiny_config("llama")).save_pretrained(tmp_path / "float")
    load(tmp_path / "float", "int8").save_pretrained(tmp_path / "ours")
    save_with_bitsandbytes(tmp_path / "float", tmp_path / "theirs", load_in_4bit=True)
    command = [sys.executable, "-c", WITHOUT_EITHER, tmp_path / "ours", tmp_path / "theirs"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stdout.startswith("refused"), result.stderr
    assert "7 of 9 layers are quantized" in result.stdout, result.stderr


def test_offloading_is_refused(language_model, tmp_path):
    options = {"quantization_config": BitleanConfig("nf4"), "offload_folder": tmp_path}
    for placement in (
        {"device_map": {"": "disk"}},
        {"device_map": "auto", "max_memory": {"cpu": "10KB"}},
    ):
        with pytest.raises(ValueError, match="memory of one device"):
            AutoModelForCausalLM.from_pretrained(language_model, **options, **placement)


def test_layers_that_a_model_keeps_in_float32_reload_so(tmp_path):
    config = transformers.T5Config(
        vocab_size=12, d_model=32, d_ff=32, d_kv=16, num_layers=1, num_heads=2
    )
    transformers.T5EncoderModel(config).save_pretrained(tmp_path / "float")
    options = {"dtype": torch.half, "quantization_config": BitleanConfig()}
    model = transformers.T5EncoderModel.from_pretrained(tmp_path / "float", **options)
    model.save_pretrained(tmp_path / "int8")
    again = transformers.T5EncoderModel.from_pretrained(tmp_path / "int8")
    assert again.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype is torch.float32
    assert_same(again(IDS)[0], model(IDS)[0])


def test_load_ties_a_model_that_was_built_empty(language_model):
    with accelerate.init_empty_weights():
        model = AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(language_model)
        )
    assert_same(
        bitlean.load(model, language_model).eval()(IDS).logits, load(language_model)(IDS).logits
    )
