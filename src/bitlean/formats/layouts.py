"""The layouts of a quantized matrix: which flat parts it has, and their sizes."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

ArraySizes = dict[str, tuple[str, int]]  # of each part: its dtype's name, and its length

# In the order in which kernels take them.
PARTS = (
    *("codes", "scales", "float_columns", "float_values"),
    *("table", "scale_codes", "scale_table", "scale_offset"),
)
MAX_SIDE = 2**24
GROUP = 32  # rows are padded to a multiple of so many columns
ROTATION_SIZES = (1, 32, 64, 128)  # 1 is no rotation
# Whatever converts a matrix takes this many weights at a time, never a whole large one.
_TILE = 2**18
_GPU_TILE = 2**23  # so that an operation takes longer than its launch

# A language model's few huge activations meet its few huge weights. The columns with the largest
# weights therefore stay in float, for up to 1/64 of a byte per weight.
_COLUMNS_PER_FLOAT_COLUMN = 256
MAX_FLOAT_COLUMNS = 8

WEIGHT_RUN_NORM = 181  # leaves as much to the inputs: 181 * 181 < 2**15. See numerics/int8_codes.
MAX_RUN_NORM = 512  # of 16 codes of -128

NIBBLE_BLOCKS = tuple(2**power for power in range(5, 13))
NIBBLE_NEST = 256  # the scales that share a scale

STRIP = 16  # the rows whose groups lie side by side
GROUP_NEST = 8  # the groups that share a scale, where each has codes for its own
NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # IQ4_NL's
FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice those of MXFP4


def padded_width(columns: int) -> int:
    return columns + -columns % GROUP


def float_count_for(columns: int) -> int:
    return min(columns // _COLUMNS_PER_FLOAT_COLUMN, MAX_FLOAT_COLUMNS)


def rotation_for(padded_columns: int) -> int:
    return math.gcd(padded_columns, ROTATION_SIZES[-1])


def tiles_of(rows: int, columns: int, multiple: int = 1, on_cpu: bool = True) -> list[slice]:
    """Cut rows into runs of a handy size, each but the last a multiple of `multiple`."""
    step = max((_TILE if on_cpu else _GPU_TILE) // columns // multiple, 1) * multiple
    return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]


def check_threshold(threshold: float) -> None:
    if not (threshold >= 0 and math.isfinite(threshold)):
        raise ValueError(f"threshold must be 0 (off) or positive, not {threshold}")


@dataclass(frozen=True)
class Layout:
    """Of a matrix with a row for each output. It is held as named, flat arrays: its parts.

    The codes stand for the stored rows: without their float columns, padded, and rotated.
    """

    scheme: str
    rows: int
    columns: int
    rotation: int = 1
    float_count: int = 0
    signs: bool = field(default=False, kw_only=True)  # which precede the rotation

    def __post_init__(self) -> None:
        if not (0 < self.rows <= MAX_SIDE and 0 < self.columns <= MAX_SIDE):
            raise ValueError(
                f"a quantized weight has 1 to {MAX_SIDE:,} rows and columns, not {self.rows:,} by "
                f"{self.columns:,}: keep that layer in float"
            )
        if self.rotation not in ROTATION_SIZES or (self.columns + self.padding) % self.rotation:
            raise ValueError(f"a rotation of {self.rotation} does not fit {self.columns} columns")
        if self.signs and self.rotation == 1:
            raise ValueError("it has signs, and no rotation")
        if not 0 <= self.float_count <= min(MAX_FLOAT_COLUMNS, self.columns):
            raise ValueError(f"it cannot have {self.float_count} float columns")

    @classmethod
    def for_shape(cls, scheme: str, rows: int, columns: int) -> Self:
        """With the settings that bitlean chooses when it quantizes."""
        return cls(scheme, rows, columns, float_count=float_count_for(columns))

    @property
    def padding(self) -> int:
        """The zeros after each row."""
        return -self.columns % GROUP

    def code_sizes(self) -> ArraySizes:
        """Of all parts but the float columns'."""
        raise NotImplementedError

    def array_sizes(self) -> ArraySizes:
        sizes = self.code_sizes()
        if self.float_count:
            sizes["float_columns"] = ("int32", self.float_count)
            sizes["float_values"] = ("float32", self.float_count * self.rows)
        return sizes

    def check_float_columns(self, columns: list[int]) -> None:
        if len({column for column in columns if 0 <= column < self.columns}) < len(columns):
            raise ValueError(f"its float columns, {columns}, repeat or lie outside it")


@dataclass(frozen=True)
class Int8Layout(Layout):
    """Rotated int8 rows, each with a scale."""

    run_norm: int = 0  # the codes' bound if inputs are int8 too, else 0
    threshold: float = 0.0  # input columns that reach it are not rounded; 0 is off

    def __post_init__(self) -> None:
        super().__post_init__()
        check_threshold(self.threshold)
        has_bound = WEIGHT_RUN_NORM <= self.run_norm <= MAX_RUN_NORM
        if not (has_bound if self.scheme == "int8" else self.run_norm == 0):
            raise ValueError(f"a run norm of {self.run_norm} does not fit {self.scheme}")

    @classmethod
    def for_shape(cls, scheme: str, rows: int, columns: int) -> Self:
        plain = super().for_shape("int8-weight", rows, columns)
        run_norm = WEIGHT_RUN_NORM if scheme == "int8" else 0
        rotation = rotation_for(columns + plain.padding)
        return replace(plain, scheme=scheme, rotation=rotation, run_norm=run_norm)

    def with_float_inputs(self) -> Self:
        return replace(self, scheme="int8-weight", run_norm=0, threshold=0.0)

    def code_sizes(self) -> ArraySizes:
        return {
            "codes": ("int8", self.rows * (self.columns + self.padding)),
            "scales": ("float32", self.rows),
        }


@dataclass(frozen=True)
class Fp8Layout(Layout):
    """Rows of 8-bit floats, each with a scale."""

    # The codes are held as bytes, which nothing mistakes for floats to be cast.
    def code_sizes(self) -> ArraySizes:
        return {
            "codes": ("uint8", self.rows * (self.columns + self.padding)),
            "scales": ("float32", self.rows),
        }


@dataclass(frozen=True)
class NibbleLayout(Layout):
    """NF4 and FP4: codes of four bits into a table, in blocks that share a scale."""

    block: int = 64
    nested: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block not in NIBBLE_BLOCKS:
            raise ValueError(f"a block has one of {NIBBLE_BLOCKS} weights, not {self.block}")

    @property
    def padding(self) -> int:
        return 0

    @property
    def _block_count(self) -> int:
        return -(-self.rows * self.columns // self.block)

    def code_sizes(self) -> ArraySizes:
        blocks = self._block_count
        sizes = {"codes": ("uint8", blocks * self.block // 2), "table": ("float32", 16)}
        if not self.nested:
            return sizes | {"scales": ("float32", blocks)}
        return sizes | {
            "scales": ("float32", -(-blocks // NIBBLE_NEST)),
            "scale_codes": ("uint8", blocks),
            "scale_table": ("float32", 256),
            "scale_offset": ("float32", 1),
        }


class GroupType(NamedTuple):
    """A weight is its group's scale times its code's value, plus any minimum."""

    bits: int
    least: int = 0  # the value of code 0, unless the values are from a table
    is_nonlinear: bool = False
    has_minimum: bool = False
    # Of a group: for its scale, or for that of each half, and then as many for any minima.
    scale_codes: int = 0
    is_float4: bool = False  # the values are FLOAT4

    @property
    def values(self) -> tuple[int, ...]:
        if self.is_nonlinear or self.is_float4:
            return NONLINEAR if self.is_nonlinear else FLOAT4
        return tuple(range(self.least, self.least + 2**self.bits))


GROUP_TYPES = {
    "int4": GroupType(4, is_nonlinear=True),
    "q4_0": GroupType(4, -8),
    "q4_1": GroupType(4, has_minimum=True),
    "q5_0": GroupType(5, -16),
    "q5_1": GroupType(5, has_minimum=True),
    "q8_0": GroupType(8, -128),
    "iq4_xs": GroupType(4, is_nonlinear=True, scale_codes=1),
    "mxfp4": GroupType(4, is_float4=True),
    "q2_k": GroupType(2, has_minimum=True, scale_codes=4),
    "q3_k": GroupType(3, -4, scale_codes=2),
    "q4_k": GroupType(4, has_minimum=True, scale_codes=2),
    "q5_k": GroupType(5, has_minimum=True, scale_codes=2),
    "q6_k": GroupType(6, -32, scale_codes=2),
}


@dataclass(frozen=True)
class GroupedLayout(Layout):
    """int4, and GGUF's block types: codes in groups of 32 columns that share a scale."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rotation > 1 or self.float_count:
            raise ValueError(f"{self.scheme} has no rotation and no float columns")
        if self.group_type.scale_codes and self.columns % (GROUP_NEST * GROUP):
            raise ValueError(f"{self.scheme} needs a multiple of {GROUP_NEST * GROUP} columns")

    @classmethod
    def for_shape(cls, scheme: str, rows: int, columns: int) -> Self:
        return cls(scheme, rows, columns)

    @property
    def group_type(self) -> GroupType:
        return GROUP_TYPES[self.scheme]

    def row_shapes(self) -> dict[str, tuple[str, int, int, int]]:
        """What a row has of each part. In a strip, the rows come before the last axis."""
        kind, groups = self.group_type, (self.columns + self.padding) // GROUP
        scales = groups // GROUP_NEST if kind.scale_codes else groups
        shapes = {
            "codes": ("uint8", groups, kind.bits, 4),
            "scales": ("float16", scales, 1 + kind.has_minimum, 1),
        }
        if kind.scale_codes:
            shapes["scale_codes"] = ("int8", groups, kind.scale_codes, 1)
        return shapes

    def code_sizes(self) -> ArraySizes:
        rows = self.rows + -self.rows % STRIP
        return {
            name: (dtype, rows * a * b * c) for name, (dtype, a, b, c) in self.row_shapes().items()
        }
