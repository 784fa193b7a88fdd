"""The largest logit."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jppl._stats.softmax import Softmax, Tile
from jppl._stats.statistic import Access, Statistic


@dataclasses.dataclass(frozen=True, eq=False)
class MaxLogit(Statistic[Array]):
    """The largest final logit. It carries no gradient.

    >>> print(jppl.token_stats([[2, 5, 0]], None, stats=jppl.stats.MaxLogit()))
    [5.]
    """

    access = Access.STREAMING
    combine = jnp.maximum
    differentiable = False
    needs_sum = False

    def reduce_tile(self, tile: Tile) -> Array:
        return tile.max_raw_logit

    def finalize(self, raw_logit: Array, softmax: Softmax) -> Array:
        return softmax.transform.apply_scale(softmax.transform.compute_unscaled(raw_logit))
