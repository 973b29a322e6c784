"""An 8-bit optimizer for Trainer."""

import weakref
from typing import Any, cast

from torch import nn
from transformers import TrainingArguments

from bitlean.optim import AdamW8bit


def make_optimizer(model: nn.Module, training_args: TrainingArguments, **options: Any) -> AdamW8bit:
    """Build the AdamW that Trainer would, with 8-bit state, for `Trainer(optimizers=(it, None))`.

    The learning rate, betas, eps and weight decay come from `training_args`; biases and norms do
    not decay. `options` go to `AdamW8bit`, and beat those of `training_args`. Call it once the
    model has its adapter: a step refuses a model whose trainable parameters came later.
    """
    from transformers import Trainer  # which imports PEFT and datasets

    options = {
        "lr": training_args.learning_rate,
        "betas": (training_args.adam_beta1, training_args.adam_beta2),
        "eps": training_args.adam_epsilon,
        "weight_decay": training_args.weight_decay,
        **options,
    }
    if options.get("gradient_release"):
        _check_release(training_args)
    trainable = {name: param for name, param in model.named_parameters() if param.requires_grad}
    if not trainable:
        raise ValueError(
            "the model has no trainable parameter: unfreeze some with requires_grad_()"
        )
    # The method makes no use of a Trainer, and none can exist before its optimizer does.
    decaying = set(Trainer.get_decay_parameter_names(cast(Trainer, None), model))
    groups: list[dict[str, Any]] = [
        {"params": [trainable[name] for name in trainable if name in decaying]},
        {
            "params": [trainable[name] for name in trainable if name not in decaying],
            "weight_decay": 0.0,
        },
    ]
    optimizer = AdamW8bit(groups, **options)
    if optimizer._release:
        # Trainer reads the gradients' norm for its log, even if it does not clip.
        optimizer._release.guards_gradients = False
    _check_at_first_step(optimizer, model)
    return optimizer


def _check_at_first_step(optimizer: AdamW8bit, model: nn.Module) -> None:
    """TRL's trainers add the adapter themselves, after this optimizer was made for the base."""
    known = {name for name, _ in model.named_parameters()}
    unchecked = [weakref.ref(model)]

    def check(optimizer: Any, *_: Any) -> None:
        if not unchecked or (model := unchecked[0]()) is None:
            return
        held = {param for group in optimizer.param_groups for param in group["params"]}
        params = {name: p for name, p in model.named_parameters() if p.requires_grad}
        late = [name for name, param in params.items() if name not in known and param not in held]
        if late or not any(param.requires_grad for param in held):
            cause = f"it lacks {late[0]}" if late else "all of its parameters are frozen"
            raise RuntimeError(
                f"the model changed after make_optimizer, and {cause}. Make the trainer first, "
                "then set trainer.optimizer = make_optimizer(trainer.model, trainer.args)"
            )
        unchecked.clear()

    optimizer.register_step_pre_hook(check)


def _check_release(training_args: TrainingArguments) -> None:
    needed = {"gradient_accumulation_steps": 1, "max_grad_norm": 0, "fp16": False}
    if changes := [f"{k}={v}" for k, v in needed.items() if (getattr(training_args, k) or 0) != v]:
        raise ValueError(
            "gradient_release frees each gradient at once, before it could be accumulated, clipped "
            f"or unscaled: set {', '.join(changes)} in the training arguments, or leave it out"
        )
