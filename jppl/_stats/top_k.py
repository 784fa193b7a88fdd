"""The most likely tokens."""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from jppl import _validation
from jppl._predictions.pytree import STATIC
from jppl._stats.softmax import Softmax, Tile, compute_log_probs
from jppl._stats.statistic import Access, Statistic
from jppl._stats.tile import Columns

Partials = tuple[Array, Array]  # Ids, and their sort keys.

_MIN_GROUP_SIZE, _MAX_GROUP_SIZE = 8, 128


@dataclasses.dataclass(frozen=True, eq=False)
class TopK(Statistic[Partials]):
    """The pair `(ids, log_probs)` of the `k` most likely tokens, each `(..., k)`, in that order.

    A tie goes to the lowest id. Neither carries a gradient: for one, pass the ids to `LogProbs`.

    >>> ids, log_probs = jppl.token_stats([[0, 5, 1]], None, stats=jppl.stats.TopK(2))
    >>> print(ids, log_probs.round(2))
    [[1 2]] [[-0.02 -4.02]]
    """

    k: int = dataclasses.field(metadata=STATIC)

    access = Access.TOP_K
    differentiable = False

    def __post_init__(self) -> None:
        vars(self)["k"] = _validation.check_integer("k", self.k, at_least=1)

    def prepare(self, targets: Array | None, token_shape: tuple[int, ...], vocab_size: int) -> Self:
        if self.k > vocab_size:
            raise ValueError(f"`k` is {self.k}, but the vocabulary has {vocab_size} tokens.")
        return self

    def reduce_tile(self, tile: Tile) -> Partials:
        return self.select(tile.raw_logits.astype(tile.columns.dtype), tile.columns)

    def select(self, raw_logits: Array, columns: Columns, maxima: Array | None = None) -> Partials:
        """Rank the raw logits, since a soft-cap rounds different ones to the same value.

        `maxima` are those of equal groups of adjacent columns, if a back end has them already.
        """
        keys = columns.mask(_encode_keys(raw_logits), -math.inf)
        keys = _pad_columns(keys, max(self.k - keys.shape[-1], 0))
        indices, keys = _select_top_k(
            keys, self.k, None if maxima is None else _encode_keys(maxima)
        )
        assert columns.start is not None
        return indices + columns.start, keys

    def merge(self, stacked: Partials) -> Partials:
        ids, keys = (
            jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], len(x) * self.k) for x in stacked
        )
        indices, keys = _select_top_k(keys, self.k)
        return jnp.take_along_axis(ids, indices, -1), keys

    def finalize(self, partials: Partials, softmax: Softmax) -> tuple[Array, Array]:
        ids, keys = partials
        is_infinite = keys < 0.5 * jnp.finfo(keys.dtype).min
        raw_logits = jnp.where(is_infinite, -math.inf, jnp.minimum(keys, 2 * keys))
        return ids, compute_log_probs(softmax, raw_logits)


def _encode_keys(raw_logits: Array) -> Array:
    """Monotonic keys in which a -inf logit is finite, so that it ranks above an invalid column.

    Halving the negative values makes room for it. Halving a tiny probability would flush it to 0.
    """
    lowest = 0.75 * jnp.finfo(raw_logits.dtype).min
    keys = jnp.maximum(jnp.maximum(raw_logits, raw_logits / 2), lowest)
    return jnp.where(keys == 0, 0, keys)  # -0 ties with 0.


def _select_top_k(keys: Array, k: int, maxima: Array | None = None) -> tuple[Array, Array]:
    """The indices and values of `lax.top_k`, without sorting a full row.

    The `k` largest keys lie in the `k` groups with the largest maxima, ties included.
    """
    *token_shape, column_count = keys.shape
    group_size = min(2 ** int(math.log2(column_count / k) / 2 + 0.5), _MAX_GROUP_SIZE)
    group_size = group_size if maxima is None else column_count // maxima.shape[-1]
    group_count = -(-column_count // group_size)
    if group_size < _MIN_GROUP_SIZE or group_count <= k:
        values, indices = lax.top_k(keys, k)
        return indices, values
    groups = _pad_columns(keys, -column_count % group_size)
    groups = groups.reshape(*token_shape, group_count, group_size)
    group_indices, _ = _select_top_k(groups.max(-1) if maxima is None else maxima, k)
    group_indices = jnp.sort(group_indices, stable=False)  # In column order, for the tie rule.
    selected = jnp.take_along_axis(groups, group_indices[..., None], -2, mode="promise_in_bounds")
    indices, values = _select_top_k(selected.reshape(*token_shape, k * group_size), k)
    starts = group_size * jnp.take_along_axis(group_indices, indices // group_size, -1)
    return starts + indices % group_size, values


def _pad_columns(keys: Array, count: int) -> Array:
    return jnp.pad(keys, [(0, 0)] * (keys.ndim - 1) + [(0, count)], constant_values=-math.inf)
