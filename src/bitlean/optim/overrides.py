"""Options for single parameters, which beat those of their groups."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bitlean.optim.options import checked


class GlobalOptimManager:
    """Holds per-parameter options for every bitlean optimizer in the process.

    An override belongs to the parameter object and ends with it, so it cannot reach an unrelated
    parameter. It counts from the next step on, whether set before or after the optimizer is built.
    """

    _instance: ClassVar["GlobalOptimManager | None"] = None
    _of_parameters: WeakIdKeyDictionary
    _of_modules: WeakKeyDictionary[nn.Module, dict[str, dict[str, Any]]]

    def __init__(self) -> None:
        raise RuntimeError("there is one manager: call GlobalOptimManager.get_instance()")

    @classmethod
    def get_instance(cls) -> "GlobalOptimManager":
        if cls._instance is None:
            cls._instance = cls.__new__(cls)
            cls._instance.initialize()
        return cls._instance

    def initialize(self) -> None:
        """Forget every override, also those that embeddings made for themselves."""
        self._of_parameters = WeakIdKeyDictionary()
        self._of_modules = WeakKeyDictionary()

    def register_parameters(self, params: Iterable[Any]) -> None:
        """Do nothing: bitsandbytes needs this call, but here overrides hold without it."""

    def override_config(
        self,
        parameters: Tensor | Iterable[Tensor],
        key: str | None = None,
        value: Any = None,
        key_value_dict: Mapping[str, Any] | None = None,
    ) -> None:
        """Set one option (`key`, `value`) or several (`key_value_dict`) for the parameters."""
        if (key is None) == (key_value_dict is None):
            raise ValueError("give either key and value, or key_value_dict")
        options = dict(key_value_dict or {}) if key is None else {key: value}
        checked(options)
        tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"overrides are for parameters, not {type(tensor).__name__}")
        for tensor in tensors:
            self._of_parameters.setdefault(tensor, {}).update(options)

    def register_module_override(
        self, module: nn.Module, param_name: str, config: Mapping[str, Any]
    ) -> None:
        """Set options for whichever parameter the module holds under this name, now or later."""
        parameter = getattr(module, param_name, None)
        if not isinstance(parameter, Tensor):
            raise ValueError(f"{type(module).__name__} has no parameter {param_name!r}")
        self.override_config(parameter, key_value_dict=config)
        self._of_modules.setdefault(module, {}).setdefault(param_name, {}).update(config)


def suggest_options(module: nn.Module, param_name: str, options: Mapping[str, Any]) -> None:
    """A module's own wish for its parameter: as a module override, but any other beats it."""
    manager = GlobalOptimManager.get_instance()
    by_name = manager._of_modules.setdefault(module, {})
    by_name[param_name] = {**options, **by_name.get(param_name, {})}
    _hand_down(manager, module)


def current_overrides() -> dict[int, dict[str, Any]]:
    """Return the overrides by the `id` of their parameters."""
    manager = GlobalOptimManager.get_instance()
    # Tying, loading and moving can all give a module another parameter object.
    for module in manager._of_modules:
        _hand_down(manager, module)
    return {id(parameter): options for parameter, options in manager._of_parameters.items()}


def _hand_down(manager: GlobalOptimManager, module: nn.Module) -> None:
    for name, options in manager._of_modules[module].items():
        if (parameter := module._parameters.get(name)) is not None:
            own = manager._of_parameters.get(parameter, {})
            manager._of_parameters[parameter] = {**options, **own}
