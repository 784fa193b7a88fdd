"""Targets and a mask from a row of tokens."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppl import _sharding, _validation
from jppl._engine.masking import IGNORE_INDEX, INVALID_MASK_TARGET, parse_mask
from jppl._validation import ArrayInput


def next_token_targets(
    tokens: ArrayInput,
    mask: ArrayInput | None = None,
    *,
    segment_ids: ArrayInput | None = None,
    target_mask: ArrayInput | None = None,
    shift: int = 1,
) -> tuple[Array, Array]:
    """Targets and a mask for next-token prediction, as long as `tokens`, so no logit is copied.

    Call it before a `shard_map` that splits the sequence: inside one, each shard looks like a full
    row, and loses its last targets.

    Args:
        tokens: `(..., T)` integer ids. As a target, -100 is not scored.
        mask: 1 at real tokens. Every token from a position to its target must be real.
        segment_ids: Packed documents, by integers of any width. Every token from a position to its
            target must be in one segment. Needs `mask`.
        target_mask: A completion mask, aligned with `tokens` and tested at the target alone.
        shift: How far ahead the target is: 2 for the second head of multi-token prediction.

    Returns:
        int32 targets, which are -100 where not scored, and a boolean mask of the others.

    >>> targets, mask = jppl.next_token_targets([5, 6, 7, 0], [1, 1, 1, 0])
    >>> targets.tolist(), mask.tolist()
    ([6, 7, -100, -100], [True, True, False, False])
    >>> jppl.next_token_targets([5, 6, 7, 8], shift=2)[0].tolist()
    [7, 8, -100, -100]
    """
    if segment_ids is not None and mask is None:
        raise ValueError(
            "`segment_ids` needs a `mask`, since libraries disagree on whether segment 0 is "
            "padding. If it is, pass `mask=segment_ids != 0`; if every token is real, pass "
            "`mask=jnp.ones_like(segment_ids)`."
        )
    shift = _validation.check_integer("shift", shift, at_least=1)
    arrays = {
        "tokens": tokens,
        "mask": mask,
        "segment_ids": _renumber_segments(segment_ids),
        "target_mask": target_mask,
    }
    return _compute_targets(shift, *map(_validation.convert_ids, arrays, arrays.values()))


def _renumber_segments(segment_ids: Any) -> Any:
    """Number the runs of 64-bit ids that are on the host, since narrowing could merge two."""
    if isinstance(segment_ids, list | tuple):
        if any(isinstance(x, Array) for x in jax.tree.leaves(segment_ids)):
            return [_renumber_segments(row) for row in segment_ids]
        segment_ids = np.asarray(segment_ids, None if np.size(segment_ids) else int)
    is_64_bit = isinstance(segment_ids, np.ndarray) and segment_ids.dtype in (np.int64, np.uint64)
    if not is_64_bit or not segment_ids.ndim:
        return segment_ids
    changes = np.diff(segment_ids, prepend=segment_ids[..., :1]) != 0
    return changes.cumsum(-1, np.int32)


@functools.partial(jax.jit, static_argnums=0)
def _compute_targets(shift: int, *arrays: Any) -> tuple[Array, Array]:
    return _sharding.shard_like(functools.partial(_shift_tokens, shift), *arrays)


def _shift_tokens(
    shift: int,
    tokens: Array,
    mask: Array | None,
    segment_ids: Array | None,
    target_mask: Array | None,
) -> tuple[Array, Array]:
    _validation.assert_shape("tokens", tokens, (..., None), "Pass a row of ids.", "(..., T)")
    tokens = _validation.check_ids("tokens", tokens)
    is_real, is_invalid = parse_mask("mask", mask, tokens.shape)
    is_target, is_invalid_target = parse_mask("target_mask", target_mask, tokens.shape)

    # `is_contiguous` marks positions whose next `distance` tokens are real and in their segment.
    is_contiguous, distance = is_real & _shift_left(is_real, 1), 1
    if segment_ids is not None:
        _validation.assert_per_token("segment_ids", segment_ids, tokens.shape)
        _validation.check_ids("segment_ids", segment_ids)  # They are compared at their own width.
        is_contiguous &= segment_ids == _shift_left(segment_ids, 1)
    while distance < shift:
        step = min(distance, shift - distance)
        is_contiguous, distance = is_contiguous & _shift_left(is_contiguous, step), distance + step

    scored = is_contiguous & _shift_left(is_target & (tokens != IGNORE_INDEX), shift)
    is_invalid |= is_invalid_target
    targets = jnp.where(scored, _shift_left(tokens, shift), IGNORE_INDEX)
    return jnp.where(is_invalid, INVALID_MASK_TARGET, targets), scored | is_invalid


def _shift_left(x: Array, steps: int) -> Array:
    """Each position's value `steps` later, and 0 past the end."""
    return jnp.concatenate([x[..., steps:], jnp.zeros_like(x[..., :steps])], -1)
