"""Standing in for a module's forward, and stepping aside."""

import inspect
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn


class Obstacle(Exception):
    """Why the native block cannot do something."""


class FuseWarning(UserWarning):
    """A fused model runs its own forward."""


def tell(obstacle: Obstacle, more: str = "") -> None:
    message = f"bitlean.fuse leaves this to the model's own, slower code{more}: {obstacle}"
    warnings.warn(message, FuseWarning, stacklevel=3)


@cache
def _signature_of(method: Callable[..., Any]) -> inspect.Signature:
    signature = inspect.signature(method)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


class Forward:
    """Puts itself in place of a module's forward. Others may wrap it, as accelerate and TRL do, so
    being removed also turns it off."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        self.is_on, self._earlier = True, vars(module).get("forward")
        self.__signature__ = _signature_of(type(module).forward)  # Trainer chooses columns by it
        vars(module).update(forward=self, _bitlean_forward=self)

    @staticmethod
    def remove_all(model: nn.Module) -> None:
        for module in model.modules():
            if forward := vars(module).pop("_bitlean_forward", None):
                forward.is_on, earlier = False, forward._earlier
                if vars(module).get("forward") is forward:
                    del vars(module)["forward"]
                    if earlier:
                        module.forward = earlier

    def host(self, *args: Any, **options: Any) -> Any:
        """Run the forward that this one stands in for."""
        if self._earlier:
            return self._earlier(*args, **options)
        return type(self.module).forward(self.module, *args, **options)

    def by_name(self, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
        """The arguments that are not None."""
        given = dict(zip(self.__signature__.parameters, args, strict=False)) | options
        return {name: value for name, value in given.items() if value is not None}
