"""Reading the JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from bitlean.errors import blaming

_MAX_JSON_BYTES = 2**26


def read_json(path: Path, kind: type = dict) -> Any:
    with blaming(path):
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_JSON_BYTES >> 20} MiB")
        if not isinstance(content := json.loads(path.read_bytes()), kind):
            raise ValueError(f"it should hold a JSON {'object' if kind is dict else 'array'}")
        return content


def optional_json(path: Path) -> dict[str, Any]:
    return dict(read_json(path)) if path.is_file() else {}
