import os
import re
import subprocess
import sys
from pathlib import Path

from tests.sampling import seed_of

GRID = """
import pytest

@pytest.mark.sampled(3, always={"number": 4})
@pytest.mark.parametrize("number", range(7))
def test_grid(number): ...
"""


def picked(folder, seed, *flags):
    """The cases that run, and the seed that is printed."""
    plain = {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-rp", "-p", "tests.sampling", *flags]
    output = subprocess.check_output(
        [*command, "-m", "not exhaustive"],
        cwd=folder,
        env=os.environ | plain | {"SAMPLE": seed},
        text=True,
    )
    numbers = frozenset(map(int, re.findall(r"PASSED \S+\[(\d)\]", output)))
    return numbers, re.search(r"SAMPLE=(\w+)", output)[1]


def test_seeds_come_round_to_every_case_and_the_printed_one_repeats(tmp_path):
    (tmp_path / "test_grid.py").write_text(GRID)
    picks = {picked(tmp_path, seed)[0] for seed in "abcde"}
    assert picks == {frozenset(pick) for pick in ([0, 3, 4], [1, 5, 4], [2, 6, 4])}
    numbers, seed = picked(tmp_path, "", "-p", "xdist.plugin", "--numprocesses=2")
    assert picked(tmp_path, seed) == (numbers, seed)


def test_outside_a_checkout_the_seed_follows_the_sources(tmp_path):
    (tmp_path / "src").mkdir()
    seeds = []
    for text in ("a = 1", "a = 2", "a = 1"):
        (tmp_path / "src/a.py").write_text(text)
        seeds.append(seed_of(tmp_path))
    assert seeds[0] == seeds[2] != seeds[1]
