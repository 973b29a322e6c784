import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from filelock import FileLock
from safetensors.torch import load_file

from bitlean import errors, optim
from bitlean.cli.main import main
from bitlean.training.output_folder import OutputFolder
from tests.helpers import assert_same
from tests.tiny_models import save_tiny_model

ROWS = [
    (f"{opening} {thing} was {word}", label)
    for opening, thing in itertools.product(["the", "a", "so the", "so so a"], ["film", "book"])
    for word, label in (("great", "liked"), ("awful", "disliked"))
] * 3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def data(tmp_path):
    (path := tmp_path / "data.csv").write_text("text,label\n" + "\n".join(map(",".join, ROWS)))
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def finetune(model, data, out):
    def run(*flags, model=model, out=out):
        common = ["-o", out, "--lr", "3e-3", "--batch-size", "8"]
        return main(list(map(str, ["finetune", model, data, *common, *flags])))

    return run


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("model_type", ["bert", "roberta", "gpt2"])
def test_the_model_learns_and_loads_in_plain_transformers(finetune, data, out, capsys, model_type):
    data.write_text(data.read_text() + "\n" + "great " * 40 + ",liked")
    base = save_tiny_model(out.with_name("base"), model_type)
    assert finetune("--epochs", 12, "--eval", data, model=base) == 0
    printed = capsys.readouterr()
    assert "accuracy: 1.0000 on 49 rows" in printed.out
    assert "fp32 AdamW" in printed.out
    assert "84/84" in printed.err
    assert "1 of 49 rows reach" in printed.err
    classify = transformers.pipeline("text-classification", out)
    found = classify(["a book was awful", "the film was great"])
    assert [item["label"] for item in found] == ["disliked", "liked"]
    assert {path.suffix for path in out.iterdir()} == {".json", ".safetensors", ".md", ""}


def test_pairs(finetune, data, capsys):
    pairs = [{"premise": "the film", "hypothesis": text, "label": label} for text, label in ROWS]
    data.write_text("\n".join(map(json.dumps, pairs)))
    assert finetune("--epochs", 12) == 0
    assert "accuracy: 1.0000 on 6 held-out rows" in capsys.readouterr().out


def test_every_training_flag_changes_the_model(finetune, out):
    finetune("--epochs", 1)
    flags = {"epochs": 2, "batch-size": 4, "lr": 1e-3, "weight-decay": 0.5, "max-length": 4}
    for flag, value in (flags | {"seed": 1, "optimizer": "torch", "holdout": 0}).items():
        finetune("--epochs", 1, f"--{flag}", value, out=out.with_name(flag))
        with pytest.raises(AssertionError):
            assert_same(weights(out.with_name(flag)), weights(out))


def test_a_head_that_knows_the_labels_keeps_their_ids(finetune, out):
    finetune("--epochs", 1)
    config = json.loads((out / "config.json").read_text())
    config["id2label"] = {"0": "LIKED", "1": "DISLIKED"}
    (out / "config.json").write_text(json.dumps(config))
    assert finetune("--epochs", 1, "--overwrite", model=out) == 0
    assert json.loads((out / "config.json").read_text())["label2id"] == {"liked": 0, "disliked": 1}


def signal_at(monkeypatch, step, kind=signal.SIGINT):
    steps, original = itertools.count(1), optim.AdamW8bit._step_parameters

    def counting(optimizer):
        original(optimizer)
        if next(steps) == step:
            os.kill(os.getpid(), kind)

    monkeypatch.setattr(optim.AdamW8bit, "_step_parameters", counting)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("step", "kind"), [(2, signal.SIGINT), (6, signal.SIGTERM), (9, signal.SIGINT)]
)
def test_an_interrupted_run_resumes_to_the_same_bits(
    finetune, out, monkeypatch, capsys, step, kind
):
    finetune(out=out.with_name("straight"))
    signal_at(monkeypatch, step, kind)
    assert finetune() == 130
    assert f"Step {step} is saved" in capsys.readouterr().err
    assert finetune() == 1
    assert "go on with --resume" in capsys.readouterr().err
    assert finetune("--resume", "--epochs", 5) == 1
    assert "epochs (13, now 5.0)" in capsys.readouterr().err
    assert finetune("--resume") == 0
    assert f"checkpoint-{step}" in capsys.readouterr().err
    assert_same(weights(out), weights(out.with_name("straight")))


@pytest.mark.exhaustive
def test_a_run_killed_in_mid_save_resumes(finetune, model, data, out, monkeypatch):
    # torch's sums depend on the thread count, and importing Paddle sets this variable to 1.
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    program = """if True:
        import os, sys
        from bitlean.cli.main import main
        from bitlean.training import checkpoints
        save = checkpoints.save_state
        checkpoints.save_state = (
            lambda folder, *rest: os._exit(9) if folder.name.endswith("-8") else save(folder, *rest)
        )
        main(sys.argv[1:])
    """
    flags = ["-o", out, "--lr", "3e-3", "--batch-size", "8", "--save-every", "0"]
    killed = subprocess.run([sys.executable, "-c", program, "finetune", model, data, *flags])
    assert killed.returncode == 9
    assert OutputFolder(out).latest_checkpoint().name == "checkpoint-7"
    assert finetune("--resume") == 0
    finetune(out=out.with_name("straight"))
    assert_same(weights(out), weights(out.with_name("straight")))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("epochs", [2, 1.5])
def test_a_run_stopped_in_its_evaluation_loses_no_step(finetune, out, monkeypatch, epochs):
    finetune("--epochs", epochs, out=out.with_name("straight"))
    with mock.patch("bitlean.training.fine_tune.FineTune._score", side_effect=KeyboardInterrupt):
        assert finetune("--epochs", epochs) == 130
    monkeypatch.delattr(optim.base.FusedOptimizer, "_step_parameters")
    assert finetune("--epochs", epochs, "--resume") == 0
    assert_same(weights(out), weights(out.with_name("straight")))


def test_a_failed_overwrite_keeps_the_unfinished_run(finetune, out, monkeypatch):
    signal_at(monkeypatch, 2)
    finetune()
    assert finetune("--overwrite", model="./typo") == 1
    assert OutputFolder(out).latest_checkpoint().name == "checkpoint-2"
    assert finetune("--resume") == 0


def test_a_killed_overwrite_does_not_let_resume_replace_the_model(finetune, out):
    finetune()
    (work := out / "unfinished-run").mkdir()
    shutil.copy(out / "bitlean_finetune.json", work)
    assert finetune("--resume", "--epochs", 1) == 1


def test_a_damaged_checkpoint_is_named_and_kept(finetune, out, monkeypatch, capsys):
    signal_at(monkeypatch, 2)
    finetune()
    (OutputFolder(out).latest_checkpoint() / "optimizer.pt").write_bytes(b"cut")
    assert finetune("--resume") == 1
    assert "cannot resume from" in capsys.readouterr().err
    assert OutputFolder(out).latest_checkpoint()
    assert finetune("--overwrite") == 0


def test_a_finished_model_is_replaced_only_on_request_and_on_success(finetune, out, capsys):
    finetune()
    (out / "model-backup.safetensors").write_text("mine")
    before = {path.name: path.read_bytes() for path in out.rglob("*.*")}
    assert finetune() == 1
    assert "holds a finished model" in capsys.readouterr().err
    assert finetune("--resume") == 0
    assert finetune("--resume", "--seed", 5) == 1
    assert finetune("--overwrite", "--lr", 1e30) == 1
    assert "diverged" in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in out.rglob("*.*")} == before

    assert finetune("--overwrite", "--seed", 5) == 0
    assert (out / "model.safetensors").read_bytes() != before["model.safetensors"]
    assert (out / "model-backup.safetensors").read_text() == "mine"


@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_a_folder_of_other_files_is_not_written_to(finetune, out, capsys, flags):
    out.mkdir()
    (out / "config.json").write_text("{}")
    assert finetune(*flags) == 1
    assert "is not empty" in capsys.readouterr().err


def test_two_runs_cannot_share_a_folder(finetune, out, capsys):
    with FileLock(out / "unfinished-run" / "lock"):
        assert finetune("--resume") == 1
    assert "another run" in capsys.readouterr().err


@pytest.mark.parametrize("version", [1, 2])
def test_the_frozen_record_of_a_run_still_reads(finetune, out, capsys, version):
    out.mkdir()
    shutil.copy(Path(__file__).with_name(f"record_v{version}.json"), out / "bitlean_finetune.json")
    assert finetune("--resume", model="tiny") == 0
    assert "finished already" in capsys.readouterr().err


def test_bad_data_is_reported_before_the_model_is_looked_for(finetune, data, out, capsys):
    data.write_text("text,label\nfine,good\nno label\n")
    assert finetune(model="no-such-model") == 1
    assert "line 3" in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "is no folder"),
        (
            lambda folder: (folder / "model.safetensors").write_bytes(b"cut"),
            "cannot load the model",
        ),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (
            lambda folder: (path := folder / "config.json").write_text(
                json.dumps(json.loads(path.read_text()) | {"num_hidden_layers": 2})
            ),
            "would start at random",
        ),
    ],
)
def test_a_bad_model_is_named_and_leaves_nothing(finetune, model, out, capsys, damage, message):
    damage(copy := shutil.copytree(model, out.with_name("copy")))
    assert finetune(model=copy) == 1
    assert message in capsys.readouterr().err
    assert not out.exists()


def test_a_missing_extra_says_what_to_install(finetune, monkeypatch, capsys):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    assert finetune() == 1
    assert 'pip install ".[hf]"' in capsys.readouterr().err


def test_transformers_4_is_refused(finetune, monkeypatch, capsys):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "4.57.6")
    assert finetune() == 1
    assert "needs a newer transformers than 4.57.6: install" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--epochs", "0"], ["--lr", "nan"], ["--resume", "--overwrite"]])
def test_bad_flags_are_refused(finetune, capsys, flags):
    with pytest.raises(SystemExit):
        finetune(*flags)
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]


def test_info_names_the_kernels_and_why(kernels, capsys):
    assert main(["info"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[lines.index(f"kernels: {kernels}") + 1].startswith("why: ")


def test_info_says_why_the_library_did_not_load(broken_library, capsys):
    assert main(["info"]) == 0
    assert "kernels: reference\nwhy: the native library did not load" in capsys.readouterr().out
