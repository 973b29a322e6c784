import gc
import os
from importlib.util import find_spec

import pytest
import torch

from bitlean.native import library
from tests.helpers import KERNELS, OPTIMIZER_SETS, use_kernels

pytest_plugins = ["tests.sampling"]

# Tests build their own tiny models, so any download is a bug.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["USE_HUB_KERNELS"] = "0"
# No test touches the user's cache. Those of the cache itself give it a folder.
os.environ["BITLEAN_CACHE"] = "off"
# Triton reads this when it is imported, which torch may do at any time.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if find_spec("hypothesis"):  # `make gpu-check` does without
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=60, database=None
    )
    settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # each full collection would take half a second over the imported libraries


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings would report what is never collected as leaked


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", *OPTIMIZER_SETS])
def kernels(request):
    """Runs the test on the reference and on each build of the optimizers that this machine runs."""
    with use_kernels(request.param):
        yield request.param


@pytest.fixture(params=KERNELS)
def matrix_kernels(request):
    """The same for the matrix kernels."""
    with use_kernels(request.param):
        yield request.param


@pytest.fixture
def broken_library(monkeypatch, tmp_path):
    (path := tmp_path / "libbitlean.so").write_text("not a library")
    monkeypatch.setattr(library, "_library_path", lambda: path)
    library._select.cache_clear()
    with use_kernels(""):
        yield
    library._select.cache_clear()
