"""Options for single parameters, which beat those of their groups."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, ref

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bitlean.optim.options import checked


@dataclass
class _ModuleOverride:
    options: dict[str, Any] = field(default_factory=dict)
    heir: ref[Tensor] | None = None  # the parameter that has them now


class GlobalOptimManager:
    """Holds per-parameter options for every bitlean optimizer in the process.

    An override belongs to the parameter object and ends with it, so it cannot reach an unrelated
    parameter. It counts from the next step on, whether set before or after the optimizer is built.
    """

    _instance: ClassVar["GlobalOptimManager | None"] = None
    _of_parameters: WeakIdKeyDictionary
    _of_modules: WeakKeyDictionary[nn.Module, dict[str, _ModuleOverride]]
    _inherited: WeakIdKeyDictionary  # by parameter, so that it holds when the module is gone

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
        self._inherited = WeakIdKeyDictionary()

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
        if module._parameters.get(param_name) is None:
            raise ValueError(f"{type(module).__name__} has no parameter {param_name!r}")
        checked(config)
        self._override_of(module, param_name).options.update(config)
        self._hand_down([module])

    def _override_of(self, module: nn.Module, param_name: str) -> _ModuleOverride:
        return self._of_modules.setdefault(module, {}).setdefault(param_name, _ModuleOverride())

    def _hand_down(self, modules: Iterable[nn.Module]) -> None:
        """Tying, loading and moving can all give a module another parameter object."""
        pairs = [
            (override, module._parameters.get(name))
            for module in modules
            for name, override in self._of_modules[module].items()
        ]
        for override, parameter in pairs:
            heir = override.heir and override.heir()
            if heir is not None and heir is not parameter:
                self._inherited.pop(heir, None)
            override.heir = None if parameter is None else ref(parameter)
        for override, parameter in pairs:
            if parameter is not None:
                self._inherited.setdefault(parameter, {}).update(override.options)


def suggest_options(module: nn.Module, param_name: str, options: Mapping[str, Any]) -> None:
    """A module's own wish for its parameter: as a module override, but any other beats it."""
    manager = GlobalOptimManager.get_instance()
    override = manager._override_of(module, param_name)
    override.options = {**options, **override.options}
    manager._hand_down([module])


def current_overrides() -> dict[int, dict[str, Any]]:
    """Return the overrides by the `id` of their parameters. A parameter's own beat its module's."""
    manager = GlobalOptimManager.get_instance()
    manager._hand_down(manager._of_modules)
    overrides: dict[int, dict[str, Any]] = {}
    for parameter, options in [*manager._inherited.items(), *manager._of_parameters.items()]:
        overrides.setdefault(id(parameter), {}).update(options)
    return overrides
