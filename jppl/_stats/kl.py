"""The Kullback-Leibler divergence."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from jppl._predictions.pytree import STATIC
from jppl._stats.divergence import Divergence, clamp_to_zero
from jppl._stats.softmax import Rescaling, Softmax, Tile
from jppl._stats.statistic import Access, Distribution

# `sum(exp_p * (shifted_p - shifted_q))`; and `sum(exp_p)`, if the softmax's sum excludes a target.
Partials = tuple[Array, Array | None]


@dataclasses.dataclass(frozen=True, eq=False)
class KL(Divergence[Partials]):
    """`KL(reference || logits)`, in nats. Both sides get a gradient.

    Args:
        reference: Any prediction over the same tokens and vocabulary.
        reverse: Whether to return `KL(logits || reference)`.
        temperature: A Python number that divides both sides' logits, for this statistic only.

    >>> print(jppl.token_stats([[0, 0]], None, stats=jppl.stats.KL(jppl.Probs([[1, 0]]))).round(4))
    [0.6931]
    """

    reverse: bool = dataclasses.field(default=False, kw_only=True, metadata=STATIC)

    access = Access.STREAMING

    def get_distributions(self) -> tuple[Distribution, ...]:
        """`p`, then `q`, of `KL(p || q)`."""
        return super().get_distributions()[:: -1 if self.reverse else 1]

    def reduce_tile(self, p: Tile, q: Tile) -> Partials:
        in_p, in_q = _find_support(p), _find_support(q)
        log_ratios = jnp.where((p.exp_logits > 0) & in_q, p.shifted_logits - q.shifted_logits, 0)
        # NaN marks a column in `p`'s support and outside `q`'s. Infinity cannot: a tile in which
        # `p` has negligible mass may overflow, and must then be discarded.
        moment = p.ops.sum(jnp.where(in_p & ~in_q, math.nan, p.exp_logits * log_ratios))
        return moment, None if p.columns.targets is None else p.ops.sum(p.exp_logits)

    def rescale(self, partials: Partials, p: Rescaling, q: Rescaling) -> Partials:
        moment, own_sum = partials[0], None if partials[1] is None else partials[1] * p.factor
        sum_exp = p.nontarget_sum_exp if own_sum is None else own_sum
        moment = jnp.where((p.factor > 0) | jnp.isnan(moment), moment, 0) * p.factor
        return moment + sum_exp * jnp.where(sum_exp > 0, p.log_factor - q.log_factor, 0), own_sum

    def finalize(self, partials: Partials, p: Softmax, q: Softmax) -> Array:
        moment = partials[0]
        is_infinite = ~(abs(moment) < math.inf)  # XLA:GPU would give `isfinite` its own kernel.
        mass = p.sum_exp if p.transform.is_normalized else 1  # `Probs` may be off by 0.02.
        finite = jnp.where(is_infinite, 0, moment) / p.normalizer
        finite += mass * p.ops.log(q.normalizer / p.normalizer)
        return clamp_to_zero(finite, p, q) + jnp.where(
            is_infinite, math.inf, jnp.zeros_like(finite)
        )


def _find_support(tile: Tile) -> Array:
    """Test the raw logits: a second use of the unscaled ones would make XLA store a `tanh`."""
    impossible = 0 if tile.transform.is_probability else -math.inf
    return tile.columns.mask(tile.raw_logits != impossible, False)
