"""The term that label smoothing adds to the loss."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jppl._predictions import broadcast_rows
from jppl._stats.softmax import Rescaling, Softmax, Tile
from jppl._stats.statistic import Access, Statistic


@dataclasses.dataclass(frozen=True, eq=False)
class UniformNLL(Statistic[tuple[Array, Array]]):
    """The mean of `-log p` over the whole vocabulary, in nats."""

    access = Access.STREAMING

    def reduce_tile(self, tile: Tile) -> tuple[Array, Array]:
        """The tile's part of `mean(unscaled_logits - shift)`, and its fraction of the columns."""
        columns, shift = tile.columns, tile.partials.shift
        # Divide each term before the sum, which would overflow with a few `finfo.min`.
        weight = 1 / columns.vocab_size
        terms = (tile.unscaled_logits - broadcast_rows(shift, tile.unscaled_logits)) * weight
        count = tile.ops.sum(columns.mask(jnp.ones_like(columns.ids, shift.dtype), 0))
        return tile.ops.sum(columns.mask(terms, 0)), jnp.zeros_like(shift) + count * weight

    def rescale(self, partials: tuple[Array, Array], rescaling: Rescaling) -> tuple[Array, Array]:
        mean, fraction = partials
        return mean + fraction * jnp.where(fraction > 0, rescaling.shift_delta, 0), fraction

    def finalize(self, partials: tuple[Array, Array], softmax: Softmax) -> Array:
        return softmax.log_normalizer - softmax.transform.apply_scale(partials[0])
