import subprocess
import sys
from types import SimpleNamespace

import pytest

from bitlean import optim
from bitlean.native import library
from bitlean.native.library import select_kernels
from tests.helpers import INSTRUCTION_SETS, parameter, train, use_kernels


def test_the_library_loads():
    """Or the tests of the kernels would have none to try."""
    assert INSTRUCTION_SETS, select_kernels().reason


def test_the_variables_choose_the_kernels(kernels):
    assert select_kernels().name == kernels


def test_a_cap_never_raises_the_instruction_set():
    with use_kernels("NEON" if "neon-base" in INSTRUCTION_SETS else "AMX"):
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


def on_a_cpu_with_amx(is_allowed, is_right):
    fake = object.__new__(library.Library)
    fake.instruction_sets, asked = ["scalar", "avx2", "avx512", "amx"], []
    fake.functions = SimpleNamespace(
        bitlean_request_isa=lambda number: asked.append(number) or number != 6 or is_allowed,
        bitlean_check_isa=lambda number: is_right,
    )
    return fake, asked


@pytest.mark.parametrize(
    ("is_allowed", "is_right", "name", "reason"),
    [
        (True, True, "amx", "only under emulation, and passed its self-check"),
        (False, True, "avx512", "the operating system refuses amx"),
        (True, False, "avx512", "amx failed its self-check"),
    ],
)
def test_kernels_that_have_only_been_emulated_check_themselves(is_allowed, is_right, name, reason):
    kernels = library._best_of(on_a_cpu_with_amx(is_allowed, is_right)[0], "")
    assert kernels.name == name and reason in kernels.reason


def test_below_a_cap_amx_is_not_asked_for():
    fake, asked = on_a_cpu_with_amx(True, True)
    assert library._best_of(fake, "avx512").name == "avx512" and asked == [4]
