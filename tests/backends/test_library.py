import subprocess
import sys

import pytest

from bitlean import optim
from bitlean.backends.cpu.library import select_kernels
from tests.helpers import INSTRUCTION_SETS, parameter, train, use_kernels


def test_the_variables_choose_the_kernels(kernels):
    assert select_kernels().name == kernels


def test_a_cap_never_raises_the_instruction_set():
    with use_kernels("NEON" if "neon-base" in INSTRUCTION_SETS else "AVX512BF16"):
        assert select_kernels().name == INSTRUCTION_SETS[-1]


@pytest.mark.parametrize("variable", ["BITLEAN_ISA", "BITLEAN_BACKEND"])
def test_a_bad_value_names_its_variable(monkeypatch, variable):
    monkeypatch.setenv(variable, "fast")
    with pytest.raises(ValueError, match=variable):
        select_kernels()


def test_without_the_library_optimizers_warn_once_and_work(broken_library):
    optimizer = optim.AdamW8bit([param := parameter(5000)])
    with pytest.warns(UserWarning, match="far slower") as caught:
        train(optimizer, 3)
    assert len(caught) == 1
    assert optimizer.state[param]["step"] == 3


def test_importing_is_quiet_and_light():
    heavy = ("transformers", "peft", "paddle", "triton", "torch._dynamo")
    program = f"import sys, bitlean.switch; print(*set({heavy}) & set(sys.modules), end='')"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
