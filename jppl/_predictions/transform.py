"""Scale, soft-cap and temperature, as `logit = logit_scale * unscaled_logit`.

The unscaled logit is the raw logit itself, its `tanh` under a soft-cap, or the `log` of a
probability. The shift is subtracted from it before `logit_scale` multiplies it, so that a logit of
1e9 or `finfo.min` loses no digits and does not overflow.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jppl._predictions.logarithm import log
from jppl._predictions.pytree import STATIC, Pytree


def broadcast_rows(per_token: Array, like: Array) -> Array:
    """Broadcast over the trailing axes of `like`. Mosaic GPU does not lower `x[..., None]`."""
    if per_token.ndim == like.ndim:
        return per_token
    if jax.typeof(like).sharding.mesh.explicit_axes:  # An axis of size 1 adapts to any sharding.
        return jnp.expand_dims(per_token, range(per_token.ndim, like.ndim))
    shape = (*per_token.shape, *like.shape[per_token.ndim :])
    return lax.broadcast_in_dim(per_token, shape, range(per_token.ndim))


@dataclasses.dataclass(frozen=True)
class Multiplier(Pytree):
    """A positive Python number, times an optional array with the token axes."""

    constant: float = dataclasses.field(default=1.0, metadata=STATIC)
    per_token: Array | None = None

    def multiply(self, values: Array) -> Array:
        if self.per_token is None:
            return values if self.constant == 1 else values * self.constant
        factor = broadcast_rows(self.per_token * self.constant, values)
        # Keep infinite values out of the product, where the factor's gradient would be 0 * inf.
        is_infinite = abs(values) == math.inf
        return jnp.where(is_infinite, values, jnp.where(is_infinite, 0, values) * factor)


def make_ratio(numerator: float | Array, denominator: float | Array) -> Multiplier:
    if isinstance(numerator, float) and isinstance(denominator, float):
        return Multiplier(numerator / denominator)
    return Multiplier(per_token=jnp.divide(numerator, denominator))


@dataclasses.dataclass(frozen=True)
class LogitTransform(Pytree):
    logit_scale: Multiplier  # `scale / temperature`, or `softcap / temperature`.
    tanh_scale: Multiplier | None = None  # `scale / softcap`, if there is a soft-cap.
    is_probability: bool = dataclasses.field(default=False, metadata=STATIC)
    is_normalized: bool = dataclasses.field(default=False, metadata=STATIC)  # Needs no softmax.

    def compute_unscaled(self, raw: Array, tanh: Callable[[Array], Array] = jnp.tanh) -> Array:
        if self.is_probability:
            # The inner `where` keeps 0 / 0 out of the gradient at a probability of 0.
            is_impossible = (raw == 0) | (raw == -math.inf)
            return jnp.where(is_impossible, -math.inf, log(jnp.where(is_impossible, 1, raw)))
        if self.tanh_scale is None:
            return raw
        # Infinite logits stay infinite: -inf excludes a token, and +inf is an error.
        return jnp.where(abs(raw) == math.inf, raw, tanh(self.tanh_scale.multiply(raw)))

    def apply_scale(self, unscaled: Array) -> Array:
        """Convert an unscaled logit, or a difference of two, to nats."""
        return self.logit_scale.multiply(unscaled)

    def apply_temperature(self, temperature: float) -> "LogitTransform":
        """The transform at a further temperature. The result is always renormalised."""
        logit_scale = self.logit_scale._replace(constant=self.logit_scale.constant / temperature)
        return self._replace(logit_scale=logit_scale, is_normalized=False)
