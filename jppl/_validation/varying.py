"""The axes of an enclosing `shard_map` along which a value varies, according to its type."""

from typing import Any

import jax
from jax import lax


def get_varying_axes(tree: Any) -> frozenset[str]:
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset(axis for each in types for axis in each.manual_axis_type.varying)


def cast_to_varying(tree: Any, axes: frozenset[str]) -> Any:
    """Make every array of `tree` vary along at least `axes`."""

    def cast_array(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - get_varying_axes(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast_array, tree) if axes else tree
