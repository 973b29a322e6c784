"""Small tables on their way to a device, without waiting for it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

NOT_READY_FOR_CAPTURE = (
    "to capture a step in a CUDA graph, pass capturable=True and step once before"
)
_RESERVE = 2**22  # bytes, enough for the tables of some ten thousand tensors

# A CUDA graph reads its tables from host memory at each replay, and none can be pinned while it is
# captured. So some is pinned beforehand, and what a graph takes is never given back.
_reserves: list[Tensor] = []


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def prepare_for_capture(device: torch.device) -> None:
    if device.type == "cuda" and not is_capturing(device) and _reserved() < _RESERVE // 2:
        _reserves.append(torch.empty(_RESERVE, dtype=torch.uint8, device="cpu", pin_memory=True))


def _reserved() -> int:
    return len(_reserves[-1]) if _reserves else 0


def upload(values: Any, dtype: type[np.generic], device: torch.device) -> Tensor:
    host = torch.from_numpy(np.array(values, dtype, order="C"))
    if device.type != "cuda":
        return host.to(device)
    if not is_capturing(device):
        return host.pin_memory().to(device, non_blocking=True)
    if (size := -(-host.nbytes // 16) * 16) > _reserved():
        raise RuntimeError(NOT_READY_FOR_CAPTURE)
    pinned, _reserves[-1] = _reserves[-1][: host.nbytes], _reserves[-1][size:]
    return pinned.view(host.dtype).view(host.shape).copy_(host).to(device, non_blocking=True)
