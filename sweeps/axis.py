"""The values that a study gives one key."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Self

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import Field, PositiveFloat, model_validator

from distill.settings import Section

MAX_TRIALS = 10_000

Values = Annotated[list[Any], Field(min_length=1, max_length=MAX_TRIALS)]


def is_numeric(values: Iterable[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


class Axis(Section):
    """The values of one key: a list (`grid`, `choice`) or a range."""

    grid: Values | None = None
    choice: Values | None = None
    uniform: tuple[float, float] | None = None
    log_uniform: tuple[PositiveFloat, PositiveFloat] | None = None
    integer: tuple[int, int] | None = None

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError(f"set exactly one of {', '.join(Axis.model_fields)}")
        if not self.values and self.bounds[0] >= self.bounds[1]:
            raise ValueError("a range is [low, high], with low < high")
        return self

    @property
    def values(self) -> list[Any]:
        """The listed values, or [] for a range."""
        return self.grid or self.choice or []

    @property
    def bounds(self) -> tuple[Any, Any]:
        """The low and high end of a range, both inclusive."""
        bounds = self.uniform or self.log_uniform or self.integer
        assert bounds
        return bounds

    @property
    def samples(self) -> list[Any]:
        """The values to validate. An interior value detects a range over a key that accepts only some numbers."""
        if self.values:
            return self.values
        low, high = self.bounds
        interior_value = low + 1 if self.integer else low + (high - low) / math.pi
        return [low, high, self.decode(interior_value)]

    @property
    def distribution(self) -> BaseDistribution:
        """Listed values are sampled by index. Numbers are sorted, so the sampler can use the order of indices."""
        if self.values and is_numeric(self.values):
            return IntDistribution(0, len(self.values) - 1)
        if self.values:
            return CategoricalDistribution(range(len(self.values)))
        low, high = self.bounds
        return IntDistribution(low, high) if self.integer else FloatDistribution(low, high, log=bool(self.log_uniform))

    def contains(self, other: Self) -> bool:
        """Return whether this axis is of the kind of `other`, and has all of its values."""
        if self.model_fields_set != other.model_fields_set:
            return False
        return all(self.encode(value) is not None for value in other.values or other.bounds)

    def decode(self, sample: Any) -> Any:
        """Return the config value for a `sample` of `distribution`. A float is rounded to four significant digits."""
        if self.values:
            return self.values[sample]
        low, high = self.bounds
        return sample if self.integer else min(max(float(f"{sample:.4g}"), low), high)

    def encode(self, value: Any) -> Any:
        """The inverse of `decode`. Return None if `value` is not on the axis."""
        if self.values:
            return self.values.index(value) if value in self.values else None
        low, high = self.bounds
        return value if value is not None and low <= value <= high else None
