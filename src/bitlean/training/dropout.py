"""Dropout for CPUs. torch's draws a double for each element on one thread, a tenth of a step."""

import torch
from torch import Tensor, nn

_LEVELS = 2**16


class _QuickDropout(nn.Dropout):
    """Takes 16 bits of torch's generator for each element, so that seeds and resuming hold."""

    def forward(self, input: Tensor) -> Tensor:
        dropped = round(self.p * _LEVELS)
        if not (self.training and input.is_cpu and 0 < dropped < _LEVELS) or self.inplace:
            return super().forward(input)
        draws = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        levels = draws.view(torch.int16)[: input.numel()].view(input.shape)
        mask = torch.ge(levels, dropped - _LEVELS // 2, out=input.new_empty(input.shape))
        return input * mask.mul_(_LEVELS / (_LEVELS - dropped))


def remove_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0


def use_quick_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = _QuickDropout
