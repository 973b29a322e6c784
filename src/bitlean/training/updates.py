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
    def __init__(self, model: nn.Module, options: Options, largest_norm: float) -> None:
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
        self.params, self._largest_norm = list(trained.values()), largest_norm
        self._tables: dict[Tensor, Tensor] = {}  # their gradients, all zero between steps
        if options.device.type == "cpu" and processes.count() == 1:
            _make_look_ups_sparse(model)

    def step(self, rate: float) -> None:
        """AdamW moves every row of a table, but only the touched ones are written and clipped."""
        params = [param for param in self.params if param.grad is not None]
        grads: list[Any] = [param.grad for param in params]
        touched = {p: g.coalesce() for p, g in zip(params, grads, strict=True) if g.is_sparse}
        values = [g for g in grads if not g.is_sparse] + [g.values() for g in touched.values()]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(values)))
        factor = (self._largest_norm / (norm + 1e-6)).clamp(max=1)
        if not (factor.is_cpu and factor == 1):
            torch._foreach_mul_(values, factor)
        for param, grad in touched.items():
            if param not in self._tables:
                self._tables[param] = torch.zeros_like(param)
            param.grad = self._tables[param].index_copy_(0, grad.indices()[0], grad.values())
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        for param, grad in touched.items():
            self._tables[param].index_fill_(0, grad.indices()[0], 0)
        self.optimizer.zero_grad()

    def sizes(self) -> dict[str, int]:
        states = self.optimizer.state
        return {
            "optimizer_bytes": sum(t.nbytes for state in states.values() for t in state.values()),
            "fp32_optimizer_bytes": 8 * sum(param.numel() for param in states),
        }


def _make_look_ups_sparse(model: nn.Module) -> None:
    """Of the largest table, unless a head shares it."""
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding) and m.weight.requires_grad]
    if table := max(tables, key=lambda table: table.weight.numel(), default=None):
        uses = sum(p is table.weight for _, p in model.named_parameters(remove_duplicate=False))
        table.sparse = uses == 1 and not table.scale_grad_by_freq
