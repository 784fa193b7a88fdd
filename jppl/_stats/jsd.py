"""The Jensen-Shannon divergence."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jppl import _validation
from jppl._predictions.pytree import STATIC
from jppl._stats.divergence import Divergence, clamp_to_zero
from jppl._stats.softmax import Softmax, Tile, finalize
from jppl._stats.statistic import Access

_MIN_MASS = 1e-35  # The gradient divides by a mass, and would overflow below this.
_MIN_WEIGHT = 1e-12  # Below this, a side's masses approach `_MIN_MASS`.
_SMALL_WEIGHT = 0.01


@dataclasses.dataclass(frozen=True, eq=False)
class JSD(Divergence[Array]):
    """`beta * KL(reference || m) + (1 - beta) * KL(logits || m)`, in nats.

    `m` is the mixture `beta * reference + (1 - beta) * logits` of the probabilities. Both sides
    get a gradient.

    Args:
        reference, temperature: As for `KL`.
        beta: A Python number that is at least 1e-12 from both 0 and 1.

    >>> jsd = jppl.stats.JSD(jppl.Probs([[1, 0]]))
    >>> print(jppl.token_stats(jppl.Probs([[0, 1]]), None, stats=jsd).round(4))
    [0.6931]
    """

    beta: float = dataclasses.field(default=0.5, kw_only=True, metadata=STATIC)

    access = Access.FULL_ROW

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["beta"] = _validation.check_number("beta", self.beta, within=(0, 1))
        if min(self.beta, 1 - self.beta) < _MIN_WEIGHT:
            raise ValueError(
                f"`beta` is {self.beta:.15g}, where the JSD vanishes. Its limit is a multiple "
                f"of `KL(reference{', reverse=True' if self.beta > 0.5 else ''})`: use that."
            )

    def reduce_tile(self, reference: Tile, logits: Tile) -> Array:
        weights, masses, log_probs = (self.beta, 1 - self.beta), [], []
        for tile, weight in zip((reference, logits), weights, strict=True):
            softmax = finalize(tile.partials, tile.transform, tile.ops)
            masses.append(tile.exp_logits * (weight / softmax.normalizer)[..., None])
            log_probs.append(tile.shifted_logits - softmax.log_normalizer[..., None])
        mixture = masses[0] + masses[1]
        log_mixture = logits.ops.log(jnp.where(mixture > _MIN_MASS, mixture, 1))
        terms = []
        for own, other in ((0, 1), (1, 0)):
            has_mass = masses[own] > _MIN_MASS
            log_ratio = log_probs[own] - log_mixture
            if weights[other] < _SMALL_WEIGHT:
                # That difference is of the order of the small weight, and would cancel.
                log_odds = log_probs[other] - jnp.where(has_mass, log_probs[own], 0)
                log_odds += math.log(weights[other] / weights[own])
                log_ratio = -math.log1p(-weights[other]) - jax.nn.softplus(log_odds)
            terms.append(masses[own] * jnp.where(has_mass, log_ratio, 0))
        return logits.ops.sum(terms[0] + terms[1])

    def finalize(self, divergence: Array, *softmaxes: Softmax) -> Array:
        return clamp_to_zero(divergence, *softmaxes)
