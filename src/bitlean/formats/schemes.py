"""Layouts by their schemes' names, and the record that describes one in a checkpoint."""

from dataclasses import asdict, fields
from typing import Any

from bitlean.errors import NewerFormatError
from bitlean.formats.layouts import (
    GROUP_TYPES,
    Fp8Layout,
    GroupedLayout,
    Int8Layout,
    Layout,
    NibbleLayout,
)

FORMAT_VERSION = 1  # of files, and of a weight without signs
_WITH_SIGNS = 2
SCHEMES: dict[str, type[Layout]] = {
    "int8": Int8Layout,
    "int8-weight": Int8Layout,
    "int4": GroupedLayout,
    "nf4": NibbleLayout,
    "fp4": NibbleLayout,
    "fp8": Fp8Layout,
    "fp8-e5m2": Fp8Layout,
}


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


def layout_for(scheme: str, rows: int, columns: int) -> Layout:
    check_scheme(scheme)
    return SCHEMES[scheme].for_shape(scheme, rows, columns)


def to_record(layout: Layout) -> dict[str, Any]:
    record = {"version": _WITH_SIGNS, **asdict(layout), "padding": layout.padding}
    if not layout.signs:  # earlier releases can then read it
        record["version"] = FORMAT_VERSION
        del record["signs"]
    return record | {"rotation": layout.rotation if layout.rotation > 1 else None}


def layout_from_record(record: dict[str, Any]) -> Layout:
    check_version(record.get("version"), _WITH_SIGNS)
    # GGUF's types are held as they come, and are no schemes to choose.
    if str(record.get("scheme")) not in GROUP_TYPES:
        check_scheme(record.get("scheme"))
    kind = SCHEMES.get(record["scheme"], GroupedLayout)
    values = {field.name: record.get(field.name) for field in fields(kind)}
    values["signs"] = record.get("signs", False)
    if values["rotation"] is None:
        values["rotation"] = 1
    for field in fields(kind):
        if type(values[field.name]) is not field.type:
            raise ValueError(f"its record gives {field.name} as {values[field.name]!r}")
    layout = kind(**values)  # type: ignore[arg-type]
    if to_record(layout) != record:
        raise ValueError(f"its record, {record}, contradicts itself")
    return layout
