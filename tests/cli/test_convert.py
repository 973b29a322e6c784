import pytest
import torch
import transformers

import bitlean
from bitlean.cli.main import main
from bitlean.integrations.transformers import BitleanConfig
from tests.helpers import assert_same
from tests.tiny_models import save_tiny_model


@pytest.fixture
def source(tmp_path):
    return save_tiny_model(tmp_path / "float")


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


def test_it_writes_what_loading_would_quantize(source, tmp_path, capsys):
    target = tmp_path / "small"
    assert convert(source, "-o", target, "--quant", "nf4", "--skip", "pooler") == 0
    printed = capsys.readouterr()
    assert "6 layers in nf4, from " in printed.out
    assert "'pooler.dense'" in printed.err
    config = BitleanConfig("nf4", skip="pooler")
    expected = transformers.AutoModel.from_pretrained(source, quantization_config=config)
    assert_same(transformers.AutoModel.from_pretrained(target).state_dict(), expected.state_dict())
    assert transformers.AutoTokenizer.from_pretrained(target)("great").input_ids == [2, 4, 3]


def test_a_bitsandbytes_model_is_kept_as_it_is(source, tmp_path, capsys):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    theirs = transformers.AutoModel.from_pretrained(source, quantization_config=config)
    theirs.save_pretrained(tmp_path / "theirs")
    assert convert(tmp_path / "theirs", "-o", tmp_path / "ours", "--quant", "int8") == 1
    assert "is already fp4" in capsys.readouterr().err
    assert convert(tmp_path / "theirs", "-o", tmp_path / "ours") == 0
    ours, ids = transformers.AutoModel.from_pretrained(tmp_path / "ours"), torch.tensor([[2, 4, 3]])
    torch.testing.assert_close(ours(ids)[0], theirs(ids)[0], atol=0.01, rtol=0)


def test_overwrite_replaces_only_the_model(source, tmp_path, capsys):
    target = tmp_path / "small"
    assert convert(source, "-o", target) == 0
    (target / "notes.md").write_text("mine")
    assert convert(source, "-o", target, "--quant", "fp8") == 1
    assert "add --overwrite" in capsys.readouterr().err
    assert convert(source, "-o", target, "--quant", "fp8", "--overwrite") == 0
    assert (target / "notes.md").read_text() == "mine"
    assert "fp8" in str(bitlean.summary(transformers.AutoModel.from_pretrained(target)))
    assert convert(target, "-o", tmp_path / "twice") == 1
    assert "already quantized" in capsys.readouterr().err


def test_refusals_leave_nothing_behind(source, tmp_path, capsys):
    def refusal(*arguments):
        assert convert(*arguments) == 1
        assert sorted(path.name for path in tmp_path.iterdir()) == ["float"]
        return capsys.readouterr().err

    assert "in place" in refusal(source, "-o", source, "--overwrite")
    assert "is no folder" in refusal(tmp_path / "absent", "-o", tmp_path / "out")
    assert "names no module" in refusal(source, "-o", tmp_path / "out", "--skip", "nothing")
    weights = source / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-50])
    assert f"cannot load {weights}" in refusal(source, "-o", tmp_path / "out")
