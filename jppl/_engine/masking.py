"""Which tokens are scored, and which of those are invalid.

An invalid token counts as scored, so that its NaN reaches the result.
"""

import jax.numpy as jnp
from jax import Array

from jppl import _validation
from jppl._predictions import broadcast_rows
from jppl._validation.error_codes import ErrorCode

IGNORE_INDEX = -100

# `next_token_targets` returns a boolean mask, so it encodes an invalid mask value as this target.
INVALID_MASK_TARGET = -(2**31)


def parse_mask(name: str, mask: Array | None, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Where the mask is 1, and where it is neither 0 nor 1."""
    if mask is None:
        return jnp.ones(shape, bool), jnp.zeros(shape, bool)
    _validation.assert_per_token(name, mask, shape)
    is_one = mask == jnp.ones((), mask.dtype)
    return is_one, ~is_one & (mask != jnp.zeros((), mask.dtype))


def find_scored(
    shape: tuple[int, ...],
    mask: Array | None,
    targets: Array | None = None,
    ignore_index: int | None = None,
) -> tuple[Array, Array]:
    """The boolean mask of the scored tokens, and each token's `ErrorCode` so far."""
    is_scored, is_invalid = parse_mask("mask", mask, shape)
    if targets is not None:
        is_invalid |= is_scored & (targets == INVALID_MASK_TARGET)
        if ignore_index is not None:
            is_scored &= targets != ignore_index
    is_scored |= is_invalid
    no_errors = jnp.zeros_like(is_scored, jnp.int32)
    return is_scored, flag_errors(no_errors, is_invalid, ErrorCode.MASK)


def flag_errors(error_codes: Array, is_invalid: Array, code: ErrorCode) -> Array:
    """Record `code` at the invalid tokens that have none yet."""
    return jnp.where(is_invalid & (error_codes == 0), jnp.int32(code), error_codes)


def mask_values(values: Array, mask: Array, error_codes: Array) -> Array:
    """0 where not scored, and NaN with a NaN gradient where invalid. Ids are -1 at both."""
    mask, is_valid = broadcast_rows(mask, values), broadcast_rows(error_codes == 0, values)
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return jnp.where(mask & is_valid, values, -1)
    # The product makes the gradient NaN. XLA rewrites a product with a 0-or-1 value as a select,
    # so only the sum is sure to make the value NaN. The factor is not `1 + zero`, since LLVM may
    # distribute that, and turn an infinite value into NaN.
    zero, one = (jnp.where(is_valid, jnp.array(x, values.dtype), jnp.nan) for x in (0, 1))
    return jnp.where(mask, values, 0) * one + zero


def mask_unscored(x: Array, mask: Array) -> Array:
    """Replace an unscored token's floats with ones, so that they neither give nor get a NaN."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return jnp.where(broadcast_rows(mask, x), x, jnp.ones_like(x))
