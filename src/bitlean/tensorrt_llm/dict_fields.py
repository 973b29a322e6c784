"""Dataclasses to and from the dicts of TensorRT-LLM's config.json."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Self


@dataclass
class DictFields:
    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Keys that only some versions of TensorRT-LLM write are dropped if they are off."""
        known = {field.name for field in fields(cls)}
        if unknown := [key for key, value in values.items() if key not in known and value]:
            raise ValueError(f"{cls.__name__} has no {unknown[0]}: remove it, or turn it off")
        return cls(**{key: value for key, value in values.items() if key in known})
