"""The torch optimizer that every algorithm plugs into."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from bitlean.backends.gpu import wants_triton
from bitlean.optim import shards, state_dicts
from bitlean.optim.algorithm import Algorithm, Settings
from bitlean.optim.device_counts import Scaling
from bitlean.optim.gradient_release import GradientRelease
from bitlean.optim.options import SHARED_DEFAULTS, Options, OptionsBesideCapturable, checked
from bitlean.optim.overrides import GlobalOptimManager, current_overrides
from bitlean.optim.state import State, is_on_host
from bitlean.optim.stepping import Stepper


class FusedOptimizer(torch.optim.Optimizer):
    """Steps all its parameters in one kernel call. A subclass gives `_algorithm` and defaults."""

    _algorithm: Algorithm
    _fixed_bits: ClassVar[int | None] = None
    _always_paged: ClassVar[bool] = False
    _release: GradientRelease | None = None
    # The kernels multiply each gradient by it. So clipping by their norm needs no pass of its own.
    grad_factor = 1.0

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], shared: OptionsBesideCapturable
    ) -> None:
        options: dict[str, Any] = dict(shared)
        release = options.pop("gradient_release", False)
        if release not in (True, False):
            raise ValueError(f"gradient_release must be True or False; got {release!r}")
        self._stepper = Stepper()
        super().__init__(params, {**SHARED_DEFAULTS, **defaults, **self._with_fixed(options)})
        if release:
            self._release_gradients()

    def _with_fixed(self, options: dict[str, Any]) -> dict[str, Any]:
        """Add the options that the class's name fixes, and refuse those that it does not have."""
        name, bits = type(self).__name__, self._fixed_bits
        if options.pop("args", None) is not None:
            raise ValueError(f"{name} takes no `args` object: pass its fields as keywords")
        for unknown in options.keys() - SHARED_DEFAULTS.keys() - {"capturable"}:
            raise TypeError(f"{name}() got an unexpected keyword argument {unknown!r}")
        if self._always_paged and not options.setdefault("is_paged", True):
            raise ValueError(f"{name} is paged: drop is_paged, or use {name.removeprefix('Paged')}")
        if bits and (given := options.setdefault("optim_bits", bits)) != bits:
            has_family = type(self).__base__ is not FusedOptimizer
            other = ", or use " + re.sub(r"^Paged|\d+bit$", "", name) if has_family else ""
            raise ValueError(f"{name} has optim_bits={bits}: drop optim_bits={given!r}{other}")
        return options

    @property
    def gradient_release(self) -> bool:
        """Whether parameters step during backward. It can be changed between steps."""
        return bool(self._release)

    @gradient_release.setter
    def gradient_release(self, enabled: bool) -> None:
        if enabled:
            self._release_gradients()
        elif self._release:
            self._release.finish()
            self._release = None

    def _release_gradients(self) -> None:
        self._release = self._release or GradientRelease(self._plan)
        self._release.watch([param for group in self.param_groups for param in group["params"]])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            if "gradient_release" in param_group:
                raise ValueError("gradient_release holds for all groups: give it to the optimizer")
            Settings(self._algorithm, checked({**self.defaults, **param_group}))  # raises if bad
        super().add_param_group(param_group)
        if param_group.get("capturable") and not all(
            wants_triton(p.device) or p.is_cuda for p in param_group["params"]
        ):
            self.param_groups.pop()
            raise ValueError("capturable must be False, since only steps on CUDA can be captured")
        if self._release:
            self._release_gradients()

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient. If any is refused, none is updated."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_parameters()
        return loss

    # Unlike torch.compiler.disable, this does not import the compiler along with bitlean.
    @_disable_dynamo
    @torch.no_grad()
    def _step_parameters(self) -> None:
        if self._release:
            self._release.finish()
            self._release_gradients()  # some may have been unfrozen
        # GradScaler sets these for the length of a step.
        scaling = Scaling(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        self._stepper.step(*self._plan(), scaling=scaling)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Else GradScaler unscales, and waits for the device to learn whether to step."""
        return not self._release and all(group.get("capturable") for group in self.param_groups)

    def _plan(self) -> tuple[list[Tensor], list[Settings], Mapping[Tensor, State]]:
        return *self._parameters_and_settings(self.param_groups), self.state

    def _settings(self, options: Options) -> Settings:
        lr = options["lr"]
        if options.get("capturable") and isinstance(lr, Tensor):  # reading it would wait
            return Settings(self._algorithm, checked({**options, "lr": 0.0}, in_a_run=True), lr)
        return Settings(self._algorithm, checked(options, in_a_run=True), None, self.grad_factor)

    def _parameters_and_settings(
        self, groups: list[dict[str, Any]]
    ) -> tuple[list[Tensor], list[Settings]]:
        # By identity: torch lets a parameter be listed twice, but two threads must not step it.
        params: dict[int, Tensor] = {}
        settings: dict[int, Settings] = {}
        for group in groups:
            identities = list(map(id, group["params"]))
            params.update(zip(identities, group["params"], strict=True))
            settings.update(dict.fromkeys(identities, self._settings(group)))
        for identity, options in current_overrides().items():
            if identity in settings:
                for unknown in options.keys() - self.defaults.keys():
                    raise ValueError(
                        f"an override sets {unknown!r}, but {type(self).__name__} has only these "
                        f"options: {', '.join(sorted(self.defaults))}"
                    )
                old = settings[identity]
                lr = old.options["lr"] if old.device_lr is None else old.device_lr
                settings[identity] = self._settings({**old.options, "lr": lr, **options})
        return list(params.values()), list(settings.values())

    def state_dict(self) -> dict[str, Any]:
        self._wait_for_pages()
        packed = super().state_dict()
        if shards.any_sharded(list(self.state)):
            for key, state in packed["state"].items():
                packed["state"][key] = {name: shards.sendable(v) for name, v in state.items()}
        return packed

    def _wait_for_pages(self) -> None:
        """Paged state may still be on its way back from the last step."""
        for device in {
            param.device
            for param, state in self.state.items()
            if param.is_cuda and is_on_host(state)
        }:
            torch.cuda.synchronize(device)

    def torch_state_dict(self) -> dict[str, Any]:
        """Return a state that the torch optimizer of the same name loads and goes on from."""
        if self._algorithm.torch_class is None:
            raise NotImplementedError(f"torch has no {type(self).__name__}: use state_dict()")
        settings = dict(zip(*self._parameters_and_settings(self.param_groups), strict=True))
        return state_dicts.for_torch(self, self.state_dict(), settings)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this optimizer, or of its torch or bitsandbytes counterpart.

        Saved options replace the groups' own, but for `optim_bits`. A state that does not fit
        raises ValueError and changes nothing.
        """
        # torch's own method would cast the codes to the parameter's dtype.
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        states: defaultdict[Tensor, State] = defaultdict(dict)
        try:
            saved = state_dicts.SavedState(state_dict, self, self._algorithm)
            for param, settings in zip(*self._parameters_and_settings(saved.groups), strict=True):
                if state := saved.state_of(param, settings):
                    states[param] = state
        except ValueError as error:
            raise ValueError(
                f"this state does not fit {type(self).__name__}: {error}. Nothing was loaded; use "
                "a state saved by the same kind of optimizer over the same parameters"
            ) from error
        self.__setstate__({"state": states, "param_groups": saved.groups})
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        # A copy has new parameter objects, which need the overrides of the old ones.
        self._wait_for_pages()
        overrides = current_overrides()
        params = (param for group in self.param_groups for param in group["params"])
        own = [(param, overrides[id(param)]) for param in params if id(param) in overrides]
        return {**super().__getstate__(), "overrides": own, "gradient_release": bool(self._release)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for param, options in state.pop("overrides", ()):
            GlobalOptimManager.get_instance().override_config(param, key_value_dict=options)
        release = state.pop("gradient_release", False)
        defaults = dict(state.get("defaults") or self.defaults)
        self._stepper = Stepper()
        super().__setstate__(state)
        self.defaults = defaults  # torch adds "differentiable", which not every optimizer has
        if release:
            self._release_gradients()
