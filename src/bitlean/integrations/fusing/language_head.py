"""A causal language model whose loss, in training, comes from the fused head."""

from typing import Any

import torch
from torch import Tensor, nn

from bitlean.fused.loss import summed_loss
from bitlean.fused.panels import Panels, PanelStore
from bitlean.integrations.fusing.head import HeadForward
from bitlean.integrations.fusing.modules import (
    SHARDING_HOOKS,
    check_unchanged,
    floats,
    has_hooks,
    host_linear,
    is_sharded,
)
from bitlean.integrations.fusing.patching import Obstacle
from bitlean.integrations.fusing.stack import StackForward, reading_only

_OF_THE_LOSS = (
    "labels",
    "shift_labels",
    "num_items_in_batch",
    "ignore_index",
    "logits_to_keep",
    "return_dict",
)


class LanguageHeadForward(HeadForward):
    _LABELLED_PADDING = "a label follows padding: pad on the right, and label padding -100"

    def __init__(self, model: nn.Module, stack: StackForward) -> None:
        super().__init__(model, stack)
        self._store = PanelStore()

    def _targets(self, given: dict[str, Any]) -> Any:
        if not isinstance(labels := given.get("labels"), Tensor):
            return None
        shifted = nn.functional.pad(labels[..., 1:], (0, 1), value=given.get("ignore_index", -100))
        return given.get("shift_labels", shifted)

    def _run(self, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        model, given = self.module, self.by_name(args, options)
        if (targets := self._targets(given)) is None:
            return self.host(*args, **options)
        # The config's use_cache is meant for generating, but also decides how positions are read.
        if "position_ids" not in given:
            given = {"use_cache": False} | given
        if not (model.training and torch.is_grad_enabled()):
            return self.host(**given)
        try:
            work, weight = self._stack.workspace(targets), self._weight(given)
        except Obstacle as obstacle:
            self._stack.tell_once(obstacle)
            return self.host(**given)

        from transformers.modeling_outputs import CausalLMOutputWithPast

        is_learned = targets.flatten() != given.get("ignore_index", -100)
        with reading_only(is_learned.view(targets.shape)):
            body = model.model(
                **{n: v for n, v in given.items() if n not in _OF_THE_LOSS}, return_dict=True
            )
        rows = floats(body.last_hidden_state.flatten(0, 1)[is_learned])
        labels = targets.flatten()[is_learned]
        # A softmax's few large values would set the scale of a whole row.
        panels = Panels(None if is_sharded(model) else self._store, scales_rows=False)
        if (divisor := getattr(model.config, "logits_scaling", 1)) != 1:
            rows = rows / divisor
        cap = getattr(model.config, "final_logit_softcapping", None)
        loss = summed_loss(work, panels, rows, weight, labels, cap)
        output = CausalLMOutputWithPast(loss / given.get("num_items_in_batch", len(labels)))
        for name in body.keys() - {"last_hidden_state"}:
            output[name] = body[name]
        return output

    def _weight(self, given: dict[str, Any]) -> Tensor:
        """That of the head, or an Obstacle if the fused loss would not be the host's."""
        from transformers.loss.loss_utils import ForCausalLMLoss

        model = self.module
        if has_hooks(model, SHARDING_HOOKS):
            raise Obstacle("it has a hook, which may want logits, so the head is not fused")
        if torch.as_tensor(given.get("logits_to_keep", 0)).any() or not given.get(
            "return_dict", model.config.return_dict
        ):
            raise Obstacle("its logits are wanted, so the head is not fused")
        if given.get("output_router_logits", getattr(model.config, "output_router_logits", False)):
            raise Obstacle("its loss has a term for its routers, so the head is not fused")
        if self._earlier or model.loss_function is not ForCausalLMLoss:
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
