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
        _adjust_the_interpreter(monkeypatch)
    with use_kernels(TRITON), np.errstate(all="ignore"):
        yield


def _adjust_the_interpreter(monkeypatch):
    """It spends most of its time patching the language again, at each call within a kernel."""
    from triton.runtime import interpreter

    patch, patched = interpreter._patch_lang, set()
    launch = interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def fresh_launch(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    def patch_tensor(tensor, scope):
        """Triton 3.6 makes an index in a way that NumPy 2.4 refuses."""
        usual_patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    usual_patch_tensor = interpreter._patch_lang_tensor
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", fresh_launch)


@pytest.fixture
def unchecked(monkeypatch):
    """Skips the self-checks, so that a test sees its own launches, and the kernels' own errors."""
    monkeypatch.setattr(gpu, "_works", lambda *_: True)
