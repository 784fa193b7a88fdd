"""Which columns a tile holds, and the operations on it that a back end may specialise."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jppl._predictions import logarithm


class Columns(NamedTuple):
    """Every array here broadcasts against the tile, which is `(*tokens, columns)`."""

    ids: Array  # Each column's index in the whole vocabulary.
    targets: Array | int | None
    vocab_size: int
    dtype: np.dtype  # The accumulation dtype.
    # Each of these is an int, an array or None.
    start: Any = None  # `ids[0]`; or None if each token has its own gathered ids.
    first: Any = None  # A column is valid if `first <= id < limit`.
    limit: Any = None
    token_mask: Array | None = None  # `(*tokens,)`: the scored tokens.
    masks_tokens: bool = False  # Whether an unscored token's columns are all invalid.

    def mask(self, values: Array, fill: float) -> Array:
        """`values` in the valid columns, and `fill` in the others."""
        if self.masks_tokens and self.token_mask is not None:
            values = jnp.where(self.token_mask[..., None], values, fill)
        if self.first is not None:
            values = jnp.where(self.ids >= self.first, values, fill)
        if self.limit is not None:
            values = jnp.where(self.ids < self.limit, values, fill)
        return values


class Ops:
    """The portable operations. A back end subclasses them to suit its compiler."""

    exp = staticmethod(jnp.exp)
    log = staticmethod(logarithm.log)
    log1p = staticmethod(jnp.log1p)
    tanh = staticmethod(jnp.tanh)
    stop_gradient = staticmethod(lax.stop_gradient)

    def sum(self, terms: Array) -> Array:
        return terms.sum(-1)

    def max(self, terms: Array) -> Array:
        return terms.max(-1)

    def take(self, values: Array, indices: Array) -> Array:
        return jnp.take_along_axis(values, indices, -1, mode="promise_in_bounds")

    def zero_target(self, values: Array, columns: Columns) -> Array:
        return jnp.where(columns.ids == columns.targets, 0, values)

    def select_target(self, raw_logits: Array, columns: Columns) -> Array:
        """The target's raw logit, or 0. Unlike a gather, this transposes to an elementwise pass."""
        is_target = columns.ids == columns.targets
        return self.sum(columns.mask(jnp.where(is_target, raw_logits.astype(columns.dtype), 0), 0))


class GatherOps(Ops):
    """For a forward pass in XLA, where a gather avoids one more reduction."""

    def select_target(self, raw_logits: Array, columns: Columns) -> Array:
        assert isinstance(columns.targets, Array)
        return gather_logits(raw_logits, columns, columns.targets, self)[..., 0]


def gather_logits(raw_logits: Array, columns: Columns, ids: Array, ops: Ops) -> Array:
    """The raw logits at `(*tokens, K)` ids, and 0 at the ids that this tile does not hold."""
    if columns.start is None:
        return columns.mask(raw_logits.astype(columns.dtype), 0)
    indices = ids - columns.start
    is_in_tile = (indices >= 0) & (indices < raw_logits.shape[-1])
    is_in_tile = columns._replace(ids=ids).mask(is_in_tile, False)
    # Cast the result, not the tile: XLA would store a cast that a gather shares with a reduction.
    values = ops.take(raw_logits, jnp.where(is_in_tile, indices, 0)).astype(columns.dtype)
    return jnp.where(is_in_tile, values, 0)
