"""A model with a head, whose body steps aside where the head would read the states of padding."""

from typing import Any

import torch
from torch import Tensor, nn

from bitlean.integrations.fusing.modules import has_hooks, has_own_forward
from bitlean.integrations.fusing.patching import Forward, Obstacle
from bitlean.integrations.fusing.stack import StackForward, reading_only, stepping_aside

_FOR_WHOLE_TEXTS = ("ForSequenceClassification", "ForMultipleChoice")


class HeadForward(Forward):
    """The head and the loss are the host's own."""

    _LABELLED_PADDING = "padding has a label: label it -100"

    def __init__(self, model: nn.Module, stack: StackForward) -> None:
        super().__init__(model)
        self._stack = stack
        self._is_for_whole_texts = any(
            kind.__name__.endswith(_FOR_WHOLE_TEXTS) for kind in type(model).__mro__
        )

    def __call__(self, *args: Any, **options: Any) -> Any:
        if not self.is_on or torch.compiler.is_compiling():
            return self.host(*args, **options)
        given = self.by_name(args, options)
        mask = given.get("attention_mask")
        try:
            if isinstance(mask, Tensor) and mask.is_cpu and mask.ndim < 4 and not mask.all():
                self._check_padding(mask == 0, given)
        except Obstacle as obstacle:
            self._stack.tell_once(obstacle)
            with stepping_aside():
                return self.host(*args, **options)
        return self._run(args, options)

    def _run(self, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        ids = self.by_name(args, options).get("input_ids")
        if not (isinstance(ids, Tensor) and ids.ndim == 2 and self._reads_only_first_tokens()):
            return self.host(*args, **options)
        with reading_only((torch.arange(ids.shape[1], device="cpu") == 0).expand(ids.shape)):
            return self.host(*args, **options)

    def _reads_only_first_tokens(self) -> bool:
        """As transformers' own heads of encoders do. Another's code or hook may read any token."""
        model, body = self.module, self._stack.module
        is_mean = getattr(model.config, "classifier_pooling", None) == "mean"
        if not self._is_for_whole_texts or self._stack.spec.is_rms or is_mean:
            return False
        head = [child for child in model.children() if child is not body]
        head += filter(None, [getattr(body, "pooler", None)])
        modules = (module for part in head for module in part.modules())
        return not any(has_hooks(module) or has_own_forward(module) for module in modules)

    def _targets(self, given: dict[str, Any]) -> Any:
        """The label that each token's state is to predict."""
        return given.get("labels")

    def _check_padding(self, is_padding: Tensor, given: dict[str, Any]) -> None:
        if self._is_for_whole_texts:
            if self._pools_padding(is_padding, given.get("input_ids")):
                raise Obstacle("its head pools a token that attention_mask hides")
        elif "start_positions" in given:
            raise Obstacle("the softmax of its answers takes in padding")
        elif isinstance(targets := self._targets(given), Tensor):
            is_learned = targets.flatten() != given.get("ignore_index", -100)
            if len(is_learned) == is_padding.numel() and is_learned[is_padding.flatten()].any():
                raise Obstacle(self._LABELLED_PADDING)

    def _pools_padding(self, is_padding: Tensor, ids: Tensor | None) -> bool:
        config = self.module.config
        if not self._stack.spec.is_rms:
            is_mean = getattr(config, "classifier_pooling", None) == "mean"
            return not is_mean and bool(is_padding[..., 0].any())
        if ids is None or config.pad_token_id is None or ids.shape != is_padding.shape:
            return bool(is_padding[..., -1].any())
        # Decoders find the last token by its id, and not by the mask.
        places = torch.arange(ids.shape[1], device="cpu")
        last = places.where(ids != config.pad_token_id, 0).amax(1, keepdim=True)
        return bool(is_padding.gather(1, last).any())
