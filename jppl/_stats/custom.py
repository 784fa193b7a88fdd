"""A user's function of one token's log-probabilities."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

from jax import Array

from jppl import _validation
from jppl._predictions import LogitsLike
from jppl._predictions.pytree import STATIC
from jppl._stats.softmax import Softmax, Tile, finalize
from jppl._stats.statistic import MAIN, Access, Distribution, PredictionIndex, Statistic
from jppl._stats.user_function import UserFunction


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Custom(Statistic[Array]):
    """The scalar `fn(log_probs, *args)`, given one token's `(V,)` log-probabilities.

    Args:
        fn: A pure function of one token. Gradients reach its arguments and what it closes over.
        *args: Each is an array that starts with the token axes, and arrives without them; or a
            prediction such as `Logits(teacher)`, which arrives as its row of log-probabilities.

    >>> collision = jppl.stats.Custom(lambda log_probs: jnp.exp(2 * log_probs).sum())
    >>> print(jppl.token_stats([[0, 0, 0, 0]], None, stats=collision).round(4))
    [0.25]
    """

    fn: Callable[..., Array] | None = dataclasses.field(metadata=STATIC)
    args: tuple[Any, ...]
    traced_fn: UserFunction | None = dataclasses.field(repr=False)  # Replaces `fn` in a call.

    access = Access.FULL_ROW
    needs_max = True

    def __init__(self, fn: Callable[..., Array], *args: LogitsLike) -> None:
        _validation.check_callable("fn", fn)
        args = tuple(_validation.convert_argument(f"args[{i}]", x) for i, x in enumerate(args))
        vars(self).update(fn=fn, args=args, traced_fn=None)

    def get_distributions(self) -> tuple[Distribution, ...]:
        return MAIN, *(Distribution(x.index) for x in self.args if isinstance(x, PredictionIndex))

    def prepare(self, targets: Array | None, token_shape: tuple[int, ...], vocab_size: int) -> Self:
        _validation.assert_token_arguments("Custom's args", self.args, token_shape)
        return self

    def reduce_tile(self, *tiles: Tile) -> Array:
        columns, rows = tiles[0].columns, map(_compute_row, tiles)
        assert self.traced_fn is not None and columns.token_mask is not None
        log_probs = next(rows)
        args = [next(rows) if isinstance(x, PredictionIndex) else x for x in self.args]
        return self.traced_fn(columns.token_mask, log_probs, *args)

    def finalize(self, value: Array, *_: Softmax) -> Array:
        return value


def _compute_row(tile: Tile) -> Array:
    log_normalizer = finalize(tile.partials, tile.transform, tile.ops).log_normalizer
    return (tile.shifted_logits - log_normalizer[..., None])[..., : tile.columns.vocab_size]
