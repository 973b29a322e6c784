"""The part of `bitlean info` that checks a GPU's kernels."""

import warnings

import torch

from bitlean.backends import gpu
from bitlean.formats.schemes import SCHEMES
from bitlean.numerics.schemes import format_for
from bitlean.optim import AdamW8bit
from bitlean.training.options import best_device


def report_device(name: str | None) -> None:
    """Without a name, it is the best that torch finds."""
    device = torch.device(name) if name else best_device()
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
