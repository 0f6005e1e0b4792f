"""The kinds of value that a key can hold. Values arrive as the text that was typed; the key's type reads it."""

import csv
import os
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from fire_train.errors import FireTrainError, nearest
from fire_train.registry import DEGRADATIONS

T = TypeVar("T")


def as_list(value: Any) -> list[Any]:
    """`[a,b]` is a list, unless a file has that very name. Items may be double-quoted. Anything else is one item."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, str) and value.startswith("[") and value.endswith("]") and not os.path.lexists(value):
        return [item.strip() for item in next(csv.reader([value[1:-1]], skipinitialspace=True))]
    return [value]


def _whole(value: Any) -> Any:
    """Let `9e4` be a whole number."""
    try:
        number = Decimal(value) if isinstance(value, str) else None
    except InvalidOperation:
        return value
    return (
        int(number)
        if number is not None and number.adjusted() < 30 and number.is_finite() and number % 1 == 0
        else value
    )


def _bounds(value: Any) -> list[Any]:
    bounds = as_list(value)
    if len(bounds) not in (1, 2):
        raise ValueError(f"expected one number or [low,high], but found {len(bounds)} values")
    return [bounds[0], bounds[-1]]


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"a range is [low,high], but {bounds[0]:g} is above {bounds[1]:g}")
    return bounds


def absolute(value: Any) -> Any:
    """The path that was typed, with `~` expanded and no longer tied to the working folder."""
    if value == "":
        raise ValueError("expected a path, but found nothing")
    return os.path.abspath(os.path.expanduser(value)) if isinstance(value, str | Path) else value  # noqa: PTH100, PTH111


Many = Annotated[list[T], BeforeValidator(as_list)]
Whole = Annotated[int, BeforeValidator(_whole)]
Range = Annotated[tuple[T, T], BeforeValidator(_bounds), AfterValidator(_ordered)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Location = Annotated[Path, BeforeValidator(absolute)]
Text = Annotated[str, Field(max_length=500, pattern=r"^[^\x00-\x1f\x7f]*$")]
Seed = Annotated[Whole, Field(ge=0, lt=2**63)]


class Options(BaseModel):
    """A group of keys. It cannot change, and it refuses any key that it does not have."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True, serialize_by_alias=True)

    @classmethod
    def key_names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def rearrange(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A subclass's chance to move keys before they are checked."""
        return values

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        keys = cls.key_names()
        if isinstance(values, str) and "name" in keys:
            values = {"name": values}
        if not isinstance(values, dict):
            return values
        values = cls.rearrange(values)
        for key in values if cls.model_config.get("extra") != "allow" else ():
            if key not in keys:
                near = next(cls._below(key), None) or nearest(key, keys)
                raise PydanticCustomError("unknown_key", "unknown key", {"key": key, "near": near, "keys": keys})
        return values

    @classmethod
    def _below(cls, key: str) -> Iterator[str]:
        """The dotted keys, one level down, that end in `key`."""
        for name, field in cls.model_fields.items():
            group = (*get_args(field.annotation), field.annotation)[0]
            if isinstance(group, type) and issubclass(group, Options) and key in group.key_names():
                yield f"{name}.{key}"

    @classmethod
    def check(cls, values: Any, under: str = "") -> Self:
        """Validate, and explain the first few faults by their dotted keys."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = dict.fromkeys(_explain(fault, under) for fault in error.errors())
            raise FireTrainError("\n".join(list(faults)[:3])) from None

    def plain(self) -> dict[str, Any]:
        """As names, numbers, lists and dictionaries."""
        return self.model_dump(mode="json", exclude_none=True)


def _explain(fault: ErrorDetails, under: str) -> str:
    path = [part for part in (under, *fault["loc"]) if isinstance(part, str) and part not in ("", "[key]")]
    key, context = ".".join(path), fault.get("ctx", {})
    if fault["type"] == "unknown_key":
        typed, near = (".".join([*path, context[name]]) for name in ("key", "near"))
        valid = f"\nKeys under {key}: {', '.join(context['keys'])}." if path else ""
        owners = [name for name, options in DEGRADATIONS.options.items() if context["key"] in options.key_names()]
        if owners and path[-1:] == ["degradation"]:
            return f"{typed} belongs to {key}={owners[0]}, which is not the one in use here.{valid}"
        return f"Unknown key {typed}. Did you mean {near}?{valid}"
    if fault["type"] == "missing" or (fault["input"] is None and key):
        return f"{key} is needed: add {key}=..."
    if fault["type"] == "value_error":
        return (f"{key}: " if key else "") + str(context["error"]) + "." * (not str(context["error"]).endswith("?"))
    expected = (
        "expected keys below it"
        if fault["type"] == "model_type"
        else fault["msg"].replace("Input should be", "expected")
    )
    in_counts = path[-1:] == ["noise"] and fault["type"] == "less_than_equal"
    advice = " White is 1: divide by its value in your files, such as 255 or 4095." * in_counts
    return f"{key}: {expected}, but found {fault['input']!r:.80}.{advice}"
