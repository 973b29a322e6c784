"""`bitlean info`: versions, and which kernels run."""

import platform
import shutil
from argparse import ArgumentParser, Namespace
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from bitlean.cli.devices import add_device_argument
from bitlean.engine.weight_cache import cache_folder
from bitlean.native.library import select_kernels
from bitlean.native.threads import default_threads


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    add_device_argument(parser, None, "the GPU whose kernels are checked, if there is one")


def _run(arguments: Namespace) -> None:
    for package in ("bitlean", "torch", "triton", "transformers", "peft", "accelerate"):
        try:
            print(f"{package}: {version(package)}")
        except PackageNotFoundError:
            print(f"{package}: not installed")
    kernels = select_kernels()
    print(f"python: {platform.python_version()}")
    print(f"platform: {platform.system()} {platform.machine()}")
    print(f"threads: {default_threads()}")
    print(f"kernels: {kernels.name}")
    print(f"why: {kernels.reason}")
    print(f"cache of packed weights: {cache_folder() or 'off'}")
    # Only a GPU is worth the seconds that importing torch takes.
    may_have_gpu = find_spec("torch") and (shutil.which("nvidia-smi") or Path("/dev/kfd").exists())
    if (
        arguments.device not in (None, "cpu")
        or kernels.name == "triton"
        or (may_have_gpu and not arguments.device)
    ):
        from bitlean.cli.device_report import report_device

        report_device(arguments.device)
