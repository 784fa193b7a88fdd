"""The usual training loss."""

import dataclasses
import math

from jax import Array
from jax.typing import ArrayLike

from jppl import _validation
from jppl._engine.masking import IGNORE_INDEX
from jppl._functions.token_loss import BuiltinLoss, token_loss
from jppl._predictions import LogitsLike
from jppl._predictions.pytree import STATIC
from jppl._stats.log_sum_exp import LogSumExp
from jppl._stats.nll import NLL
from jppl._stats.uniform_nll import UniformNLL
from jppl._tally import Tally
from jppl._validation import ArrayInput


def cross_entropy(
    logits: LogitsLike,
    targets: ArrayInput,
    mask: ArrayInput | None = None,
    *,
    weights: ArrayInput | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    denominator: ArrayLike | None = None,
    groups: ArrayInput | None = None,
    num_groups: int | None = None,
    ignore_index: int | None = IGNORE_INDEX,
) -> tuple[Array, Tally]:
    """The training loss and the batch's `Tally`, for `jax.value_and_grad(..., has_aux=True)`.

    The loss is `sum(weights * per-token loss) / denominator` over scored tokens, where a token's
    loss is `(1 - e) * nll + e * (lse - mean(z)) + z_loss * lse**2` for label smoothing `e`.

    Args:
        logits, targets, mask, ignore_index: As for `token_stats`.
        weights: One for each token. Negative ones need a `denominator`, or the loss is NaN.
        label_smoothing, z_loss: Python numbers.
        denominator: By default the sum of the scored tokens' weights. Pass the whole batch's to
            make the losses of its micro-batches add up to its own.
        groups, num_groups: As for `tally`. They change only the tally.

    Returns:
        The loss, which is 0 if nothing is scored, and the tally of the plain, unweighted NLL,
        which carries no gradient.

    >>> loss, tally = jppl.cross_entropy(jnp.zeros((2, 4)), [0, 1], z_loss=0.1)
    >>> round(float(loss), 4), tally
    (1.5785, Tally(tokens=2, mean_nll=1.38629, perplexity=4))
    """
    smoothing = _validation.check_number(
        "label_smoothing", 0 if label_smoothing is None else label_smoothing, within=(0, 1)
    )
    z_loss = _validation.check_number(
        "z_loss", 0 if z_loss is None else z_loss, within=(0, math.inf)
    )
    if targets is None:
        raise ValueError("`targets` is None; expected a token id for each row of logits.")
    terms = (NLL(), 1 - smoothing, 1), (UniformNLL(), smoothing, 1), (LogSumExp(), z_loss, 2)
    # A term with a coefficient of 0 is left out, since it may be infinite.
    stats, coefficients, powers = zip(*(term for term in terms if term[1]), strict=True)
    loss, (tally, _) = token_loss(
        logits,
        targets,
        mask,
        stats=stats,
        fn=_SumOfPowers(coefficients, powers),
        weights=weights,
        denominator=denominator,
        groups=groups,
        num_groups=num_groups,
        ignore_index=ignore_index,
    )
    assert tally is not None
    return loss, tally


@dataclasses.dataclass(frozen=True)
class _SumOfPowers(BuiltinLoss):
    coefficients: tuple[float, ...] = dataclasses.field(metadata=STATIC)
    powers: tuple[int, ...] = dataclasses.field(metadata=STATIC)

    def __call__(self, mask: Array, values: list[Array]) -> Array:
        terms = zip(self.coefficients, values, self.powers, strict=True)
        first, *others = (coefficient * value**power for coefficient, value, power in terms)
        return sum(others, first)
