import json

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel, WanTransformer3DModel

import bitlean
from bitlean.integrations.diffusers import BitleanConfig
from bitlean.lora import get_loraconfig
from tests.helpers import assert_same

load = WanTransformer3DModel.from_pretrained


def wan():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 24, "num_layers": 1, "ffn_dim": 64}
    channels = {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 32}
    return WanTransformer3DModel(**sizes, **channels, rope_max_seq_len=8).eval()


def run(model, dtype=torch.float32):
    for param in model.parameters():
        if type(param) is torch.nn.Parameter:  # as it lies in its file, MKL may sum otherwise
            param.data = param.data.clone()
    torch.manual_seed(1)
    video, text = torch.randn(1, 4, 1, 4, 4).to(dtype), torch.randn(1, 3, 32).to(dtype)
    return model(video, torch.tensor([5]), text).sample


@pytest.mark.parametrize("shard", ["1GB", "5KB"])
@pytest.mark.parametrize("scheme", ["int8", "nf4", "fp8"])
def test_a_quantized_model_reloads(tmp_path, scheme, shard):
    wan().save_pretrained(tmp_path / "float", max_shard_size=shard)
    expected = bitlean.quantize(wan(), scheme, skip="proj_out")
    config = BitleanConfig(scheme, skip="proj_out")
    for index, model in enumerate([expected, load(tmp_path / "float", quantization_config=config)]):
        model.save_pretrained(tmp_path / str(index), max_shard_size=shard)
        again = load(tmp_path / str(index))
        assert_same(again.state_dict(), expected.state_dict())
        assert_same(run(again), run(expected))
        assert again.get_memory_footprint() < wan().get_memory_footprint() / 2


def test_in_16_bits_the_dtypes_are_those_of_the_float_model(tmp_path):
    wan().save_pretrained(tmp_path / "float")
    bitlean.quantize(wan(), "nf4").save_pretrained(tmp_path / "nf4")
    models = [load(tmp_path / name, torch_dtype=torch.bfloat16) for name in ("float", "nf4")]
    theirs, ours = ({name: p.dtype for name, p in m.named_parameters()} for m in models)
    assert ours == theirs
    assert run(models[1], torch.bfloat16).dtype is torch.bfloat16
    assert run(models[1].float()).dtype is torch.float32


def test_a_folder_whose_config_does_not_say_that_it_is_quantized(tmp_path):
    bitlean.quantize((model := wan()).blocks, "nf4")
    model.save_pretrained(tmp_path)
    assert_same(run(load(tmp_path, quantization_config=BitleanConfig())), run(model))


def test_a_merged_adapter_reloads_in_float(tmp_path):
    bitlean.quantize(wan(), "nf4").save_pretrained(tmp_path / "nf4")
    (model := load(tmp_path / "nf4")).add_adapter(get_loraconfig(model, 4, 4, False))
    expected = run(model)
    bitlean.lora.merge(model).save_pretrained(tmp_path / "merged")
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    torch.testing.assert_close(run(load(tmp_path / "merged")), expected)


def test_a_pipeline_reloads(tmp_path):
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    unet = UNet2DModel(4, block_out_channels=[32], layers_per_block=1, **blocks)
    with pytest.warns(UserWarning, match="most weights stay in float"):
        bitlean.quantize(unet)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(tmp_path)
    assert_same(DDPMPipeline.from_pretrained(tmp_path).unet.state_dict(), unet.state_dict())
