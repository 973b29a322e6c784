"""`bitlean.fuse`: the native block in place of a transformers model's own."""

import sys
from contextlib import suppress
from typing import TypeVar

from torch import nn

from bitlean.convert.int8_matmuls import use_int8_matmuls
from bitlean.integrations.fusing.head import HeadForward
from bitlean.integrations.fusing.language_head import LanguageHeadForward
from bitlean.integrations.fusing.modules import home_of
from bitlean.integrations.fusing.patching import Forward, Obstacle, tell
from bitlean.integrations.fusing.stack import StackForward

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model, precision: str = "int8", *, enabled: bool = True) -> Model:
    """Run a model's transformer blocks natively, forward and backward, and return the model.

    The Parameters, the state_dict and what is saved stay as they are. What the native block cannot
    do takes the model's own forward, with a warning that says why.

    Args:
        model: a transformers model, or one that holds some: a PeftModel, a SentenceTransformer.
        precision: of the GEMMs, "int8" or "fp32".
        enabled: False gives the model its own forward back.
    """
    if precision not in ("int8", "fp32"):
        raise ValueError(f"precision must be 'int8' or 'fp32', not {precision!r}")
    kind = getattr(sys.modules.get("transformers"), "PreTrainedModel", ())
    hosts = (
        [m for m in model.modules() if isinstance(m, kind)] if isinstance(model, nn.Module) else []
    )
    if not hosts:
        raise TypeError(
            f"fuse needs a transformers model, or a module that holds one, not a "
            f"{type(model).__name__}: for others, use "
            "bitlean.quantize(model, 'int8', trainable=True)"
        )
    Forward.remove_all(model)
    if model.__dict__.pop("_bitlean_int8_layers", False):
        use_int8_matmuls(model, False)
    if not enabled:
        return model

    try:
        bodies = [host for host in hosts if not any(isinstance(c, kind) for c in host.children())]
        stacks = {body: StackForward(body, precision == "int8") for body in bodies}
    except Obstacle as obstacle:
        Forward.remove_all(model)
        more = ""
        if precision == "int8":
            with suppress(ValueError):  # it has no layer that could
                use_int8_matmuls(model).__dict__["_bitlean_int8_layers"] = True
                more = ", with its large linear layers in int8"
        tell(obstacle, more)
        return model
    for host in hosts:
        stack = next((stacks[child] for child in host.children() if child in stacks), None)
        if stack is None or not home_of(type(host).forward).startswith("transformers."):
            continue
        if stack.spec.is_rms and type(host).forward.__qualname__.endswith("ForCausalLM.forward"):
            LanguageHeadForward(host, stack)
        else:
            HeadForward(host, stack)
    return model
