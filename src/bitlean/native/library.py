"""Loading the native library, and choosing its instruction set."""

import ctypes
import os
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import bitlean.native
from bitlean.native import abi, training_abi
from bitlean.native.threads import default_threads

# Numbered as in api.h. "avx512" has VNNI and "neon" i8mm, which those before them have not.
_X86 = ("avx2", "avxvnni", "avx512bw", "avx512", "avx512bf16", "amx")
_ARM = ("neon-base", "neon-dot", "neon")
_INSTRUCTION_SETS = ("scalar", *_X86, *_ARM)
# These have run only under emulation, so they check themselves at first use.
UNPROVEN = ("amx", *_ARM)
# What each cap admits. That of another kind of processor leaves the scalar kernels.
_CAPS: dict[str, tuple[str, ...]] = {"scalar": ("scalar",)} | {
    name: ("scalar", *family[: index + 1])
    for family in (_X86, _ARM)
    for index, name in enumerate(family)
}
_BACKEND_KEY, _ISA_KEY = map(os.environ.encodekey, ("BITLEAN_BACKEND", "BITLEAN_ISA"))


class Library:
    """The loaded library. Construction raises OSError if it cannot be used."""

    def __init__(self, path: Path) -> None:
        self.functions = ctypes.CDLL(str(path))
        if self.functions.bitlean_abi_version() != abi.VERSION:
            raise OSError(f"{path} belongs to another version of bitlean")
        for name, types in (abi.ARGUMENTS | training_abi.ARGUMENTS).items():
            getattr(self.functions, name).argtypes = types
        self.instruction_sets = [
            name
            for number, name in enumerate(_INSTRUCTION_SETS)
            if self.functions.bitlean_supports_isa(number)
        ]
        self.pool = ctypes.cast(self.functions.bitlean_pool_parallel_for, ctypes.c_void_p).value

    def failure_of(self, name: str) -> str | None:
        """Why an instruction set that the CPU has cannot be used, if so."""
        number = _INSTRUCTION_SETS.index(name)
        if not self.functions.bitlean_request_isa(number):
            return f"the operating system refuses {name}"
        if name in UNPROVEN and not self.functions.bitlean_check_isa(number):
            return f"{name} failed its self-check"
        return None


class Kernels(NamedTuple):
    """What CPU tensors run on."""

    name: str  # an instruction set, "reference" or "triton"
    reason: str
    library: Library | None = None
    failed: bool = False  # the library was wanted, and could not be loaded
    is_forced: bool = False  # to be the reference, on every device

    @property
    def functions(self) -> Any:
        assert self.library
        return self.library.functions

    @property
    def number(self) -> int:
        """Of the instruction set, as in api.h."""
        return _INSTRUCTION_SETS.index(self.name)

    def runtime(self, threads: int | None = None) -> abi.Runtime:
        """On the engine's own pool."""
        assert self.library
        return abi.Runtime(self.library.pool, threads or default_threads(), self.number)

    def panel_width(self) -> int:
        """The rows of a weight that its microkernel takes at once."""
        return int(self.functions.bitlean_panel_width(self.runtime(1)))


def select_kernels() -> Kernels:
    """The best that this machine has, within what the environment's variables allow."""
    # Every product asks, and os.environ.get takes microseconds for a variable that is not set.
    encoded = os.environ._data  # type: ignore[attr-defined]
    if _BACKEND_KEY not in encoded and _ISA_KEY not in encoded:
        return _select("", "")
    return _select(os.environ.get("BITLEAN_BACKEND", ""), os.environ.get("BITLEAN_ISA", ""))


def kernels_in_use() -> Kernels:
    """`select_kernels`, for those about to compute: it warns once if the library is broken."""
    kernels = select_kernels()
    if kernels.failed:
        _warn_of_slow_path(kernels.reason)
    return kernels


@cache
def _warn_of_slow_path(reason: str) -> None:
    warnings.warn(f"bitlean runs on plain PyTorch, which is far slower: {reason}", stacklevel=3)


@cache
def _select(backend: str, cap: str) -> Kernels:
    if backend.lower() not in ("", "reference", "triton"):
        raise ValueError(f"BITLEAN_BACKEND is {backend!r}: set it to 'reference' or unset it")
    if cap and cap.lower() not in _CAPS:
        raise ValueError(f"BITLEAN_ISA is {cap!r}: set it to one of {', '.join(_CAPS)} or unset it")
    if backend.lower() == "triton":
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError(
                "BITLEAN_BACKEND=triton is for tests: set TRITON_INTERPRET=1 or unset it"
            )
        return Kernels("triton", "BITLEAN_BACKEND=triton runs the GPU's kernels in an interpreter")
    if backend:
        reason = "BITLEAN_BACKEND=reference asks for plain PyTorch"
        return Kernels("reference", reason, is_forced=True)
    try:
        library = Library(_library_path())
    except (OSError, AttributeError) as error:
        remedy = "reinstall bitlean with g++ or clang++ at hand"
        reason = f"the native library did not load ({error}); {remedy}"
        return Kernels("reference", reason, failed=True)
    return _best_of(library, cap)


def _best_of(library: Library, cap: str) -> Kernels:
    best, reasons = library.instruction_sets[-1], list[str]()
    allowed = [name for name in library.instruction_sets if name in _CAPS[cap.lower() or best]]
    if allowed[-1] != best:
        reasons.append(f"capped by BITLEAN_ISA={cap}; this CPU could run {best}")
    while failure := library.failure_of(allowed[-1]):
        reasons.append(failure)
        allowed.pop()
    reasons = reasons or ["the best instruction set that both this CPU and this build have"]
    if allowed[-1] in UNPROVEN:
        reasons.append("it has been tested only under emulation, and passed its self-check here")
    return Kernels(allowed[-1], "; ".join(reasons), library)


def _library_path() -> Path:
    # An editable install spreads the package over two folders.
    for folder in bitlean.native.__path__:
        if (path := Path(folder, "libbitlean.so")).exists():
            return path
    raise OSError("bitlean was installed without a C++ compiler")
