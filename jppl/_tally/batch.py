"""From one batch's per-token NLLs to the two arrays of a tally."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jppl import _sharding, _validation
from jppl._engine.masking import flag_errors, mask_values
from jppl._predictions import broadcast_rows
from jppl._tally import first_error, summation
from jppl._validation.error_codes import ErrorCode

# The last axis of `Tally.sums`. This order is a stored format.
NATS, BYTE_NATS, TOKENS, BYTES, INVALID = _COLUMNS = range(5)

MAX_GROUPS = 2**22  # A group takes 52 bytes, so a tally takes at most 208 MiB.


def check_groups(groups: Any, num_groups: int | None) -> tuple[Any, int | None]:
    if (groups is None) != (num_groups is None):
        raise ValueError(
            f"`groups` and `num_groups` go together, but `num_groups` is {num_groups} and "
            f"`groups` is {'not ' * (groups is not None)}None."
        )
    return _validation.convert_ids("groups", groups), check_num_groups(num_groups)


def check_num_groups(num_groups: int | None) -> int | None:
    """`num_groups` as an int, or a `ValueError` before anything of that size is allocated."""
    num_groups = _validation.check_integer("num_groups", num_groups, at_least=1, optional=True)
    if (num_groups or 0) > MAX_GROUPS:
        raise ValueError(
            f"`num_groups` is {num_groups:,}; the limit is {MAX_GROUPS:,}. Number the groups "
            "that occur from 0, as `np.unique(groups, return_inverse=True)` does."
        )
    return num_groups


def sum_batch(
    nll: Array,
    mask: Array,
    error_codes: Array,
    groups: Array | None = None,
    num_groups: int | None = None,
    byte_counts: Array | None = None,
) -> tuple[Array, Array]:
    """`Tally.sums` and `Tally.fault`. `byte_counts` are the lengths of the targets."""
    if byte_counts is not None:
        byte_counts = jnp.where(mask, byte_counts, 0)
        error_codes = flag_errors(error_codes, byte_counts < 0, ErrorCode.BYTES)
    if groups is not None:
        assert num_groups is not None
        groups = _validation.check_ids("groups", jnp.asarray(groups))
        if groups.shape != mask.shape[:-1]:
            fix = f"Pass an id for each token, or for each sequence with shape {mask.shape[:-1]}."
            _validation.assert_shape("groups", groups, mask.shape, fix)
        groups = jnp.where(mask, broadcast_rows(groups, mask), 0)
        is_out_of_range = (groups < 0) | (groups >= num_groups)
        error_codes = flag_errors(error_codes, is_out_of_range, ErrorCode.GROUP)
        groups = jnp.where(is_out_of_range, 0, groups)

    nll = mask_values(nll, mask, error_codes)
    floats = {NATS: nll}
    counts: dict[int, Array] = {}
    if byte_counts is not None:
        floats[BYTE_NATS], counts[BYTES] = (
            jnp.where(byte_counts > 0, nll, 0),
            jnp.maximum(byte_counts, 0),
        )
    fractional_count = len(floats)
    # Columns of one dtype are summed by one kernel, so counts are floats while that is exact.
    flags = floats if summation.get_size_bound(nll) <= summation.FLOAT32_COUNT else counts
    flags |= {TOKENS: mask, INVALID: error_codes != 0}

    halves: dict[int, tuple[Array, Array]] = {}
    for columns, dtype in ((floats, nll.dtype), (counts, jnp.uint32)):
        if columns:
            arrays = [x.astype(dtype) for x in columns.values()]
            if groups is None or num_groups is None:
                totals = _sharding.stack(arrays, 0).sum(range(1, mask.ndim + 1), dtype)
            else:
                stacked = _sharding.stack(arrays)
                totals = summation.sum_by_group(stacked, groups, num_groups, fractional_count).T
            pairs = zip(*map(jnp.unstack, summation.split_pair(totals)), strict=True)
            halves |= zip(columns, pairs, strict=True)
    invalid = halves[INVALID][0] > 0
    if groups is not None:
        invalid |= is_out_of_range.any()  # A token with such an id could belong to any group.

    zeros = jnp.zeros_like(halves[NATS][0])
    high, low = map(list, zip(*(halves.get(c, (zeros, zeros)) for c in _COLUMNS), strict=True))
    for column in (NATS, BYTE_NATS):
        high[column] *= jnp.where(invalid, jnp.float32(jnp.nan), 1)
    sums = _sharding.stack([_sharding.stack(high), _sharding.stack(low)], -2)
    record = lax.expand_dims(first_error.find_first_error(error_codes), range(invalid.ndim))
    return sums, jnp.where(invalid[..., None], record, 0)
