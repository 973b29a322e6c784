"""The ranks are forked, since importing the libraries anew would take ten times as long."""

import json
import multiprocessing
import os
import subprocess
import sys
import warnings

import pytest
import torch

import bitlean
from bitlean.cli.main import main
from bitlean.training import checkpoints
from bitlean.training.metrics import metrics_in
from bitlean.training.output_folder import OutputFolder
from tests.cli.test_commands import ROWS, weights
from tests.helpers import assert_same
from tests.processes import free_port
from tests.tiny_models import save_tiny_model
from tests.training.test_jobs import DATA


def command(folder, out, *flags):
    paths = [f"{folder}/base", f"{folder}/rows.csv", "-o", f"{folder}/{out}"]
    return ["finetune", *paths, "--lr", "2e-3", "--batch-size", "8", "--epochs", "3", *flags]


def run_rank(rank, port, words, doomed_step):
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    torch.set_num_threads(1)  # the parent's threads are not here
    save = checkpoints.save_random_state
    checkpoints.save_random_state = lambda folder, device: (
        os._exit(9)
        if (rank, folder.name) == ("1", f"checkpoint-{doomed_step}")
        else save(folder, device)
    )
    os._exit(main(words))


def run_pair(words, doomed_step=None):
    port, fork = str(free_port()), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(r, port, words, doomed_step)) for r in "01"]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
        process.kill()
    return [process.exitcode for process in ranks]


@pytest.fixture
def folder(tmp_path):
    save_tiny_model(tmp_path / "base")
    (tmp_path / "rows.csv").write_text("text,label\n" + "\n".join(map(",".join, ROWS)))
    return tmp_path


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_killed_in_mid_save_they_resume_to_the_same_bits(folder, capsys):
    assert run_pair(command(folder, "out", "--save-every", "0"), doomed_step=5)[1] == 9
    assert OutputFolder(folder / "out").latest_checkpoint().name == "checkpoint-4"
    assert run_pair(command(folder, "out", "--resume")) == [0, 0]
    assert run_pair(command(folder, "straight")) == [0, 0]
    assert_same(weights(folder / "out"), weights(folder / "straight"))
    assert main(command(folder, "out", "--resume")) == 1  # alone, it would see other batches
    assert "processes (2, now 1)" in capsys.readouterr().err


@pytest.mark.sampled(5)
@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("task", DATA)
def test_each_task_reports_the_score_of_its_folder(folder, task):
    (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, DATA[task])))
    words = ["finetune", folder / "base", path, "--eval", path, "--task", task, "--epochs", 1]
    assert run_pair(list(map(str, [*words, "--batch-size", 4, "-o", folder / "out"]))) == [0, 0]
    with warnings.catch_warnings(action="ignore"):
        found = metrics_in(bitlean.evaluate(folder / "out", path))
    assert metrics_in(OutputFolder(folder / "out").results()) == pytest.approx(found, abs=0.02)


@pytest.mark.sampled(3)
def test_qlora_under_torchrun(folder):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    words = command(folder, "out", "--lora", "4", "--quant", "nf4")
    done = subprocess.run(
        [sys.executable, *torchrun, "-m", "bitlean", *words], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("accuracy: ") == 1
