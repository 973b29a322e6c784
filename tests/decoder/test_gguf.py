import json
import os
import struct
from pathlib import Path

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import bitlean
from bitlean.backends.arrays import to_matrix
from bitlean.checkpoints.gguf import blocks as gguf_blocks
from bitlean.checkpoints.gguf.blocks import from_blocks, to_blocks
from bitlean.checkpoints.opening import open_decoder
from bitlean.checkpoints.rounding import quantized
from bitlean.cli.main import main
from bitlean.decoder import Decoder
from bitlean.errors import CheckpointError
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.numerics.schemes import format_for
from bitlean.ops.linear import backward_now, linear_now
from tests.decoder.language_models import (
    STORABLE,
    TEXT,
    byte_level,
    divergence,
    save_language_model,
    sentencepiece,
)
from tests.helpers import KERNELS, assert_same, exact_in_groups, relative_error, use_kernels

TYPES = gguf.GGMLQuantizationType
BLOCK_TYPES = {kind.name: kind for kind in gguf_blocks.TYPES.values() if kind.read}
IDS = torch.arange(5, 290, 4)[None]
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def convert(source, output, quant, *flags):
    return main(["convert", str(source), "-o", str(output), "--quant", quant, *map(str, flags)])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model, _ = save_language_model(folder)
    assert convert(folder, folder / "q8.gguf", "q8_0") == 0
    return folder, model


def random_blocks(kind, rows, columns):
    weights, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    blocks = torch.randint(256, (rows, columns // weights, size), dtype=torch.uint8)
    count = 2 if kind in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K") else 1
    first = size - 2 * count if kind in ("Q2_K", "Q3_K", "Q6_K") else 0
    if kind == "MXFP4":
        blocks[..., 0] = torch.randint(115, 122, blocks.shape[:2])
    else:
        scales = torch.randn(*blocks.shape[:2], count) / 999
        blocks[..., first : first + 2 * count] = scales.half().view(torch.uint8)
    return blocks


def matrix_of(kind, blocks):
    return to_matrix(from_blocks(BLOCK_TYPES[kind], blocks.flatten(1).numpy()))


def test_types_are_those_of_the_package():
    for number, kind in gguf_blocks.TYPES.items():
        assert TYPES(number).name == kind.name
        assert gguf.GGML_QUANT_SIZES[number] == (kind.weights, kind.size)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_each_type_keeps_its_values_and_multiplies(kind):
    blocks = random_blocks(kind, 53, 512)
    expected = torch.from_numpy(gguf.dequantize(blocks.flatten(1).numpy(), TYPES[kind]))
    matrix = matrix_of(kind, blocks)
    assert_same(matrix.decode(torch.float32), expected)
    for name in KERNELS:
        for rows in (1, 7):
            input, grad = exact_in_groups(rows, 512), torch.randn(rows, 53)
            with use_kernels(name):
                assert relative_error(linear_now(input, matrix), input @ expected.T) < 2e-6, name
                assert relative_error(backward_now(grad, matrix), grad @ expected) < 2e-6, name


@pytest.mark.parametrize("kind", BLOCK_TYPES)
@pytest.mark.parametrize("pair", [(0, 0), (255, 255), (0, 255)])
def test_the_greatest_sums_do_not_overflow(kind, pair):
    if kind == "MXFP4":  # whose greatest value has the code 7
        pair = [byte or 0x77 for byte in pair]
    matrix = matrix_of(kind, random_blocks(kind, 16, 256))
    matrix.parts["codes"].view(-1, 2)[:] = torch.tensor(pair)
    input = torch.tensor([1.0, 1.0 if pair[0] == pair[1] else -1.0]).repeat(5, 128)
    for name in KERNELS:
        with use_kernels(name):
            expected = input @ matrix.decode(torch.float32).T
            # IQ4_NL's inputs can get codes of 15.6, which all round up. An overflow loses half.
            assert relative_error(linear_now(input, matrix), expected) < 0.025, name


@pytest.mark.parametrize(
    ("kind", "error"), [("IQ4_NL", 0.08), ("Q4_0", 0.09), ("Q6_K", 0.02), ("Q8_0", 0.006)]
)
def test_written_blocks_are_what_the_package_reads(kind, error):
    matrix = quantized((weight := torch.randn(21, 512)).numpy(), BLOCK_TYPES[kind].kind)
    read = gguf.dequantize(to_blocks(matrix), TYPES[kind])
    assert_same(torch.from_numpy(read), to_matrix(matrix).decode(torch.float32))
    assert relative_error(torch.from_numpy(read), weight) < error


@pytest.mark.parametrize(
    ("family", "backend", "more"),
    [
        ("llama", sentencepiece, {"attention_bias": True}),
        ("llama", byte_level, {"rope_parameters": LLAMA3, "max_position_embeddings": 9000}),
        ("qwen2", byte_level, {}),
        (
            "qwen3",
            byte_level,
            {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6}},
        ),
        ("gemma3_text", sentencepiece, {}),
    ],
)
def test_a_model_comes_back_from_its_file(family, backend, more, tmp_path):
    model, _ = save_language_model(tmp_path, family, backend, **STORABLE[family] | more)
    path, tokenizer = tmp_path / "m.gguf", transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert convert(tmp_path, path, "f16") == 0
    decoder = Decoder.from_pretrained(path, None)
    assert relative_error(decoder(IDS).logits, model(IDS).logits) < 3e-3
    for text in (TEXT, " two  spaces<|im_end|>", ""):
        assert decoder.generator.prompts.of_text(text) == tokenizer(text).input_ids
    assert open_decoder(path).tokenization.template == tokenizer.chat_template
    assert decoder.generator.end_ids[0] == 3
    if not more.get("attention_bias"):  # which transformers' reader lacks
        theirs = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, gguf_file="m.gguf", config=model.config, dtype=torch.float32
        )
        assert relative_error(theirs(IDS).logits, model(IDS).logits) < 3e-3


def test_what_gguf_cannot_describe_is_refused(tmp_path, capsys):
    save_language_model(tmp_path, "qwen2")
    assert convert(tmp_path, tmp_path / "m.gguf", "f16") == 1
    assert "sliding windows" in capsys.readouterr().err and not [*tmp_path.glob("m.*")]


def test_a_file_of_mixed_types_runs_without_rounding_again(tmp_path):
    save_language_model(tmp_path, hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    assert convert(tmp_path, tmp_path / "f16.gguf", "f16") == 0
    reader, writer = (
        gguf.GGUFReader(tmp_path / "f16.gguf"),
        gguf.GGUFWriter(tmp_path / "m.gguf", "llama"),
    )
    for name, field in [*reader.fields.items()][4:]:
        writer.add_key_value(name, field.contents(), field.types[0])
    kinds = iter(["Q4_K", "Q5_K", "BF16", "Q6_K", "IQ4_XS", "Q5_0", "Q4_1", "IQ4_NL", "Q6_K"])
    for tensor in reader.tensors:
        if tensor.data.ndim == 1:
            writer.add_tensor(tensor.name, tensor.data)
            continue
        if (kind := next(kinds)) == "BF16":
            data = gguf.quantize(tensor.data.astype(np.float32), TYPES.BF16)
        else:
            blocks = random_blocks(kind, *tensor.data.shape)
            if kind.endswith(("K", "XS")):  # or its weights would be huge
                scales = slice(208, 210) if kind == "Q6_K" else slice(0, 2)
                blocks[..., scales] = torch.tensor([5e-5]).half().view(torch.uint8)
            data = blocks.flatten(1).numpy()
        writer.add_tensor(tensor.name, data, raw_dtype=TYPES[kind])
    for step in ("write_header_to_file", "write_kv_data_to_file", "write_tensors_to_file", "close"):
        getattr(writer, step)()
    floats = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file="m.gguf", dtype=torch.float32
    )
    expected = floats(IDS).logits
    assert (
        relative_error(Decoder.from_pretrained(tmp_path / "m.gguf", None)(IDS).logits, expected)
        < 1e-5
    )
    for name in KERNELS:
        with use_kernels(name):
            decoder = Decoder.from_pretrained(tmp_path / "m.gguf")
            assert relative_error(decoder(IDS).logits, expected) < 0.03, name


@pytest.mark.sampled(2)
@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
def test_calibration_helps_and_export_loses_nothing(family, tmp_path):
    model, tokenizer = save_language_model(
        source := tmp_path / "m", family, **STORABLE[family] | {"num_hidden_layers": 2}
    )
    (text := tmp_path / "text.txt").write_text(TEXT * 40)
    ids, errors = torch.tensor([tokenizer(TEXT * 3).input_ids]), []
    for flags in (["--no-calibration"], ["--calibration", text]):
        assert convert(source, tmp_path / "q", "int4", "--overwrite", *flags) == 0
        errors.append(
            divergence(Decoder.from_pretrained(tmp_path / "q", None)(ids).logits, model(ids).logits)
        )
    assert errors[1] < errors[0] / 3
    assert convert(tmp_path / "q", tmp_path / "q.gguf", "iq4_nl") == 0
    before, after = (open_decoder(tmp_path / name).tensors for name in ("q", "q.gguf"))
    key = "model.layers.1.self_attn.k_proj.weight"
    np.testing.assert_equal(after[key].read().parts, before[key].read().parts)


@pytest.mark.parametrize("kind", ["iq4_nl", "q4_0"])
def test_calibration_on_the_models_own_text(kind, saved, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("bitlean.convert.calibration_text.LENGTH", 48)
    errors, path, ids = [], tmp_path / "m.gguf", torch.randint(5, 290, (20, 48))
    for flags in (["--no-calibration"], ["--overwrite"]):
        assert convert(saved[0], path, kind, *flags) == 0
        errors.append(divergence(Decoder.from_pretrained(path)(ids).logits, saved[1](ids).logits))
    assert errors[1] < 0.9 * errors[0] and "Calibrating: 100%" in capsys.readouterr().err
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert kinds.pop("output.weight") == "Q8_0" and {*kinds.values()} == {"F32", kind.upper()}


def test_from_gguf_through_lora_and_back(saved, tmp_path):
    asked = [{"role": "user", "content": "the film"}]
    rows = [{"messages": [*asked, {"role": "assistant", "content": "so great"}]}] * 4
    base, output = saved[0] / "q8.gguf", tmp_path / "tuned"
    bitlean.finetune(base, rows, output, "causal-lm", 30, holdout=0, lora=8, lr=1e-2)
    for index, source in enumerate((output, output / "adapter")):
        assert convert(source, path := tmp_path / f"{index}.gguf", "q8_0") == 0
        assert Decoder.from_pretrained(path).chat(asked) == "so great"
    recipe = (tmp_path / "1.Modelfile").read_text()
    assert recipe.startswith('FROM "./1.gguf"\nTEMPLATE') and 'stop "<|im_end|>"' in recipe
    assert '{{ else }}{{ "<|im_start|>user\\n" }}' in recipe
    with pytest.raises(ValueError, match="quantized already: give --lora"):
        bitlean.finetune(base, rows, tmp_path / "whole", "causal-lm", holdout=0)


def test_an_adapter_of_peft(saved, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(saved[0])
    options = {"init_lora_weights": False, "use_rslora": True, "modules_to_save": ["lm_head"]}
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["q_proj", "up_proj"], **options)
    )
    model.lm_head.modules_to_save["default"].weight.data *= 2
    model.save_pretrained(tmp_path)
    assert (
        relative_error(Decoder.from_pretrained(tmp_path, None)(IDS).logits, model(IDS).logits)
        < 1e-5
    )
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"use_dora": True}))
    with pytest.raises(NotImplementedError, match="use_dora"):
        Decoder.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--quant", "nf4", "--layout", "gguf"], "GGUF has no nf4"),
        (["--quant", "q4_0", "--layout", "encoder"], "add --layout gguf"),
        (["--calibration", "short.txt"], "only int4"),
        (["--quant", "q4_0", "--calibration", "short.txt"], "calibrating needs 1,024"),
        (["--heads"], "takes no --heads"),
        (["-o", "short.txt", "--layout", "gguf"], "add --overwrite"),
    ],
)
def test_flags_that_do_not_fit(flags, message, saved, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text(TEXT)
    assert main(["convert", str(saved[0]), "-o", "m.gguf", *flags]) == 1
    assert message in capsys.readouterr().err and len([*tmp_path.iterdir()]) == 1


def patched(data, after, skip, layout, value):
    place = data.index(after) + len(after) + skip
    return data[:place] + struct.pack(layout, value) + data[place + struct.calcsize(layout) :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "does not start as"),
        (lambda data: data[:500], "past its end"),
        (lambda data: data[:-40], "output.weight ends at"),
        (lambda data: patched(data, b"GGUF", 0, "<I", 9), "version 9"),
        (lambda data: patched(data, b"GGUF", 4, "<Q", 2**60), "tensors, over the limit"),
        (lambda data: patched(data, b"ggml.tokens", 8, "<Q", 2**40), "strings, over the limit"),
        (lambda data: patched(data, b"ggml.tokens", 16, "<Q", 2**63), "past its end"),
        (lambda data: patched(data, b"token_embd.weight", 12, "<Q", 2**62), "ends at"),
        (lambda data: patched(data, b"token_embd.weight", 20, "<I", 10), "in Q2_K, which no"),
        (lambda data: patched(data, b"token_embd.weight", 20, "<I", 999), "type 999"),
        (lambda data: patched(data, b"token_embd.weight", 24, "<Q", 64), "overlaps"),
        (lambda data: patched(data, b"token_embd.weight", 24, "<Q", 2**64 - 32), "ends at"),
        (lambda data: patched(data, b"feed_forward_length", 4, "<I", 96), "its keys call for"),
        (lambda data: patched(data, b"block_count", 4, "<I", 3), "lacks 'blk.2"),
        (lambda data: patched(data, b"block_count", 4, "<I", 1), "no use for its blk.1"),
        (lambda data: data.replace(b"llama", b"mamba"), "architecture 'mamba'"),
        (lambda data: data.replace(b"smollm", b"falcon"), "rule 'falcon'"),
        (lambda data: data[:-34] + b"\xff" * 34, "not all finite"),
    ],
)
def test_damage_is_named(damage, message, saved, tmp_path):
    (path := tmp_path / "bad.gguf").write_bytes(damage((saved[0] / "q8.gguf").read_bytes()))
    with pytest.raises((CheckpointError, NotImplementedError), match=message) as caught:
        Decoder.from_pretrained(path)
    assert "bad.gguf" in str(caught.value)


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)))
@given(data=st.data())
def test_no_header_crashes_the_reader(data, saved):
    content = bytearray((saved[0] / "q8.gguf").read_bytes())
    end = content.index(b"output.weight") + 60
    places = st.integers(0, 700) | st.integers(0, end) | st.integers(end - 2200, end)
    for place, byte in data.draw(
        st.dictionaries(places, st.integers(0, 255), min_size=1, max_size=3)
    ).items():
        content[place] = byte
    (path := saved[0] / "fuzzed.gguf").write_bytes(content)
    try:
        assert Decoder.from_pretrained(path)([[5, 6]]).logits.shape[:2] == (1, 2)
    except (CheckpointError, NotImplementedError) as error:
        assert "fuzzed.gguf" in str(error)


def test_int4_refuses_what_its_scales_cannot_hold():
    with pytest.raises(ValueError, match=r"float16 scales.*1e\+08"):
        QuantizedWeight.from_floats(torch.full((2, 32), 1e8), format_for("int4", 2, 32))


@pytest.mark.parametrize("name", ["byte_level_v1", "sentencepiece_v1", "with_differences_v1"])
def test_the_frozen_files_still_open(name):
    path = Path(__file__).with_name(f"{name}.gguf")
    expected = json.loads(path.with_suffix(".json").read_text("utf-8"))
    decoder = Decoder.from_pretrained(path, None)
    assert decoder.generator.prompts.of_text(expected["text"]) == expected["ids"]
    logits = decoder([expected["ids"]]).logits[0, -1, :8]
    assert relative_error(logits, torch.tensor(expected["logits"])) < 1e-4
