"""A flipped bit in a quantized model's folder is refused, whoever saved it and whoever loads it."""

import pytest
import transformers

import bitlean
from bitlean.checkpoints.safetensors_file import SafetensorsFile
from bitlean.cli.main import main
from bitlean.decoder import Decoder
from bitlean.integrations.transformers import BitleanConfig
from tests.decoder.language_models import save_language_model

load = transformers.AutoModelForCausalLM.from_pretrained


def by_convert(source, target):
    assert main(["convert", str(source), "-o", str(target), "--quant", "int8"]) == 0


def by_quantize(source, target):
    bitlean.quantize(load(source), "nf4").save_pretrained(target, max_shard_size="100kB")


def by_from_pretrained(source, target):
    load(source, quantization_config=BitleanConfig("int4")).save_pretrained(save_directory=target)


@pytest.mark.parametrize("save", [by_convert, by_quantize, by_from_pretrained])
def test_a_flipped_bit_is_refused_by_its_tensors_name(tmp_path, save):
    _, tokenizer = save_language_model(tmp_path / "float")
    save(tmp_path / "float", folder := tmp_path / "quantized")
    tokenizer.save_pretrained(folder)
    for ending in ("mlp.up_proj.weight_scales", "mlp.up_proj.weight", "input_layernorm.weight"):
        key = f"model.layers.1.{ending}"
        file = next(
            f for f in map(SafetensorsFile, folder.glob("*.safetensors")) if key in f.stored
        )
        damaged = bytearray(whole := file.path.read_bytes())
        damaged[file.stored[key].offset] ^= 1
        file.path.write_bytes(damaged)
        for loader in (load, Decoder.from_pretrained):
            with pytest.raises(ValueError, match=f"checksum of {key} is wrong"):
                loader(folder)
        file.path.write_bytes(whole)
    assert Decoder.from_pretrained(folder).quant == load(folder).config.quantization_config.scheme


def test_a_float_model_and_other_files_stay_as_they_are(tmp_path):
    model, _ = save_language_model(tmp_path / "float")
    (other := tmp_path / "notes.safetensors").write_text("not even a checkpoint")
    bitlean.quantize(load(tmp_path / "float"), "int8").save_pretrained(tmp_path)
    model.save_pretrained(tmp_path / "again")
    first, second = (
        (tmp_path / name / "model.safetensors").read_bytes() for name in ("float", "again")
    )
    assert first == second and other.read_text() == "not even a checkpoint"
