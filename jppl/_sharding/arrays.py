"""Array operations that need an output sharding on an Explicit mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, NamedSharding, P, lax

from jppl._sharding.axes import get_mesh, use_mesh_of


def stack(arrays: Sequence[Array], axis: int = -1) -> Array:
    """`jnp.stack`, which fails under `vmap` over an Explicit axis if only some are batched."""
    joined, *others = (jnp.expand_dims(x, axis) for x in arrays)
    shape = [1] * joined.ndim
    shape[axis] = len(arrays)
    for i, x in enumerate(others, 1):
        joined = jnp.where(lax.iota("int32", len(arrays)).reshape(shape) == i, x, joined)
    return joined


def replicate[T](tree: T) -> T:
    return jax.tree.map(lambda x: jax.reshard(x, to) if (to := _make_sharding(x, P())) else x, tree)


def look_up(table: Array, ids: Array) -> Array:
    """`table[ids]`, sharded like the ids."""
    return table.at[ids].get(out_sharding=_make_sharding(ids, jax.typeof(ids).sharding.spec))


def take_from_rows(rows: Array, index: Array) -> Array:
    """`take_along_axis` on the last axis, which may be split. The result is like `index`."""
    return shard_like(
        lambda index, rows: jnp.take_along_axis(rows, index, -1, mode="promise_in_bounds"),
        index,
        rows,
    )


def scatter_sum(values: Array, ids: Array, count: int) -> Array:
    """The sum of the values with each id, on every device."""
    zeros = jnp.zeros((count, *values.shape[ids.ndim :]), values.dtype)
    return zeros.at[ids].add(values, out_sharding=_make_sharding(values, P()))


def shard_like[T](fn: Callable[..., T], first: Array, *args: Any) -> T:
    """`fn(first, *args)`, with results sharded like `first`; the compiler partitions the work."""
    mesh = get_mesh((first, args))
    if not mesh.explicit_axes:
        return fn(first, *args)
    spec = jax.typeof(first).sharding.spec
    with use_mesh_of((first, args)):
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=spec)(first, *args)


def _make_sharding(x: Array, spec: P) -> NamedSharding | None:
    """`spec` on the Explicit mesh of `x`, if there is one."""
    mesh = get_mesh(x)
    return NamedSharding(mesh, spec) if mesh.explicit_axes else None
