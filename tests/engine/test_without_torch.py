"""The engine and its commands, in a process that must not import torch, or cannot."""

import subprocess
import sys

import pytest

from bitlean.cli.main import main
from tests.decoder.language_models import save_language_model
from tests.tiny_models import save_encoder

COMMANDS = """
import pickle, sys
from bitlean.cli.main import main
from bitlean.decoder import Decoder
from bitlean.encoder import Encoder
from bitlean.server import app, models

for line in (
    "info --device cpu",
    "embed encoder texts.txt -o vectors.npy --quant int4 --threads 1",
    "predict encoder texts.txt",
    "chat decoder --prompt hello --max-new-tokens 3 --quant int4",
    "chat m.gguf --prompt hello --max-new-tokens 3 --threads 2",
    "chat stored --prompt hello --max-new-tokens 3",
):
    assert main(line.split()) == 0, line
encoder = pickle.loads(pickle.dumps(Encoder.from_pretrained("encoder")))
encoder.save_pretrained("saved")
assert (Encoder.from_pretrained("saved").encode("a") == encoder.embed("a")).all()
assert encoder.config.hidden_size
assert Decoder.from_pretrained("m.gguf", None).generate("a", max_new_tokens=9)
served = [models.load(name, name)[0] for name in ("encoder", "m.gguf")]
assert [model.tasks[0] for model in served] == ["predict", "generate"]
assert not {"torch", "transformers"} & sys.modules.keys()
"""
REFUSALS = """
import importlib, sys
sys.modules["torch"] = None
import bitlean
from bitlean.cli.main import main
from bitlean.decoder import Decoder
from bitlean.encoder import Encoder

for call in (
    *(lambda name=name: getattr(bitlean, name) for name in bitlean.__all__),
    lambda: importlib.import_module("bitlean.switch"),
    lambda: importlib.import_module("bitlean.integrations.transformers"),
    lambda: Encoder.from_pretrained("encoder", "nf4"),
    lambda: Encoder.from_pretrained("encoder", device="cuda"),
    lambda: Encoder.from_pretrained("encoder")([[5]]),
    lambda: Encoder.from_pretrained("encoder").similarity([1], [1]),
    lambda: Decoder.from_pretrained("decoder")([[5]]),
):
    try:
        call()
    except ImportError as error:
        assert "needs torch: install bitlean with its torch extra" in str(error), error
    else:
        raise AssertionError(call)
for command in ("finetune", "evaluate", "bench", "convert"):
    assert main([command, "encoder"]) == 1
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_encoder(folder / "encoder", "ForSequenceClassification")
    save_language_model(folder / "decoder")[0].bfloat16().save_pretrained(folder / "decoder")
    for output, quant in (("m.gguf", "q8_0"), ("stored", "nf4")):
        assert (
            main(["convert", f"{folder}/decoder", "-o", f"{folder}/{output}", "--quant", quant])
            == 0
        )
    (folder / "texts.txt").write_text("a great film\nan awful book\n")
    return folder


def run(program, folder):
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_torch_is_not_imported(folder):
    assert run(COMMANDS, folder).stdout.count('"label"') == 2


def test_what_needs_torch_names_the_extra(folder):
    printed = run(REFUSALS, folder).stderr
    assert printed.count("its hf extra") == 3 and "convert needs torch" in printed
