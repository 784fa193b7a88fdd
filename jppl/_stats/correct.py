"""Whether the target is the argmax."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from jppl._stats.softmax import Softmax, Tile
from jppl._stats.statistic import Access, Statistic


@dataclasses.dataclass(frozen=True, eq=False)
class Correct(Statistic[tuple[Array, Array]]):
    """1.0 where the target is the most likely token, else 0.0; a tie goes to the lowest id.

    It ranks the logits before any soft-cap, which would round distant ones to the same value.

    >>> print(jppl.token_stats([[2, 1], [0, 0]], [0, 1], stats=jppl.stats.Correct()))
    [1. 0.]
    """

    access = Access.STREAMING
    combine = jnp.maximum
    differentiable = False
    needs_targets = True
    needs_sum = False

    def reduce_tile(self, tile: Tile) -> tuple[Array, Array]:
        """The largest raw logit before the target's column, and the largest after it."""
        columns = tile.columns
        assert columns.targets is not None
        raw_logits = columns.mask(tile.raw_logits.astype(columns.dtype), -math.inf)
        before = tile.ops.max(jnp.where(columns.ids < columns.targets, raw_logits, -math.inf))
        after = tile.ops.max(jnp.where(columns.ids > columns.targets, raw_logits, -math.inf))
        return before, after

    def finalize(self, partials: tuple[Array, Array], softmax: Softmax) -> Array:
        (before, after), target = partials, softmax.partials.raw_target_logit
        assert target is not None
        return ((target > before) & (target >= after)).astype(target.dtype)
