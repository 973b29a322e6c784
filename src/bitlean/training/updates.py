"""From a fine-tune's gradients to its next weights: clipping, and AdamW."""

from typing import Any

import torch
from torch import Tensor, nn

from bitlean.optim import AdamW8bit
from bitlean.training import processes
from bitlean.training.options import Options

# As in transformers' Trainer, whose groups the checkpoints of older runs have.
_UNDECAYED = ["bias", "layernorm", "rmsnorm", r"(?:^|\.)norm(?:$|\.)", r"_norm(?:$|\.)"]


class Updater:
    def __init__(self, model: nn.Module, options: Options, steps_used_rows: bool) -> None:
        from transformers.trainer_pt_utils import get_parameter_names

        trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
        for param in trained.values():
            # They lie as in their file, and MKL's sums depend on alignment: so would a resumed run.
            if param.data_ptr() % 64:
                param.data = param.data.clone()
        decaying = set(get_parameter_names(model, [nn.LayerNorm], _UNDECAYED))
        groups: list[dict[str, Any]] = [
            {"params": [trained[name] for name in trained if name in decaying]},
            {"params": [trained[name] for name in trained if name not in decaying]},
        ]
        groups[0]["weight_decay"], groups[1]["weight_decay"] = options.weight_decay, 0.0
        self.optimizer = (
            AdamW8bit(groups, options.lr)
            if options.optimizer == "adamw8bit"
            else torch.optim.AdamW(groups, options.lr, fused=True)
        )
        self.params: list[Tensor] = list(trained.values())
        is_alone = options.device.type == "cpu" and processes.count() == 1
        if steps_used_rows and is_alone and options.optimizer == "adamw8bit":
            _make_look_ups_sparse(model)

    def step(self, rate: float, largest_norm: float) -> None:
        values = []
        for param in self.params:
            if param.grad is not None and param.grad.is_sparse:
                param.grad = param.grad.coalesce()
                values.append(param.grad.values())
            elif param.grad is not None:
                values.append(param.grad)
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(values)))
        factor = (largest_norm / (norm + 1e-6)).clamp(max=1)
        if isinstance(self.optimizer, AdamW8bit) and factor.is_cpu:
            self.optimizer.grad_factor = float(factor)
        else:
            torch._foreach_mul_(values, factor)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()

    def sizes(self) -> dict[str, int]:
        states = self.optimizer.state
        return {
            "optimizer_bytes": sum(t.nbytes for state in states.values() for t in state.values()),
            "fp32_optimizer_bytes": 8 * sum(param.numel() for param in states),
        }


def _make_look_ups_sparse(model: nn.Module) -> None:
    """Of the largest table, unless a head shares it. AdamW8bit then steps only a batch's rows."""
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding) and m.weight.requires_grad]
    if table := max(tables, key=lambda table: table.weight.numel(), default=None):
        uses = sum(p is table.weight for _, p in model.named_parameters(remove_duplicate=False))
        table.sparse = uses == 1 and not table.scale_grad_by_freq
