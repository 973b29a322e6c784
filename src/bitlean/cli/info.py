"""`bitlean info`: versions, and which kernels run."""

import platform
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version

import torch

from bitlean.backends.cpu.library import select_kernels


def add_command(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "print versions, and which kernels run and why"
    add_parser("info", help=summary, description=summary).set_defaults(run=_run)


def _run(arguments: Namespace) -> None:
    for package in ("bitlean", "torch", "transformers", "peft", "accelerate"):
        try:
            print(f"{package}: {version(package)}")
        except PackageNotFoundError:
            print(f"{package}: not installed")
    kernels = select_kernels()
    print(f"python: {platform.python_version()}")
    print(f"platform: {platform.system()} {platform.machine()}")
    print(f"threads: {torch.get_num_threads()}")
    print(f"kernels: {kernels.name}")
    print(f"why: {kernels.reason}")
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        print(f"{accelerator.type}: reference backend")
