"""The logarithm of the softmax's normaliser."""

import dataclasses

from jax import Array

from jppl._stats.softmax import Softmax
from jppl._stats.statistic import Access, Statistic


@dataclasses.dataclass(frozen=True, eq=False)
class LogSumExp(Statistic[None]):
    """`log(sum(exp(z)))` of the final logits `z`. Its square is the z-loss. For `Probs` it is 0.

    >>> print(jppl.token_stats([[1, 1]], None, stats=jppl.stats.LogSumExp()).round(4))
    [1.6931]
    """

    access = Access.SOFTMAX

    def finalize(self, _: None, softmax: Softmax) -> Array:
        return softmax.transform.apply_scale(softmax.partials.shift) + softmax.log_normalizer
