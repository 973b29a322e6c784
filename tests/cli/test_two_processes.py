"""As a program, this file imports the libraries once, and forks a pair of ranks for each run."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from bitlean.cli import training
from bitlean.cli.main import main
from bitlean.cli.output_folder import OutputFolder
from tests.cli.test_commands import ROWS, weights
from tests.helpers import assert_same
from tests.processes import free_port, run_ranks
from tests.tiny_models import save_tiny_model


def command(folder, out, *flags):
    paths = [f"{folder}/base", f"{folder}/rows.csv", "-o", f"{folder}/{out}"]
    return ["finetune", *paths, "--lr", "2e-3", "--batch-size", "8", "--epochs", "3", *flags]


def run_rank(rank, port, words, doomed_step):
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_PORT=port)
    save = transformers.Trainer._save_rng_state
    training._Trainer._save_rng_state = lambda self, folder: (
        os._exit(9) if (rank, self.state.global_step) == ("1", doomed_step) else save(self, folder)
    )
    os._exit(main(words))


def run_pair(words, doomed_step=None):
    port, fork = str(free_port()), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(r, port, words, doomed_step)) for r in "01"]
    for process in ranks:
        process.daemon = True
        process.start()
    for process in ranks:
        process.join(100)
    return [process.exitcode for process in ranks]


@pytest.fixture
def folder(tmp_path):
    save_tiny_model(tmp_path / "base")
    (tmp_path / "rows.csv").write_text("text,label\n" + "\n".join(map(",".join, ROWS)))
    return tmp_path


def test_killed_in_mid_save_they_resume_to_the_same_bits(folder, capsys):
    codes, errors = run_ranks(1, "-m", "tests.cli.test_two_processes", folder)
    assert codes == [0], errors[0]
    assert_same(weights(folder / "out"), weights(folder / "straight"))
    assert main(command(folder, "out", "--resume")) == 1  # alone, it would see other batches
    assert "processes (2, now 1)" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_qlora_under_torchrun(folder):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    words = command(folder, "out", "--lora", "4", "--quant", "nf4")
    done = subprocess.run(
        [sys.executable, *torchrun, "-m", "bitlean", *words], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("accuracy: ") == 1


if __name__ == "__main__":
    transformers.BertForSequenceClassification  # noqa: B018 (imported on first use)
    assert run_pair(command(sys.argv[1], "out", "--save-every", "0"), doomed_step=5)[1] == 9
    assert OutputFolder(Path(sys.argv[1], "out")).latest_checkpoint().name == "checkpoint-4"
    assert run_pair(command(sys.argv[1], "out", "--resume")) == [0, 0]
    assert run_pair(command(sys.argv[1], "straight")) == [0, 0]
