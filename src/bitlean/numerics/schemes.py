"""The format for a scheme, a layout or a record."""

import json
from functools import lru_cache
from typing import Any

from bitlean.formats.layouts import Layout
from bitlean.formats.schemes import layout_for, layout_from_record, to_record
from bitlean.numerics.fp8_weights import Fp8Format
from bitlean.numerics.grouped_weights import GroupedFormat
from bitlean.numerics.int8_weights import Int8Format
from bitlean.numerics.nibble_weights import NibbleFormat
from bitlean.numerics.weight_format import WeightFormat

_FORMATS: tuple[type[WeightFormat], ...] = (Int8Format, GroupedFormat, NibbleFormat, Fp8Format)


def format_of(layout: Layout) -> WeightFormat:
    kind = next(kind for kind in _FORMATS if issubclass(kind, type(layout)))
    return kind(**vars(layout))


def format_for(scheme: str, rows: int, columns: int) -> WeightFormat:
    return format_of(layout_for(scheme, rows, columns))


def from_record(record: dict[str, Any]) -> WeightFormat:
    return format_of(layout_from_record(record))


# Operators of torch.library take no objects, so formats cross them as text.
@lru_cache(maxsize=1024)
def to_text(format: WeightFormat) -> str:
    return json.dumps(to_record(format))


@lru_cache(maxsize=1024)
def from_text(text: str) -> WeightFormat:
    return from_record(json.loads(text))
