"""Validation of settings against pydantic models, with error messages that name the key."""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from jointnet.utils.errors import UserError, suggest_closest_name


class Settings(BaseModel):
    """An immutable model that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


S = TypeVar("S", bound=BaseModel)
T = TypeVar("T")


def _check_bounds_order(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"{list(bounds)} runs backwards. Write [minimum, maximum].")
    return bounds


def _repeat_scalar(count: int) -> BeforeValidator:
    return BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value] * count)


UnitInterval = Annotated[float, Field(ge=0, le=1)]
Range = Annotated[tuple[T, T], _repeat_scalar(2), AfterValidator(_check_bounds_order)]
"""[minimum, maximum], or one number for both."""
ListOrScalar = Annotated[list[T], _repeat_scalar(1)]
"""A list, or a scalar for a list of one item."""
OneOrMore = Annotated[ListOrScalar[T], Field(min_length=1)]


def _list_field_names(schema: Any, location: tuple[int | str, ...]) -> list[str]:
    for key in location:
        if key in schema.model_fields:
            annotation = schema.model_fields[key].annotation
            schema = next(
                (option for option in (annotation, *get_args(annotation)) if hasattr(option, "model_fields")), schema
            )
    return list(schema.model_fields)


def validate(schema: type[S], values: Any, source: str = "", prefix: str = "") -> S:
    """Validate `values` as a `schema`. An error names the file `source` and the dotted key, starting with `prefix`."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
    location = first_error["loc"]
    if first_error["type"] == "extra_forbidden":
        cause = f"unknown key. {suggest_closest_name(location[-1], _list_field_names(schema, location[:-1]))}"
    elif first_error["type"] == "missing":
        cause = "missing. Add it."
    elif first_error["type"] == "value_error":
        cause = str(first_error["ctx"]["error"])
    else:
        cause = f"{first_error['msg'][0].lower()}{first_error['msg'][1:]}, not {str(first_error['input'])[:60]!r}."
    key = ".".join(str(part) for part in (prefix, *location) if part != "")
    raise UserError(": ".join(filter(None, [source, key, cause])))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON ({error}). Repair the file, or copy it again.") from None
