"""The one way from the engine, which needs only NumPy, to the half of bitlean that needs torch."""

from typing import Any

from bitlean.errors import require_extra


def torch_side(work: str) -> Any:
    """Return the module backends.for_engine. `work` names what needs it, if torch is missing."""
    require_extra("torch", work, "torch")
    from bitlean.backends import for_engine

    return for_engine
