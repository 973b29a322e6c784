"""PEFT is optional, and slow to import."""

from typing import Any


def import_peft() -> Any:
    try:
        import peft
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"bitlean.lora needs {error.name}: install bitlean with its hf extra "
            '(in its checkout, pip install ".[hf]")',
            name=error.name,
        ) from error
    return peft
