"""The base of the statistics that compare two distributions."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jppl import _validation
from jppl._predictions import LogitsLike, convert_prediction
from jppl._predictions.pytree import STATIC
from jppl._stats.softmax import Softmax
from jppl._stats.statistic import Distribution, PredictionIndex, Statistic


@dataclasses.dataclass(frozen=True, eq=False)
class Divergence[Partials](Statistic[Partials]):
    reference: LogitsLike
    temperature: float = dataclasses.field(default=1.0, kw_only=True, metadata=STATIC)

    needs_max = True

    def __post_init__(self) -> None:
        vars(self).update(
            reference=convert_prediction(self.reference, "reference"),
            temperature=_validation.check_number("temperature", self.temperature, above=0),
        )

    def get_distributions(self) -> tuple[Distribution, ...]:
        """The reference, then the logits."""
        assert isinstance(self.reference, PredictionIndex)
        return tuple(Distribution(i, self.temperature) for i in (self.reference.index, 0))


def clamp_to_zero(divergence: Array, *softmaxes: Softmax) -> Array:
    """Remove rounding below 0, and keep the derivative. `Probs` may give a true negative value."""
    if any(softmax.transform.is_normalized for softmax in softmaxes):
        return divergence
    return divergence - lax.stop_gradient(jnp.minimum(divergence, 0))
