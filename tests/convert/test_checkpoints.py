import json
import math
import shutil
from pathlib import Path

import bitsandbytes
import pytest
import safetensors.torch
import torch
from torch import nn

import bitlean
from bitlean.convert import files
from tests.helpers import SCHEMES, assert_same, relative_error
from tests.tiny_models import TiedModel

IDS = torch.tensor([[1, 5, 9], [2, 2, 0]])
FILE = "bitlean.safetensors"


def on_meta():
    with torch.device("meta"):
        return TiedModel()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("embeddings", [False, True])
def test_a_saved_model_comes_back_exactly(tmp_path, scheme, embeddings):
    model = bitlean.quantize(TiedModel(), scheme, embeddings=embeddings)
    bitlean.save(model, tmp_path / "new" / "folder")
    for target in (TiedModel(), on_meta(), bitlean.quantize(TiedModel(), "fp4", embeddings=True)):
        assert bitlean.load(target, tmp_path / "new" / "folder") is target
        assert_same(target.state_dict(), model.state_dict())
        assert_same(target(IDS), model(IDS))
        assert target.head.weight is target.table.weight
        assert type(target.body) is type(model.body)
    assert [path.name for path in (tmp_path / "new" / "folder").iterdir()] == [FILE]
    assert "head.weight" not in safetensors.torch.load_file(tmp_path / "new" / "folder" / FILE)


def test_a_float_checkpoint_is_quantized_by_a_quantized_model(tmp_path):
    bitlean.save(model := TiedModel(), tmp_path)
    expected = bitlean.quantize(model, "nf4")(IDS)
    for target in (TiedModel(), on_meta()):
        assert_same(bitlean.load(bitlean.quantize(target, "nf4"), tmp_path)(IDS), expected)


def test_a_loaded_model_does_not_depend_on_its_file(tmp_path):
    bitlean.save(model := bitlean.quantize(TiedModel()), tmp_path)
    loaded = bitlean.load(on_meta(), tmp_path)
    with (tmp_path / FILE).open("r+b") as file:
        file.write(bytes((tmp_path / FILE).stat().st_size))
    assert_same(loaded(IDS), model(IDS))


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    bitlean.save(TiedModel(), tmp_path)
    before = (tmp_path / FILE).read_bytes()

    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(files, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        bitlean.save(TiedModel(), tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def edit_layout(**changes):
    def edit(state):
        record = json.loads(bytes(state["body.weight_layout"].tolist())) | changes
        state["body.weight_layout"] = torch.tensor(
            list(json.dumps(record).encode()), dtype=torch.uint8
        )

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_layout(version=3), "format version 3.*upgrade bitlean"),
        (edit_layout(rows=2**40), "1 to 16,777,216"),
        (edit_layout(rows=255), "'codes' should be"),
        (edit_layout(rows="256"), "gives rows as"),
        (edit_layout(rotation=48), "rotation of 48"),
        (edit_layout(padding=3), "contradicts"),
        (edit_layout(run_norm=0), "run norm"),
        (edit_layout(scheme="int2"), "no scheme"),
        (edit_layout(transposed=None), "record is damaged"),
        (lambda state: state["body.weight_layout"].zero_(), "not the bytes of a JSON"),
        (lambda state: state["body.weight_float_columns"].fill_(256), "lie outside"),
        (lambda state: state["body.weight_scales"].fill_(torch.nan), "not all finite"),
        (lambda state: state.pop("body.weight_scales"), "'scales' is missing"),
        (lambda state: state.pop("body.weight"), "codes are missing"),
        (lambda state: state.pop("gain"), "it lacks gain"),
        (lambda state: state.update(gain=torch.zeros(3)), r"gain is \(3,\)"),
        (lambda state: state.update(extra=torch.zeros(3)), "the model has no extra"),
    ],
)
def test_a_wrong_checkpoint_is_named_and_changes_nothing(tmp_path, damage, message):
    state = {k: v.clone() for k, v in bitlean.quantize(TiedModel()).state_dict().items()}
    damage(state)
    safetensors.torch.save_file(state, tmp_path / FILE)
    model = TiedModel()
    before = model(IDS)
    with pytest.raises(ValueError, match=f"{FILE}.*{message}"):
        bitlean.load(model, tmp_path)
    assert_same(model(IDS), before)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "damaged or incomplete"),
        (lambda data: b"", "damaged or incomplete"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b'{\\"version\\": 1', b'{\\"version\\": 7'), "upgrade bitlean"),
    ],
)
def test_damaged_bytes(tmp_path, damage, message):
    bitlean.save(bitlean.quantize(TiedModel()), tmp_path)
    (tmp_path / FILE).write_bytes(damage((tmp_path / FILE).read_bytes()))
    with pytest.raises(ValueError, match=f"{FILE}.*{message}"):
        bitlean.load(TiedModel(), tmp_path)


def test_pickles_are_not_read(tmp_path):
    torch.save(TiedModel().state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="Pickled weights"):
        bitlean.load(TiedModel(), tmp_path)


def sample_model():
    layers = {scheme: nn.Linear(260, 3) for scheme in [*SCHEMES[:6], "plain-nf4"]}
    return nn.ModuleDict(layers | {"expected": nn.Embedding(len(layers) * 3, 260)})


def test_the_frozen_sample_of_version_1(tmp_path, matrix_kernels):
    shutil.copy(Path(__file__).with_name("weights_v1.safetensors"), tmp_path / FILE)
    *layers, expected = bitlean.load(sample_model(), tmp_path).values()
    input = torch.randn(8, 260)
    for layer, values in zip(layers, expected.weight.split(3), strict=True):
        assert_same(layer.weight.dequantize(), values)
        assert relative_error(layer(input), input @ values.T + layer.bias) < 0.02


def test_the_frozen_sample_of_int4(tmp_path, matrix_kernels):
    shutil.copy(Path(__file__).with_name("int4_v1.safetensors"), tmp_path / FILE)
    layer, expected = bitlean.load(nn.Sequential(nn.Linear(40, 17), nn.Embedding(17, 40)), tmp_path)
    assert layer.weight.scheme == "int4"
    assert_same(layer.weight.dequantize(), expected.weight)


def test_the_frozen_sample_of_ggufs_types(tmp_path):
    shutil.copy(Path(__file__).with_name("gguf_types_v1.safetensors"), tmp_path / FILE)
    schemes = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]
    schemes += ["int4", "iq4_xs", "mxfp4"]
    model = nn.ModuleDict({scheme: nn.Linear(256, 2, bias=False) for scheme in schemes})
    model["expected"] = nn.Embedding(2 * len(schemes), 256)  # by the package gguf
    *layers, expected = bitlean.load(model, tmp_path).values()
    assert [layer.weight.scheme for layer in layers] == schemes
    assert_same(torch.cat([layer.weight.dequantize() for layer in layers]), expected.weight)


THEIRS = {
    "int8": lambda *sizes: bitsandbytes.nn.Linear8bitLt(*sizes, has_fp16_weights=False),
    "nf4": lambda *sizes: bitsandbytes.nn.Linear4bit(*sizes, True, None, False, "nf4"),
    "nested nf4": lambda *sizes: bitsandbytes.nn.Linear4bit(*sizes, quant_type="nf4"),
    "nested fp4": bitsandbytes.nn.Linear4bit,
    "in bf16": lambda *sizes: bitsandbytes.nn.Linear4bit(*sizes, quant_storage=torch.bfloat16),
}


@pytest.mark.parametrize("kind", THEIRS)
@pytest.mark.parametrize("sizes", [(256, 130), (96, 10), (127, 4)])
def test_bitsandbytes_files_keep_their_values(tmp_path, kind, sizes):
    theirs = nn.Sequential(THEIRS[kind](*sizes)).to("cpu")
    safetensors.torch.save_file(state := theirs.state_dict(), tmp_path / "model.safetensors")
    if kind == "int8":
        expected = state["0.weight"] * state["0.SCB"][:, None] / 127
        built = bitlean.nn.Linear8bitLt(*sizes, has_fp16_weights=False)
    else:
        weight = theirs[0].weight
        # As one row: with AVX-512 it takes the wrong scale where a block runs on into the next.
        shape, weight.quant_state.shape = weight.quant_state.shape, (1, math.prod(sizes))
        expected = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
        expected = expected.view(shape)
        built = bitlean.nn.Linear4bit(*sizes, quant_type=weight.quant_type)
    nn.Sequential(built).load_state_dict(state)
    loaded = bitlean.load(nn.Sequential(nn.Linear(*sizes)), tmp_path)
    bitlean.save(loaded, tmp_path)
    again = bitlean.load(nn.Sequential(nn.Linear(*sizes)), tmp_path)
    input = torch.randn(9, sizes[0])
    for ours in (built, loaded[0], again[0]):
        assert ours.weight.matrix.format.rotation == 1
        torch.testing.assert_close(ours.weight.dequantize(), expected, rtol=3e-7, atol=0)
        assert relative_error(ours(input), input @ expected.T + state["0.bias"]) < 0.03
