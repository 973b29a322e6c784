import peft
import pytest
import torch
from torch import nn

import bitlean
from bitlean.lora import get_loraconfig

ATTENTION = [f"self_attn.{n}" for n in "qkvo"] + [
    f"cross_attn.{n}" for n in ["q", "k", "v", "o", "k_img", "v_img"]
]
IN_BLOCKS = [f"blocks.{i}.{name}" for i in range(5) for name in [*ATTENTION, "ffn.0", "ffn.2"]]
OTHERS = [
    *("text_embedding.0", "text_embedding.2", "time_embedding.0", "time_embedding.2"),
    *(
        "time_projection.1",
        "img_emb.proj.1",
        "img_emb.proj.3",
        "head.head",
        "face_encoder.out_proj",
    ),
    *(f"face_adapter.fuser_blocks.0.{name}" for name in ("linear1_kv", "linear1_q", "linear2")),
]


def with_linears(names):
    model = nn.Module()
    for name in names:
        parent, (*path, last) = model, name.split(".")
        for piece in path:
            parent = parent._modules.setdefault(piece, nn.Module())
        parent.add_module(last, nn.Linear(32, 32))
    return model


def adapted(model, config):
    names = [name for name, _ in peft.inject_adapter_in_model(config, model).named_modules()]
    return [name.removesuffix(".lora_A") for name in names if name.endswith(".lora_A")]


@pytest.mark.parametrize("scheme", [None, "int8", "nf4"])
def test_wan_animate(scheme):
    model = with_linears([*OTHERS, *IN_BLOCKS, "blocks.0.modulation"])
    model.blocks.add_module("conv", nn.Conv3d(2, 2, 1))
    config = get_loraconfig(bitlean.quantize(model, scheme) if scheme else model)
    assert isinstance(config, peft.LoraConfig)
    assert (config.r, config.lora_alpha, config.init_lora_weights) == (128, 128, "gaussian")
    assert config.target_modules == set(IN_BLOCKS)
    assert adapted(model, config) == IN_BLOCKS


def test_diffusers_wan_animate_trains_and_merges():
    from diffusers import WanAnimateTransformer3DModel

    model = WanAnimateTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        num_layers=2,
        ffn_dim=32,
        in_channels=12,
        latent_channels=4,
        out_channels=4,
        text_dim=16,
        freq_dim=32,
        image_dim=4,
        rope_max_seq_len=32,
        motion_encoder_size=16,
        motion_encoder_channel_sizes={"4": 16, "8": 16, "16": 16},
        motion_style_dim=8,
        motion_dim=4,
        motion_encoder_dim=16,
        face_encoder_hidden_dim=16,
        face_encoder_num_heads=2,
        inject_face_latents_blocks=2,
    )
    bitlean.quantize(model.blocks, "nf4")
    config = get_loraconfig(model, 4, 8)
    ends = [f"attn{i}.to_{n}" for i in "12" for n in ("q", "k", "v", "out.0")]
    ends += ["ffn.net.0.proj", "ffn.net.2"]
    assert config.target_modules == {f"blocks.{i}.{end}" for i in "01" for end in ends}

    model.add_adapter(config)
    inputs = {
        "hidden_states": torch.randn(1, 12, 3, 4, 4),
        "timestep": torch.tensor([5]),
        "encoder_hidden_states": torch.randn(1, 3, 16),
        "encoder_hidden_states_image": torch.randn(1, 2, 4),
        "pose_hidden_states": torch.randn(1, 4, 2, 4, 4),
        "face_pixel_values": torch.randn(1, 3, 5, 16, 16),
    }
    (before := model(**inputs).sample).square().mean().backward()
    bitlean.optim.AdamW8bit(model.parameters(), lr=0.01).step()
    after = model(**inputs).sample
    assert not torch.allclose(after, before, atol=1e-3)
    torch.testing.assert_close(bitlean.lora.merge(model)(**inputs).sample, after, atol=1e-4, rtol=0)


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_4", "OLoRA", "astra"])
def test_a_start_that_rewrites_quantized_weights_is_refused(start):
    with pytest.raises(ValueError, match=f"{start} rewrites"):
        get_loraconfig(bitlean.quantize(with_linears(["blocks.0"])), init_lora_weights=start)


def test_other_words():
    model = with_linears(["layers.0.q", "layers.0.mlp", "stem.q", "head"])
    config = get_loraconfig(model, include=["layers", "stem"], exclude="mlp")
    assert config.target_modules == {"layers.0.q", "stem.q"}


def test_an_excluded_layer_whose_name_ends_as_a_target_gets_no_adapter():
    model = with_linears(["blocks.0.q", "face.blocks.0.q"])
    assert adapted(model, get_loraconfig(model)) == ["blocks.0.q"]


def test_matching_nothing_lists_the_candidates():
    with pytest.raises(ValueError, match=r"include=.* are layers\.\*\.q, head$"):
        get_loraconfig(with_linears(["layers.0.q", "layers.1.q", "head"]))


@pytest.mark.parametrize("rank", [0, 1.5, True])
def test_a_bad_rank(rank):
    with pytest.raises(ValueError, match="rank must be"):
        get_loraconfig(with_linears(["blocks.0"]), rank)
