"""Weight formats by name, and the record that describes one in a checkpoint."""

import json
from dataclasses import asdict, fields
from functools import lru_cache
from typing import Any

from bitlean.formats.fp8_weights import Fp8Format
from bitlean.formats.grouped_weights import LAYOUTS, GroupedFormat
from bitlean.formats.int8_weights import Int8Format
from bitlean.formats.nibble_weights import NibbleFormat
from bitlean.formats.weight_format import WeightFormat

FORMAT_VERSION = 1  # of files, and of a weight without signs
_WITH_SIGNS = 2
SCHEMES: dict[str, type[WeightFormat]] = {
    "int8": Int8Format,
    "int8-weight": Int8Format,
    "int4": GroupedFormat,
    "nf4": NibbleFormat,
    "fp4": NibbleFormat,
    "fp8": Fp8Format,
    "fp8-e5m2": Fp8Format,
}


class NewerFormatError(ValueError):
    """Written by a later release."""


def check_scheme(scheme: Any) -> None:
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise ValueError(f"there is no scheme {scheme!r}: choose one of {', '.join(SCHEMES)}")


def check_version(version: Any, newest: int = FORMAT_VERSION) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"its format version is {version!r}")
    if version > newest:
        raise NewerFormatError(
            f"it has format version {version}, and this bitlean reads up to {newest}: "
            "upgrade bitlean"
        )


def format_for(scheme: str, rows: int, columns: int) -> WeightFormat:
    check_scheme(scheme)
    return SCHEMES[scheme].for_shape(scheme, rows, columns)


def to_record(format: WeightFormat) -> dict[str, Any]:
    record = {"version": _WITH_SIGNS, **asdict(format), "padding": format.padding}
    if not format.signs:  # earlier releases can then read it
        record["version"] = FORMAT_VERSION
        del record["signs"]
    return record | {"rotation": format.rotation if format.rotation > 1 else None}


def from_record(record: dict[str, Any]) -> WeightFormat:
    check_version(record.get("version"), _WITH_SIGNS)
    # GGUF's types are held as they come, and are no schemes to choose.
    if str(record.get("scheme")) not in LAYOUTS:
        check_scheme(record.get("scheme"))
    kind = SCHEMES.get(record["scheme"], GroupedFormat)
    values = {field.name: record.get(field.name) for field in fields(kind)}
    values["signs"] = record.get("signs", False)
    if values["rotation"] is None:
        values["rotation"] = 1
    for field in fields(kind):
        if type(values[field.name]) is not field.type:
            raise ValueError(f"its record gives {field.name} as {values[field.name]!r}")
    format = kind(**values)  # type: ignore[arg-type]
    if to_record(format) != record:
        raise ValueError(f"its record, {record}, contradicts itself")
    return format


# Operators of torch.library take no objects, so formats cross them as text.
@lru_cache(maxsize=1024)
def to_text(format: WeightFormat) -> str:
    return json.dumps(to_record(format))


@lru_cache(maxsize=1024)
def from_text(text: str) -> WeightFormat:
    return from_record(json.loads(text))
