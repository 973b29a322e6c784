"""A causal language model whose loss, in training, comes from the fused head."""

from typing import Any

import torch
from torch import Tensor, nn

from bitlean.fused.loss import summed_loss
from bitlean.fused.panels import Panels
from bitlean.integrations.fusing.modules import check_unchanged, floats, host_linear, is_sharded
from bitlean.integrations.fusing.patching import Forward, Obstacle
from bitlean.integrations.fusing.stack import StackForward

_OF_THE_LOSS = (
    "labels",
    "shift_labels",
    "num_items_in_batch",
    "ignore_index",
    "logits_to_keep",
    "return_dict",
)


class HeadForward(Forward):
    def __init__(self, model: nn.Module, stack: StackForward) -> None:
        super().__init__(model)
        # A softmax's few large values would set the scale of a whole row.
        self._stack, self._panels = stack, Panels(scales_rows=False)

    def __call__(self, *args: Any, **options: Any) -> Any:
        model, given = self.module, self.by_name(args, options)
        if not (self.is_on and isinstance(given.get("labels"), Tensor)):
            return self.host(*args, **options)
        args, options = (), {"use_cache": False} | given  # the config's is meant for generating
        ignored, mask = given.get("ignore_index", -100), given.get("attention_mask")
        targets = given.get(
            "shift_labels", nn.functional.pad(given["labels"][..., 1:], (0, 1), value=ignored)
        )
        try:
            work, is_learned = self._stack.workspace(targets), targets != ignored
            if (
                isinstance(mask, Tensor)
                and mask.shape == targets.shape
                and (is_learned & (mask == 0)).any()
            ):
                options["bitlean_fused"] = False
                raise Obstacle("a label follows padding: pad on the right, and label padding -100")
            if not (model.training and torch.is_grad_enabled()):
                return self.host(*args, **options)
            weight = self._weight(given)
        except Obstacle as obstacle:
            self._stack.tell_once(obstacle)
            return self.host(*args, **options)

        from transformers.modeling_outputs import CausalLMOutputWithPast

        body = model.model(
            **{n: v for n, v in given.items() if n not in _OF_THE_LOSS}, return_dict=True
        )
        rows, labels = floats(body.last_hidden_state[is_learned]), targets[is_learned]
        loss = summed_loss(work, self._panels, not is_sharded(model), rows, weight, labels)
        output = CausalLMOutputWithPast(loss / given.get("num_items_in_batch", len(labels)))
        for name in body.keys() - {"last_hidden_state"}:
            output[name] = body[name]
        return output

    def _weight(self, given: dict[str, Any]) -> Tensor:
        model = self.module
        if torch.as_tensor(given.get("logits_to_keep", 0)).any() or not given.get(
            "return_dict", model.config.return_dict
        ):
            raise Obstacle("its logits are wanted, so the head is not fused")
        if self._earlier or model.loss_function.__name__ != "ForCausalLMLoss":
            raise Obstacle("it has a loss of its own, so the head is not fused")
        try:
            for module in model.lm_head.modules():
                check_unchanged(module)
            head = host_linear(
                model.lm_head, (model.config.vocab_size, model.config.hidden_size), False
            )
            if head.adapters or head.base.bias is not None:
                raise Obstacle("it has an adapter or a bias")
        except Obstacle as obstacle:
            raise Obstacle(f"its head is not fused, since {obstacle}") from None
        weight: Tensor = head.base.weight
        return weight
