from importlib.util import find_spec

import numpy as np
import pytest

from bitlean.backends import gpu
from bitlean.native import library
from tests.backends.triton.devices import HAS_GPU, TRITON
from tests.helpers import use_kernels


@pytest.fixture(autouse=True)
def _on_triton(monkeypatch):
    if not find_spec("triton"):
        pytest.skip("Triton is not installed")
    monkeypatch.setattr(gpu, "_failures", {})
    # Beside a GPU, the CPU only works out what is expected, and needs no library for that.
    monkeypatch.setattr(library, "_warn_of_slow_path", lambda reason: None)
    if not HAS_GPU:
        from tests.backends.triton import interpreter

        interpreter.adjust(monkeypatch)
    with use_kernels(TRITON), np.errstate(all="ignore"):
        yield


@pytest.fixture
def unchecked(monkeypatch):
    """Skips the self-checks, so that a test sees its own launches, and the kernels' own errors."""
    monkeypatch.setattr(gpu, "_works", lambda *_: True)
