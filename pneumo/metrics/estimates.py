"""A metric with its confidence interval, and the base class that serializes typed metrics to metrics.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

# NaN means undefined. JSON has no NaN, so it is stored as null.
Number = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


@dataclass(frozen=True)
class Estimate:
    """A metric and its 95% CI. The bounds are NaN if it has no interval."""

    value: Number = math.nan
    low: Number = math.nan
    high: Number = math.nan

    @property
    def defined(self) -> bool:
        return not math.isnan(self.value)

    @property
    def includes_zero(self) -> bool:
        return not (self.low > 0 or self.high < 0)  # an undefined bound excludes nothing

    @property
    def complement(self) -> "Estimate":
        """One minus a proportion."""
        return Estimate(1 - self.value, 1 - self.high, 1 - self.low)

    def __neg__(self) -> "Estimate":
        return Estimate(-self.value, -self.high, -self.low)


def read_estimate(stored: Mapping[str, Any], key: str) -> Estimate:
    """Return the metric `key` of `stored`, a section of metrics.json such as "test". It is undefined if absent."""
    low, high = stored.get("intervals", {}).get(key) or (None, None)
    return Estimate(*(math.nan if number is None else float(number) for number in (stored.get(key), low, high)))


class Metrics(BaseModel):
    """Typed metrics. `model_dump()` returns the format of metrics.json, and `model_validate()` parses it.

    In that format an `Estimate` is a number, and its bounds are under "intervals". A field that was never set does not
    apply, and is omitted.
    """

    model_config = ConfigDict(frozen=True)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced."""
        return self.model_copy(update=changes)

    def has(self, key: str) -> bool:
        """Return whether the field `key` applies. For example, sensitivity requires a negative class."""
        return key in self.model_fields_set and getattr(self, key) is not None

    def get_estimate(self, key: str) -> Estimate:
        """Return the field `key` as an `Estimate`, which is undefined if the field does not apply."""
        if not self.has(key):
            return Estimate()
        value = getattr(self, key)
        return value if isinstance(value, Estimate) else Estimate(float(value))

    def get_value(self, key: str) -> float:
        """Return the point estimate of the field `key`, or NaN if it does not apply."""
        return self.get_estimate(key).value

    @model_serializer(mode="wrap")
    def _serialize(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        stored, intervals = {}, {}
        for key, dumped in dump(self).items():
            if key not in self.model_fields_set:
                continue
            value = getattr(self, key)
            stored[key] = value.value if isinstance(value, Estimate) else dumped
            if isinstance(value, Estimate) and not math.isnan(value.low):
                intervals[key] = [value.low, value.high]
        if any(isinstance(getattr(self, key), Estimate) for key in self.model_fields_set):
            stored["intervals"] = intervals
        return stored

    @model_validator(mode="before")
    @classmethod
    def _deserialize(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or "intervals" not in stored:
            return stored
        keys = [key for key, field in cls.model_fields.items() if field.annotation is Estimate and key in stored]
        return stored | {key: read_estimate(stored, key) for key in keys}
