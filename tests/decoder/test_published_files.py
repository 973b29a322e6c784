"""Models as they are published: GGUF in all its forms, and other libraries' safetensors."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from bitlean.checkpoints.gguf import finding
from bitlean.checkpoints.gguf.blocks import TYPES
from bitlean.checkpoints.opening import generates, open_decoder
from bitlean.cli.main import main
from bitlean.decoder import Decoder
from bitlean.errors import CheckpointError
from bitlean.training.pretrained import load_pretrained
from tests.decoder.language_models import (
    STORABLE,
    divergence,
    save_language_model,
    scripted,
    to_gguf,
)
from tests.families import LANGUAGE_MODELS
from tests.helpers import assert_same, relative_error

IDS = torch.randint(5, 290, (1, 170), generator=torch.Generator().manual_seed(0))
Type = gguf.GGMLQuantizationType


def logits(name, *quant):
    return Decoder.from_pretrained(name, *quant)(IDS).logits


def median_error(found, expected):
    """Rounding sends a token to another expert now and then."""
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def convert(folder, path, *flags):
    return main(["convert", str(folder), "-o", str(path), *flags])


@pytest.mark.parametrize("family", LANGUAGE_MODELS)
def test_each_family_comes_back_from_gguf(family, tmp_path):
    model, _ = save_language_model(tmp_path, family, **STORABLE[family])
    expected = model(IDS).logits
    assert median_error(logits(to_gguf(tmp_path), None), expected) < 4e-3
    assert divergence(logits(path := to_gguf(tmp_path, "q8_0"))[0], expected[0]) < 0.02
    assert main(["chat", str(path), "--prompt", "the film", "--max-new-tokens", "3"]) == 0


@pytest.mark.sampled(4)
@pytest.mark.parametrize("family", LANGUAGE_MODELS)
def test_calibration_helps_each_family(family, tmp_path, monkeypatch):
    monkeypatch.setattr("bitlean.convert.calibration_text.LENGTH", 48)
    model, _ = save_language_model(tmp_path, family, **STORABLE[family])
    errors, path, ids = [], tmp_path / "m.gguf", torch.randint(5, 290, (12, 48))
    for flags in (["--no-calibration"], ["--overwrite"]):
        assert convert(tmp_path, path, "--quant", "iq4_nl", *flags) == 0
        errors.append(
            divergence(Decoder.from_pretrained(path, None)(ids).logits, model(ids).logits)
        )
    assert errors[1] < errors[0]


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("mistral", {"sliding_window": 10}, "sliding windows"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("lfm2", {"conv_bias": True}, "biases"),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 1]}, "RoPE"),
        ("gpt_oss", {"swiglu_limit": 3.0}, "swiglu_limit"),
    ],
)
def test_what_gguf_cannot_say_is_refused(family, settings, named, tmp_path, capsys):
    save_language_model(tmp_path, family, **STORABLE[family] | settings)
    assert convert(tmp_path, tmp_path / "m.gguf", "--quant", "f16") == 1
    assert named in capsys.readouterr().err


def rewritten(path, target, change=None, **options):
    """`change` edits a dict of each tensor's data and type."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents(), **options)
    for name, field in [*reader.fields.items()][4:]:
        writer.add_key_value(name, value := field.contents(), gguf.GGUFValueType.get_type(value))
    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    if change:
        change(tensors)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    for step in ("write_header_to_file", "write_kv_data_to_file", "write_tensors_to_file", "close"):
        getattr(writer, step)()
    return target


def test_tensors_that_a_converter_has_joined(tmp_path):
    save_language_model(tmp_path, "qwen3_5_moe_text", **STORABLE["qwen3_5_moe_text"])

    def join(tensors):
        for name, parts, axis in (
            ("blk.0.attn_qkv_gate", ("attn_qkv", "attn_gate"), 0),
            ("blk.0.ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), 0),
            ("blk.1.attn_qkv", ("attn_q", "attn_k", "attn_v"), 0),
            ("blk.1.ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1),
        ):
            arrays, kinds = zip(*(tensors.pop(f"{name[:6]}{p}.weight") for p in parts), strict=True)
            tensors[f"{name}.weight"] = np.concatenate(arrays, axis), kinds[0]

    path = to_gguf(tmp_path, "q8_0")
    assert_same(logits(rewritten(path, tmp_path / "joined.gguf", join)), logits(path))


def test_a_vector_may_be_a_matrix_of_one_row(tmp_path):
    save_language_model(tmp_path, family := "qwen3_5_moe_text", **STORABLE[family])
    path, name = to_gguf(tmp_path), "blk.0.ffn_gate_inp_shexp.weight"

    def as_row(tensors):
        tensors[name] = tensors[name][0][None], tensors[name][1]

    assert_same(logits(rewritten(path, tmp_path / "row.gguf", as_row)), logits(path))


def random_blocks(kind, rows):
    """Of 256 columns, with modest scales."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(
        256, size=(40 * rows * 256 // weights, size), dtype=np.uint8
    )
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[(peaks > 0.05) & (peaks < 9)][: rows * 256 // weights].reshape(rows, -1)


@pytest.mark.parametrize("number", [n for n, kind in TYPES.items() if kind.is_foreign])
def test_a_type_without_a_kernel_is_rounded_to_one_that_is_no_coarser(number, tmp_path, caplog):
    save_language_model(tmp_path, intermediate_size=256, num_hidden_layers=1)
    blocks, name = random_blocks(kind := Type(number), 64), "blk.0.ffn_down.weight"
    path = rewritten(
        to_gguf(tmp_path), tmp_path / "n.gguf", lambda t: t.update({name: (blocks, kind)})
    )
    model = load_pretrained(str(path), "ForCausalLM").model
    assert f"{kind.name} as {TYPES[number].kind}" in caplog.text
    found, expected = (
        model.model.layers[0].mlp.down_proj.weight.dequantize(),
        gguf.dequantize(blocks, kind),
    )
    assert relative_error(found, torch.from_numpy(expected)) < (0.01 if number > 30 else 0.09)


def test_heads_that_share_a_block_are_put_in_order(tmp_path):
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    save_language_model(tmp_path, "qwen3_5_text", **STORABLE["qwen3_5_text"] | sizes)
    blocks, name, path = random_blocks(Type.Q6_K, 64), "blk.0.ssm_out.weight", to_gguf(tmp_path)
    files = [
        rewritten(
            path, tmp_path / f"{kind}.gguf", lambda t, own=(data, kind): t.update({name: own})
        )
        for data, kind in ((blocks, Type.Q6_K), (gguf.dequantize(blocks, Type.Q6_K), Type.F32))
    ]
    assert median_error(*(logits(file, None) for file in files)) < 0.02


@pytest.fixture
def split(tmp_path):
    save_language_model(source := tmp_path / "source")
    (folder := tmp_path / "repository").mkdir()
    rewritten(whole := to_gguf(source, "q8_0"), folder / "m-Q8_0.gguf", split_max_tensors=9)
    return whole, sorted(folder.iterdir())


def test_a_split_file(split):
    whole, parts = split
    assert len(parts) == 3
    for part in parts[:2]:
        assert_same(logits(part), logits(whole))
    shutil.copy(parts[1], parts[2])
    with pytest.raises(CheckpointError, match="do not belong together"):
        logits(parts[0])
    parts[2].unlink()
    with pytest.raises(FileNotFoundError, match=r"m-Q8_0-00003-of-00003\.gguf is not beside it"):
        logits(parts[0])


def test_a_type_names_a_file_on_the_hub(split, tmp_path, monkeypatch):
    whole, parts = split
    for name in ("m.Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "mmproj-Q8_0.gguf"):
        (parts[0].parent / name).touch()
    repository, cache = parts[0].parent, tmp_path / "cache"
    cache.mkdir()

    def fetch(name, patterns, *options):
        for file in (file for pattern in patterns for file in repository.glob(pattern)):
            shutil.copy(file, cache)
        return cache

    monkeypatch.setattr(
        finding, "files_of", lambda *_: [file.name for file in repository.iterdir()]
    )
    monkeypatch.setattr(finding, "model_folder", fetch)
    monkeypatch.setattr("bitlean.checkpoints.opening.model_folder", fetch)
    choices = "\n  o/m:Q4_K_M\n  o/m:Q8_0\n  o/m:UD-Q4_K_M$"
    for name, problem in (("o/m", "several GGUF files"), ("o/m:Q2_K", "no file in Q2_K")):
        assert generates(name)
        with pytest.raises(FileNotFoundError, match=f"{problem}.*{choices}"):
            logits(name)
    assert_same(logits("o/m:q8_0"), logits(whole))
    assert sorted(file.name for file in cache.iterdir()) == [part.name for part in parts]


def words(fields, bits=4):
    """Packs along the last axis, the lowest first."""
    shifts = torch.arange(0, 32, bits)
    return (fields.long().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).int().contiguous()


def integers(weight, method, is_symmetric, is_shuffled, bits=4):
    """Return a layer's tensors, and the floats that they stand for."""
    rows, columns = weight.shape
    groups = (torch.randperm(columns) if is_shuffled else torch.arange(columns)) // 32
    scales = ((torch.rand(rows, columns // 32) + 1) / 2**bits / 2).half()
    zeros = 2 ** (bits - 1) + (0 if is_symmetric else 1) * torch.randint(-3, 4, scales.shape)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    if method == "gptq":
        tensors = {
            "qweight": words(codes, bits).T,
            "qzeros": words(zeros.T - 1, bits),
            "scales": scales.T,
        }
        tensors["g_idx"] = groups.int()
    elif method == "awq":
        order = (
            torch.arange(0, rows, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
        ).flatten()
        tensors = {
            "qweight": words(codes[order].T),
            "qzeros": words(zeros[order].T),
            "scales": scales.T,
        }
    else:
        tensors = {"weight_packed": words(codes, bits), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor(weight.shape)
        if not is_symmetric:
            tensors["weight_zero_point"] = words(zeros.T, bits).T
    return tensors, (codes - zeros[:, groups]) * scales[:, groups].float()


def bytes_with_scales(weight, name, dtype, tile):
    counts = [-(-side // size) for side, size in zip(weight.shape, tile, strict=True)]
    scales = (torch.rand(counts) + 1) / 250
    spread = scales.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)
    spread = spread[: len(weight), : weight.shape[1]]
    codes = (weight / spread).clamp(-127, 127).to(dtype)
    return {
        "weight": codes,
        name: scales.squeeze() if scales.numel() == 1 else scales,
    }, codes.float() * spread


FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("settings", "make", "arguments", "kind"),
    [
        ({"quant_method": "gptq", "bits": 4}, integers, ("gptq", True, False), "q4_0"),
        ({"quant_method": "gptq", "bits": 4}, integers, ("gptq", False, False), "q5_0"),
        ({"quant_method": "gptq", "bits": 8}, integers, ("gptq", True, False, 8), "q8_0"),
        ({"quant_method": "gptq", "bits": 4}, integers, ("gptq", True, True), "float32"),
        ({"quant_method": "awq", "version": "GEMM"}, integers, ("awq", False, False), "q5_0"),
        ({"quant_method": "compressed-tensors"}, integers, ("packed", True, False), "q4_0"),
        ({"quant_method": "compressed-tensors"}, integers, ("packed", False, False), "q5_0"),
        (
            {"quant_method": "compressed-tensors"},
            bytes_with_scales,
            ("weight_scale", torch.int8, (1, 999)),
            "float32",
        ),
        ({"quant_method": "fp8"}, bytes_with_scales, ("weight_scale", FP8, (999, 999)), "float32"),
        (
            {"quant_method": "fp8", "weight_block_size": [48, 48]},
            bytes_with_scales,
            ("weight_scale_inv", FP8, (48, 48)),
            "float32",
        ),
    ],
)
def test_other_libraries_weights_keep_their_values(settings, make, arguments, kind, tmp_path):
    model, _ = save_language_model(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            own, module.weight.data = make(tensors.pop(f"{name}.weight"), *arguments)
            tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in own.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    add_to_config(tmp_path, quantization_config=settings)
    assert open_decoder(tmp_path).tensors["model.layers.0.mlp.up_proj.weight"].kind == kind
    assert relative_error(logits(tmp_path, None), expected := model(IDS).logits) < 1e-5
    assert divergence(logits(tmp_path), expected) < 3e-3


def add_to_config(folder, **values):
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps(config | values))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "format="),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
        ({"quant_method": "hqq"}, "quantized by hqq"),
    ],
)
def test_other_ways_to_quantize_are_refused_by_name(settings, named, tmp_path):
    save_language_model(tmp_path)
    add_to_config(tmp_path, quantization_config=settings)
    with pytest.raises(NotImplementedError, match=named):
        logits(tmp_path)


def test_gpt_oss_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, _ = save_language_model(tmp_path, "gpt_oss", **STORABLE["gpt_oss"])
    tensors = load_file(tmp_path / "model.safetensors")
    for name, param in model.named_parameters():
        if param.ndim == 3:
            shape = len(param), param.shape[2], param.shape[1] // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, shape, dtype=torch.uint8)
            param.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, tmp_path / "model.safetensors")
    add_to_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert relative_error(logits(tmp_path, None), expected := model(IDS).logits) < 5e-5
    path = to_gguf(tmp_path, "q8_0")
    kinds = {t.tensor_type for t in gguf.GGUFReader(path).tensors if t.name.endswith("exps.weight")}
    assert kinds == {Type.MXFP4}
    for name in (tmp_path, path):
        assert median_error(logits(name), expected) < 0.05


@pytest.mark.parametrize(
    ("family", "outer", "body", "head"),
    [
        ("qwen3_5_text", "qwen3_5", "model.language_model.", "lm_head."),
        ("gemma4_text", "gemma4", "model.language_model.", "lm_head."),
        ("ministral3", "mistral3", "language_model.model.", "language_model.lm_head."),
    ],
)
def test_a_multimodal_checkpoint_is_its_text_model(
    family, outer, body, head, tmp_path, caplog, monkeypatch
):
    model, _ = save_language_model(tmp_path, family)
    tensors = {
        (body + key.removeprefix("model.") if key.startswith("model.") else head + "weight"): tensor
        for key, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(
        tensors | {"model.visual.blocks.0.weight": torch.ones(3)}, tmp_path / "model.safetensors"
    )
    text = json.loads((tmp_path / "config.json").read_text())
    config = transformers.AutoConfig.for_model(
        outer, text_config=text, architectures=["XForConditionalGeneration"]
    )
    config.save_pretrained(tmp_path)
    monkeypatch.setattr("bitlean.integrations.transformers.model_sizes.check_sizes", lambda _: None)
    assert generates(str(tmp_path))
    assert relative_error(logits(tmp_path, None), expected := model(IDS).logits) < 5e-5
    assert "only its text model is loaded" in caplog.text
    trained = load_pretrained(str(tmp_path), "ForCausalLM").model
    assert relative_error(trained(IDS).logits.detach(), expected) < 1e-6


def test_a_chat_with_gpt_oss_shows_only_the_final_channel(tmp_path):
    _, tokenizer = save_language_model(tmp_path, "gpt_oss")
    tokenizer.add_tokens(
        ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"], special_tokens=True
    )
    tokenizer.save_pretrained(tmp_path)
    reply = "<|channel|>analysis<|message|>so final<|end|><|start|>assistant"
    reply += "<|channel|>final<|message|>"
    decoder = scripted(Decoder.from_pretrained(tmp_path), tokenizer(f"{reply}the film").input_ids)
    assert decoder.chat([{"role": "user", "content": "a"}]) == "the film"
