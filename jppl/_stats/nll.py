"""The negative log-likelihood of the target, over the vocabulary or over a set of candidates."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jppl import _validation
from jppl._stats import softmax as softmax_lib
from jppl._stats.log_probs import PADDING_ID, LogProbs, check_token_ids
from jppl._stats.softmax import Softmax
from jppl._stats.statistic import Access, Statistic
from jppl._stats.tile import Columns


@dataclasses.dataclass(frozen=True, eq=False)
class NLL(Statistic[None]):
    """`-log p(target)`, in nats.

    Args:
        candidates: `(..., K)` ids, with -1 as padding. The distribution is renormalised over these
            and the target, as a top-k or top-p sampler does. Each id counts once. If this is the
            call's only statistic, no other column is computed or checked.

    >>> print(jppl.token_stats([[2, 1, 0]], [0], stats=jppl.stats.NLL()).round(4))
    [0.4076]
    >>> print(jppl.token_stats([[2, 1, 0]], [0], stats=jppl.stats.NLL([[1, -1]])).round(2))
    [0.31]
    """

    candidates: Array | None = None

    access = Access.SOFTMAX
    needs_targets = True

    def __post_init__(self) -> None:
        vars(self)["candidates"] = _validation.convert_ids("candidates", self.candidates)

    def prepare(
        self, targets: Array | None, token_shape: tuple[int, ...], vocab_size: int
    ) -> Statistic[Any]:
        if self.candidates is None:
            return self
        assert targets is not None
        ids = check_token_ids("candidates", self.candidates, token_shape)
        targets = targets[..., None]
        ids = jnp.sort(jnp.where(ids == targets, PADDING_ID, ids), stable=False)
        previous = jnp.concatenate([targets, ids], -1)[..., :-1]
        ids = jnp.where(ids == previous, PADDING_ID, ids)
        return CandidateNLL(jnp.concatenate([targets, ids], -1))

    def finalize(self, _: None, softmax: Softmax) -> Array:
        return compute_nll(softmax)


@dataclasses.dataclass(frozen=True, eq=False)
class CandidateNLL(LogProbs):
    """`ids` holds the target, and then the other candidates with no duplicates."""

    access = Access.CANDIDATES

    def finalize(self, raw_logits: Array, softmax: Softmax) -> Array:
        columns = Columns(
            self.ids, self.ids[..., :1], vocab_size=0, dtype=raw_logits.dtype, first=0
        )
        transform = softmax.transform.apply_temperature(1)
        tile = softmax_lib.reduce_tile(raw_logits, columns, transform, softmax.ops)
        return compute_nll(softmax_lib.finalize(tile.partials, transform, softmax.ops))


def compute_nll(softmax: Softmax) -> Array:
    shifted_target, ops = softmax.shifted_target_logit, softmax.ops
    assert shifted_target is not None
    nll = softmax.log_normalizer - shifted_target
    if softmax.transform.is_normalized:
        return nll
    # For a likely target, `log1p` of the odds against it keeps the digits of a tiny NLL.
    is_likely = shifted_target > -1
    odds = softmax.partials.nontarget_sum_exp * ops.exp(jnp.where(is_likely, -shifted_target, 0))
    return jnp.where(is_likely, ops.log1p(odds), nll)
