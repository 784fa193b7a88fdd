"""The entropy of the predicted distribution."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jppl._stats.softmax import Rescaling, Softmax, Tile
from jppl._stats.statistic import Access, Statistic


@dataclasses.dataclass(frozen=True, eq=False)
class Entropy(Statistic[Array]):
    """`-sum(p * log(p))`, in nats.

    >>> print(jppl.token_stats([[0, 0]], None, stats=jppl.stats.Entropy()).round(4))
    [0.6931]
    """

    access = Access.STREAMING
    needs_max = True

    def reduce_tile(self, tile: Tile) -> Array:
        """The first moment, `sum(exp(z - s) * (z - s))`, without the target's term."""
        return tile.ops.sum(_multiply_or_zero(tile.nontarget_exp, tile.shifted_logits))

    def rescale(self, moment: Array, rescaling: Rescaling) -> Array:
        correction = _multiply_or_zero(rescaling.nontarget_sum_exp, rescaling.log_factor)
        return moment * rescaling.factor + correction

    def finalize(self, moment: Array, softmax: Softmax) -> Array:
        if (shifted_target := softmax.shifted_target_logit) is not None:
            moment += _multiply_or_zero(softmax.ops.exp(shifted_target), shifted_target)
        return softmax.log_normalizer - moment / softmax.normalizer


def _multiply_or_zero(weights: Array, values: Array) -> Array:
    """`weights * values`, where `0 * -inf` is 0."""
    return weights * jnp.where(weights > 0, values, 0)
