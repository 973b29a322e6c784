"""What the bodies of all requests share."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from bitlean.server.dialects import Refusal
from bitlean.server.settings import MOST_NESTING

Item = TypeVar("Item")
# Or a long list would give an error for each of its items.
Many = Annotated[list[Item], Field(fail_fast=True)]
Inputs = str | Many[str] | Many[int] | Many[Many[int]]
Count = Annotated[int, Field(ge=1, le=2**31)]
Length = Annotated[int, Field(ge=0, le=2**31)]
Json = dict[str, Any]


class Strict(BaseModel):
    """A field that is not listed is refused, unless it holds nothing."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="after")
    def _has_no_others(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value not in (None, [], {}):
                raise ValueError(f"the field {name[:40]!r} is not supported. Leave it out")
        return self


class Body(Strict):
    """A whole request, which may choose its model."""

    model: str | None = None


class Cutting(Strict):
    """Whether a long text is cut, and at which end."""

    truncate: bool | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None


class Truncating(Body, Cutting):
    """A request whose texts may be cut."""


Parsed = TypeVar("Parsed", bound=BaseModel)


def parsed(kind: type[Parsed], data: bytes) -> Parsed:
    """The body as this kind of request, or a refusal that names one field."""
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        found = error.errors(include_url=False, include_input=False, include_context=False)
    # Of a union's complaints, the one that got furthest is the one that was meant.
    deepest = max(found, key=lambda one: (one["type"] == "value_error", len(one["loc"])))
    cause = deepest["msg"].removeprefix("Value error, ")
    if "recursion limit" in cause:
        raise Refusal(422, f"the body is nested over {MOST_NESTING} deep")
    if deepest["type"] == "json_invalid":
        raise Refusal(400, f"the body must be JSON in UTF-8. {cause}", code="invalid_json")
    if deepest["type"] == "literal_error":
        cause += ", and nothing else is supported"
    steps = (str(step)[:40] for step in deepest["loc"])
    place = ".".join(
        s
        for s in steps
        if s not in ("str", "int") and s.replace("_", "").isalnum() and s == s.lower()
    )
    raise Refusal(422, f"{place}: {cause}" if place else cause, place or None)


def as_list(inputs: Any) -> list[Any]:
    """A list of ids is one input."""
    is_one = isinstance(inputs, str) or (inputs and isinstance(inputs[0], int))
    return [inputs] if is_one else list(inputs)
