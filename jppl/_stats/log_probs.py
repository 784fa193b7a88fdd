"""The log-probabilities of given tokens."""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
from jax import Array

from jppl import _validation
from jppl._stats.softmax import Softmax, Tile, compute_log_probs
from jppl._stats.statistic import Access, Statistic
from jppl._stats.tile import gather_logits

PADDING_ID = -1


@dataclasses.dataclass(frozen=True, eq=False)
class LogProbs(Statistic[Array]):
    """`log p(ids)`, in the shape of `ids`, `(..., K)`.

    An id of -1 is padding, which gives -inf and no gradient. Any other id outside the vocabulary
    makes its token invalid.

    >>> print(jppl.token_stats([[0, 5, 1]], None, stats=jppl.stats.LogProbs([[2, -1]])).round(2))
    [[-4.02  -inf]]
    """

    ids: Array

    access = Access.GATHER

    def __post_init__(self) -> None:
        vars(self)["ids"] = _validation.convert_ids("ids", self.ids)

    def prepare(self, targets: Array | None, token_shape: tuple[int, ...], vocab_size: int) -> Self:
        return self._replace(ids=check_token_ids("ids", self.ids, token_shape))

    def reduce_tile(self, tile: Tile) -> Array:
        return gather_logits(tile.raw_logits, tile.columns, self.ids, tile.ops)

    def finalize(self, raw_logits: Array, softmax: Softmax) -> Array:
        return jnp.where(self.ids == PADDING_ID, -math.inf, compute_log_probs(softmax, raw_logits))


def check_token_ids(name: str, ids: Array, token_shape: tuple[int, ...]) -> Array:
    """Assert the shape `(*token_shape, K)`, and return int32."""
    fix = "To use the same ids for every token, broadcast them with `jnp.broadcast_to`."
    _validation.assert_array(name, ids)
    _validation.assert_shape(name, ids, (*token_shape, None), fix, f"{token_shape} and then K")
    return _validation.check_ids(name, ids)
