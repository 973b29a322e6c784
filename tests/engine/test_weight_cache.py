"""Whatever happens to the cache or to a source, the result is that of no cache."""

import errno
import json
import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import transformers
from safetensors.numpy import load_file, save_file

from bitlean.cli.main import main
from bitlean.decoder import Decoder
from bitlean.encoder import Encoder
from bitlean.engine import choice, weight_cache
from bitlean.engine.language_model import Chunk
from tests.decoder.language_models import save_language_model
from tests.helpers import INSTRUCTION_SETS, use_kernels
from tests.tiny_models import save_encoder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BITLEAN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    save_language_model(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def conversions(monkeypatch):
    calls, read = [], choice.read_body
    monkeypatch.setattr(choice, "read_body", lambda *given: calls.append(given) or read(*given))
    return calls


def logits(model, *quant):
    loaded = Decoder.from_pretrained(model, *quant).generator.model
    return loaded.step([Chunk([5, 6, 7], loaded.memories.new())])


def assert_as_without(model, *quant):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BITLEAN_CACHE", "off")
        expected = logits(model, *quant)
    np.testing.assert_array_equal(found := logits(model, *quant), expected)
    return found


@pytest.mark.parametrize("quant", ["int8", "int4", "nf4", None])
def test_a_second_start_converts_nothing(model, cache, conversions, quant):
    first = assert_as_without(model, quant)
    conversions.clear()
    np.testing.assert_array_equal(logits(model, quant), first)
    assert not conversions and len([*cache.iterdir()]) == 1
    assert cache.stat().st_mode & 0o077 == 0


def test_an_encoder_from_the_cache_embeds_and_saves_the_same(tmp_path, conversions):
    save_encoder(tmp_path / "model")
    first, second = (Encoder.from_pretrained(tmp_path / "model") for _ in range(2))
    assert len(conversions) == 1
    second.save_pretrained(tmp_path / "saved")
    for other in (second, Encoder.from_pretrained(tmp_path / "saved")):
        np.testing.assert_array_equal(other.embed("a great film"), first.embed("a great film"))


def test_each_scheme_and_instruction_set_gets_its_own(model):
    for name in INSTRUCTION_SETS:
        with use_kernels(name):
            assert not np.array_equal(*(assert_as_without(model, q) for q in ("int8", "int4")))


def test_a_changed_source_is_never_served(model, cache):
    path, seen = model / "model.safetensors", [logits(model).tobytes()]
    for turn in range(5):  # in place, at once, with the same size and the same time of writing
        status = path.stat()
        with path.open("r+b") as file:
            file.seek(-64, os.SEEK_END)
            file.write(np.full(16, turn, np.float32).tobytes())
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        seen.append(logits(model).tobytes())
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    seen.append(assert_as_without(model).tobytes())
    assert len(set(seen)) == 7 and len([*cache.iterdir()]) == 1


def test_a_changed_adapter_or_base_is_never_served(model, tmp_path):
    base, adapter = transformers.AutoModelForCausalLM.from_pretrained(model), tmp_path / "adapter"
    peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).save_pretrained(adapter)
    seen, config = [logits(adapter).tobytes()], adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 99}))
    seen.append(assert_as_without(adapter).tobytes())
    for path in (adapter / "adapter_model.safetensors", model / "model.safetensors"):
        save_file({key: 2 * array for key, array in load_file(path).items()}, path)
        seen.append(assert_as_without(adapter).tobytes())
    assert len(set(seen)) == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
        lambda data: data.replace(b'"float32"', b'"float16"'),
    ],
)
def test_a_damaged_entry_is_made_again(model, cache, damage):
    expected = logits(model)
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(whole := entry.read_bytes()))
    np.testing.assert_array_equal(logits(model), expected)
    assert entry.read_bytes() == whole


def test_it_may_be_deleted_under_a_running_model(model, cache):
    decoder = Decoder.from_pretrained(model)
    before = decoder.generate("the", max_new_tokens=9, reuse_prefix=False)
    shutil.rmtree(cache)
    assert decoder.generate("the", max_new_tokens=9, reuse_prefix=False) == before
    assert_as_without(model)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_folder_that_cannot_be_written(model, cache, monkeypatch, number):
    def fail(file, key, pack, room):
        file.write(b"the start")
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(weight_cache, "_write_entry", fail)
    assert_as_without(model)
    assert not [*cache.iterdir()]
    monkeypatch.setenv("BITLEAN_CACHE", str(model / "config.json" / "no folder"))
    assert_as_without(model)


def test_it_keeps_to_its_size_and_to_its_own_files(
    model, cache, tmp_path, monkeypatch, conversions
):
    logits(model)
    (first,) = cache.iterdir()
    (cache / "notes.txt").write_bytes(bytes(10**6))
    monkeypatch.setenv("BITLEAN_CACHE_SIZE", f"{2.5 * first.stat().st_size / 1000} kB")
    for name in "ab":
        logits(shutil.copytree(model, tmp_path / name))
        logits(model)  # which makes it the latest
    assert len(conversions) == 3 and first.exists() and len([*cache.iterdir()]) == 3
    monkeypatch.setenv("BITLEAN_CACHE_SIZE", "1KiB")
    assert_as_without(model, "int4")
    assert [path.name for path in cache.iterdir()] == ["notes.txt"]
    monkeypatch.setenv("BITLEAN_CACHE_SIZE", "a lot")
    with pytest.raises(ValueError, match="BITLEAN_CACHE_SIZE is 'a lot'"):
        logits(model)


def test_several_start_at_once(model, cache):
    with ThreadPoolExecutor(4) as starters:
        found = {one.tobytes() for one in starters.map(logits, [model] * 8)}
    assert found == {assert_as_without(model).tobytes()} and len([*cache.iterdir()]) == 1


def test_off_writes_nothing(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("BITLEAN_CACHE", "OFF")
    monkeypatch.chdir(tmp_path)
    logits(model)
    assert [*tmp_path.iterdir()] == [model]
    monkeypatch.delenv("BITLEAN_CACHE")
    logits(model)
    assert main(["info"]) == 0 and str(tmp_path / "home" / "bitlean") in capsys.readouterr().out
    assert len([*(tmp_path / "home" / "bitlean").iterdir()]) == 1


def test_weights_are_converted_one_at_a_time(tmp_path):
    save_language_model(tmp_path, hidden_size=512, intermediate_size=2048, num_hidden_layers=4)
    Decoder.from_pretrained(tmp_path)  # which imports all that it needs
    tracemalloc.start()
    Decoder.from_pretrained(tmp_path, "int4")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * 512 * 2048 * 4 < (tmp_path / "model.safetensors").stat().st_size / 7
