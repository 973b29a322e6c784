"""A norm by itself, for the sublayers that are not one fused pass."""

import torch
from torch import Tensor

from bitlean.fused.workspace import Workspace, address, kept_rows
from bitlean.models.spec import ModelSpec
from bitlean.native import abi
from bitlean.native import training_abi as jobs


class NormPass:
    """Its tensors are "gain", and perhaps "bias". It keeps only its input."""

    def __init__(
        self, work: Workspace, model: ModelSpec, tensors: dict[str, Tensor], _: bool
    ) -> None:
        self._work, self._tensors, self.grads = work, tensors, dict[str, Tensor]()
        norm = abi.Norm(address(tensors["gain"]), address(tensors.get("bias")))
        self._job = jobs.NormPass(len(tensors["gain"]), model.is_rms, model.epsilon, norm)

    def _rows(self, values: Tensor) -> abi.Rows:
        return kept_rows(values, values.numel() // self._job.width)

    def forward(self, input: Tensor) -> Tensor:
        self._tensors["input"], output = input, torch.empty_like(input)
        self._job.input, self._job.output = self._rows(input), output.data_ptr()
        self._work.run("norm_forward", self._job)
        return output

    def backward(self, grad: Tensor, wanted: set[str]) -> Tensor:
        self._job.kept, of_input = self._rows(self._tensors["input"]), torch.empty_like(grad)
        self.grads = {name: grad.new_empty(self._job.width) for name in ("gain", "bias")}
        results = map(address, (grad, None, of_input, None, *self.grads.values()))
        self._work.run("norm_backward", jobs.NormGradient(self._job, *results))
        return of_input
