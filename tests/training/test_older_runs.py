"""An unfinished run of any version resumes, on the rows that it began with."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

from bitlean.cli.main import main
from bitlean.training.options import Options
from bitlean.training.output_folder import OutputFolder
from tests.cli.test_commands import signal_at, weights
from tests.data.files import write
from tests.helpers import assert_same
from tests.tiny_models import WORDS, save_tiny_model, tiny_config

CHATS = [
    {
        "system": "so",
        "messages": [
            {"role": "user", "content": word},
            {"role": "assistant", "content": "a", "reasoning_content": "the"},
        ],
    }
    for word in WORDS * 3
]
# Texts recur, and two stray quotes are around an empty note.
TABLE = "note\ttext\tlabel\n" + "".join(f"n\t{w}\t{len(w) % 2}\n" for w in WORDS * 3)
TABLE += 'n\t"so\t0\n\tgreat"\t1\n'
# Each with the digest that version 1's own code recorded for it.
RUNS = {
    "classification": (
        "bert",
        "rows.tsv",
        TABLE,
        "5cd549433ea2aab2945c3ec2e73a52c50176712f8a711578c958d053537c1999",
    ),
    "causal-lm": (
        "llama",
        "chats.jsonl",
        "\n".join(map(json.dumps, CHATS)),
        "d54f9576f285ba86afa750b08b9642c5f2398fb2c677beedd1a169379796139c",
    ),
}


def prepare(folder, task):
    kind, name, content, _ = RUNS[task]
    (config := tiny_config(kind)).update({"max_position_embeddings": 64})
    auto_class = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    base = save_tiny_model(folder / "base", model=auto_class.from_config(config))
    return ["finetune", str(base), str(write(folder, content, name)), "--task", task]


@pytest.mark.parametrize("task", RUNS)
def test_it_keeps_its_rows_and_its_split(tmp_path, monkeypatch, task):
    command = [*prepare(tmp_path, task), "--batch-size", "8", "--epochs", "1", "-o"]
    out, straight, load = tmp_path / "out", tmp_path / "straight", Options.reading
    with mock.patch.object(Options, "reading", lambda options, legacy: load(options, True)):
        assert main([*command, str(straight)]) == 0
        signal_at(monkeypatch, 1)
        assert main([*command, str(out)]) == 130
    assert main([*command, str(out), "--resume"]) == 1  # in version 2, these are other rows

    checkpoint = OutputFolder(out).latest_checkpoint()
    (checkpoint / "checksums.json").unlink()
    record = json.loads((path := checkpoint.with_name("bitlean_finetune.json")).read_text())
    assert record["settings"]["data"] == RUNS[task][3]
    path.write_text(json.dumps(record | {"format_version": 1}))
    assert main([*command, str(out), "--resume"]) == 0
    assert_same(weights(out), weights(straight))


@pytest.mark.parametrize(("run", "flags"), [("whole", []), ("lora", ["--lora", "2"])])
def test_a_frozen_checkpoint_of_trainer_ends_where_trainer_did(tmp_path, monkeypatch, run, flags):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("runs_v1"), tmp_path / "runs"))
    flags = [*flags, "--batch-size", "8", "--epochs", "2", "--lr", "0.01", "--precision", "fp32"]
    assert main(["finetune", "base", "rows.csv", "-o", run, "--resume", *flags]) == 0
    # A key's bias has only noise for a gradient, and version 1 saved an adapter without its head.
    unlike = ("key.bias", *["classifier"] * (run == "lora"))
    found, expected = weights(Path(run)), load_file(f"{run}_finished.safetensors")
    for name in (name for name in expected if not any(part in name for part in unlike)):
        torch.testing.assert_close(found[name], expected[name], rtol=0, atol=5e-5)


def test_a_frozen_run_of_version_3_goes_on_into_its_second_round(tmp_path, monkeypatch):
    here = Path(__file__).parent
    monkeypatch.chdir(shutil.copytree(here / "runs_v1", tmp_path / "runs"))
    shutil.copytree(here / "run_v3", "run")
    assert main(["finetune", "base", "rows.csv", "-o", "run", "--resume"]) == 0
    found, expected = weights(Path("run")), load_file(here / "run_v3_finished.safetensors")
    for name in (name for name in expected if "key.bias" not in name):
        torch.testing.assert_close(found[name], expected[name], rtol=0, atol=5e-4)
