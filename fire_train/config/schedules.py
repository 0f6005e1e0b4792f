"""A setting is one number, or a schedule: a list with a value for each iteration."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer
from pydantic.fields import FieldInfo

from fire_train.config.fields import as_list

T = TypeVar("T")
MOST_VALUES = 1000

_ONE_OR_ALL = AfterValidator(lambda values: values[0] if len(values) == 1 else values)

if TYPE_CHECKING:
    type Scheduled[T] = T | Any  # while it is learned, it holds tensors
else:
    Scheduled = Annotated[
        list[T],
        Field(min_length=1, max_length=MOST_VALUES),
        BeforeValidator(as_list),
        _ONE_OR_ALL,
        PlainSerializer(lambda value: value),
    ]


def is_scheduled(field: FieldInfo) -> bool:
    return any(mark is _ONE_OR_ALL for mark in field.metadata)


def per_iteration(value: Any, iterations: int) -> list[Any]:
    """A number is repeated. A schedule of another length is stretched, and keeps its first and last values."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    if iterations == 1 or len(values) == 1:
        return values[-1:] * iterations
    return [values[-(-k * (len(values) - 1) // (iterations - 1))] for k in range(iterations)]


def mapped(value: Any, change: Callable[..., Any]) -> Any:
    """`change` applied to a number, or to each value of a schedule. None stays None."""
    return [change(each) for each in value] if isinstance(value, list) else None if value is None else change(value)


def blended(first: Any, second: Any, share: float) -> Any:
    """The geometric mean of two settings, in which the second has the weight `share`."""
    if first == second:
        return first
    length = max(len(as_list(first)), len(as_list(second)))
    pairs = zip(per_iteration(first, length), per_iteration(second, length), strict=True)
    values = [a ** (1 - share) * b**share for a, b in pairs]
    return values if length > 1 else values[0]
