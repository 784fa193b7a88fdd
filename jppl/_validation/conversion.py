"""Converts lists and NumPy arrays to arguments that `jit` does not truncate."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

ArrayInput = ArrayLike | Sequence[Any]  # Nested lists serve as arrays.

# Wider ids saturate here, which is outside every vocabulary, so that none wraps to a valid id.
MAX_ID = 2**31 - 1


def convert_array(name: str, value: Any, list_dtype: Any = None, *, saturate: bool = False) -> Any:
    """Stack nested lists, and reject or saturate NumPy integers that `jit` would wrap."""
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            if item is None:
                raise ValueError(f"`{name}[{index}]` is None; expected a number.")
        if any(isinstance(x, jax.Array) for x in jax.tree.leaves(value)):
            with jax.numpy_dtype_promotion("standard"):
                return jnp.asarray(value, list_dtype)
        value = np.asarray(value, list_dtype)
        value = value if value.size else value.astype(list_dtype or np.int32)
    if isinstance(value, np.ndarray | np.integer) and value.dtype in (np.int64, np.uint64):
        if saturate:
            lowest = -MAX_ID if value.dtype == np.int64 else 0
            return np.asarray(np.clip(value, lowest, MAX_ID), np.int32)
        dtype = jax.dtypes.canonicalize_dtype(value.dtype)
        if (wraps := value != value.astype(dtype)).any():
            raise ValueError(
                f"`{name}` holds {np.extract(wraps, value)[0]}, which does not fit {dtype}. Cast "
                "it to a float dtype, or enable `jax_enable_x64`."
            )
    return value


def convert_argument(name: str, value: Any) -> Any:
    """For an argument of a user's function: a nested list, or any other pytree of arrays."""
    value = convert_array(name, value)
    return jax.tree.map(lambda leaf: convert_array(name, leaf), value)


def convert_ids(name: str, value: Any) -> Any:
    """For ids and masks, where every value beyond int32 is equally invalid."""
    return convert_array(name, value, saturate=True)


def convert_floats(name: str, value: Any) -> Any:
    """For real numbers, which NumPy integers of any size may stand for."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        return value.astype(float)
    return convert_array(name, value, float)
