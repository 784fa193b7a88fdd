"""Checks of static options, which raise `ValueError`."""

import math
import numbers
from typing import Any

import numpy as np

from jppl._validation.conversion import MAX_ID


def check_number(
    name: str, value: Any, *, above: float = -math.inf, within: tuple[float, float] | None = None
) -> float:
    """Return `value` as a finite float."""
    low, high = within or (-math.inf, math.inf)
    is_finite = isinstance(value, numbers.Real) and math.isfinite(value)
    if not (is_finite and value > above and low <= value <= high):
        bounds = f"in [{low}, {high}]" if within else f"above {above}"
        raise ValueError(f"`{name}` is {value!r}; expected a finite Python number {bounds}.")
    return float(value)


def check_integer(name: str, value: Any, *, at_least: int = -MAX_ID, optional: bool = False) -> Any:
    """Return `value` as an int, or None if it is None and `optional`."""
    if value is None and optional:
        return None
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not (is_integer and at_least <= value <= MAX_ID):
        bound = f" of at least {at_least}" if at_least > -MAX_ID else ""
        raise ValueError(f"`{name}` is {value!r}; expected a Python int{bound}, below 2**31.")
    return int(value)


def check_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise ValueError(f"`{name}` is a {type(value).__name__}; expected a function.")
