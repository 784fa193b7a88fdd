"""Sums that stay accurate in float32.

A *pair* is a float32 array whose axis -2 holds a rounded value and its rounding error. That is
48 bits: integers are exact up to 2**47, or 1.4e14.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jppl import _sharding

FLOAT32_COUNT = 2**24  # Up to here, float32 holds every integer.


def compute_mean(total: Array, count: Array) -> Array:
    """`total / count`. Where the count is 0 it is NaN, and its gradient is 0."""
    is_nonempty = count > 0
    return jnp.where(
        is_nonempty, total / jnp.where(is_nonempty, count, 1).astype(total.dtype), jnp.nan
    )


def split_pair(values: Array) -> tuple[Array, Array]:
    """The two halves of a pair, from floats or uint32."""
    if values.dtype == jnp.uint32:
        low = jnp.where(values > FLOAT32_COUNT, values & 0xFF, 0)
        return (values - low).astype(jnp.float32), low.astype(jnp.float32)
    if values.dtype == jnp.float32:
        return values, jnp.zeros_like(values)
    # Without the barrier, XLA may drop the rounding.
    high = lax.optimization_barrier(values.astype(jnp.float32))
    low = jnp.where(jnp.isfinite(high), values - high.astype(values.dtype), 0)
    return high, low.astype(jnp.float32)


def add_pairs(a: Array, b: Array) -> Array:
    high, error = _two_sum(a[..., 0, :], b[..., 0, :])
    low = error + (a[..., 1, :] + b[..., 1, :])
    return jnp.stack(_two_sum(high, jnp.where(jnp.isfinite(high), low, 0)), -2)


def sum_pairs(pairs: Array) -> Array:
    """Sum over axis 0, by halves."""
    while (count := len(pairs)) != 1:
        half = max(1, -(-count // 2))
        pairs = jnp.concatenate(
            [pairs, jnp.zeros_like(pairs, shape=(2 * half - count, *pairs.shape[1:]))]
        )
        pairs = add_pairs(pairs[:half], pairs[half:])
    return pairs[0]


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and its exact rounding error."""
    # Without the barrier, XLA cancels `(a + b) - a` when `a` is a constant.
    a, b = lax.optimization_barrier((a, b))
    rounded = a + b
    from_b = rounded - a
    error = (a - (rounded - from_b)) + (b - from_b)
    return rounded, jnp.where(jnp.isfinite(rounded), error, 0)


def get_size_bound(x: Array) -> int:
    """The size of `x`; or, if it is symbolic in an exported function, one beyond any real batch."""
    return 2 * FLOAT32_COUNT if jax.export.is_symbolic_dim(x.size) else x.size


def sum_by_group(values: Array, groups: Array, count: int, fractional_count: int) -> Array:
    """Sum `(..., K)` values that are not negative into `(count, K)`.

    A scatter adds one value at a time, and in float32 drifts by 1e-3 over a million of them. So
    the leading bits are summed as integers, in units set by an estimate of the sum. Only the first
    `fractional_count` columns need that: the others are counts.
    """
    estimate = _sharding.scatter_sum(values, groups, count)
    if values.dtype != jnp.float32:
        return estimate
    values, estimate, counts = (
        values[..., :fractional_count],
        estimate[:, :fractional_count],
        estimate[:, fractional_count:],
    )
    is_scalable = jnp.isfinite(estimate) & (estimate > 1e-20)
    scale = lax.stop_gradient(jnp.where(is_scalable, estimate, 1))
    # The power of two at or below the estimate, over 2**28: the units fit int32 with room.
    power = lax.bitcast_convert_type(scale, jnp.int32) & 0x7F800000
    unit = lax.bitcast_convert_type(power, jnp.float32) * 2.0**-28
    scaled = lax.stop_gradient(values) / _sharding.look_up(unit, groups)
    leading = jnp.round(scaled)
    # The remainders are fixed-point too, as fine as their count allows.
    resolution = 2.0 ** (31 - get_size_bound(groups).bit_length())
    limbs = jnp.stack([leading, jnp.round((scaled - leading) * resolution)], -1).astype(jnp.int32)
    sums = _sharding.scatter_sum(limbs, groups, count).astype(jnp.float32)
    exact = (sums[..., 0] + sums[..., 1] / resolution) * unit
    correction = lax.stop_gradient(jnp.where(is_scalable, exact - estimate, 0))
    return jnp.concatenate([estimate + correction, counts], -1)
