"""`bitlean info`: versions, and which kernels run."""

import platform
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version

import torch

from bitlean.backends import gpu
from bitlean.backends.cpu.library import select_kernels
from bitlean.cli.devices import add_device_argument
from bitlean.formats.schemes import SCHEMES, format_for
from bitlean.optim import AdamW8bit
from bitlean.training.options import best_device


def add_command(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "print versions, and which kernels run and why"
    parser = add_parser("info", help=summary, description=summary)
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
    print(f"threads: {torch.get_num_threads()}")
    print(f"kernels: {kernels.name}")
    print(f"why: {kernels.reason}")
    device = arguments.device or best_device()
    if gpu.wants_triton(device):
        _report_checks(device)
    elif device.type != "cpu":
        print(f"{device}: reference backend")


def _report_checks(device: torch.device) -> None:
    if device.type == "cuda":
        print(f"{device}: {torch.cuda.get_device_name(device)}")
    with warnings.catch_warnings(action="ignore"):
        param = torch.nn.Parameter(torch.zeros(4096, device=device))
        param.grad = torch.ones_like(param)
        AdamW8bit([param]).step()
        for scheme in SCHEMES:
            gpu.linear_backend(device, format_for(scheme, 1, 1), torch.float16)
        gpu.has_packed_attention(device, torch.float16, 64)
    for family in gpu.FAMILIES:
        failure = gpu.failure_of(family, device)
        outcome = f"reference backend, after a failed check ({failure})" if failure else "checked"
        print(f"{device} {family}: {outcome}")
