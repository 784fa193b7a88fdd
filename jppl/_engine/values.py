"""From partials to what the caller gets: each statistic's value, and each token's loss."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jppl._backends.elementary import TOKEN_OPS
from jppl._backends.interface import Config, Inputs, Partials
from jppl._backends.reduction import get_transforms
from jppl._engine.masking import flag_errors, mask_unscored, mask_values
from jppl._stats import softmax
from jppl._validation.error_codes import sums_to_one

Values = dict[int, Any]  # By each statistic's index in the call.


def finalize_statistics(inputs: Inputs, partials: Partials) -> tuple[Values, Array]:
    """The masked values, and the error codes with those that only the logits show."""
    mask, error_codes, softmaxes, values = inputs.mask, inputs.error_codes, {}, {}
    partials = jax.tree.map(lambda x: mask_unscored(x, mask), partials)
    for key, transform in get_transforms(inputs).items():
        softmaxes[key] = softmax.finalize(partials.softmaxes[key], transform, TOKEN_OPS)
        sum_exp = softmaxes[key].sum_exp  # A logit of NaN or +inf makes it NaN.
        is_valid = sums_to_one(sum_exp) if transform.is_normalized else sum_exp > 0
        code = inputs.predictions[key.prediction_index]._error_code
        error_codes = flag_errors(error_codes, mask & ~is_valid, code)
    for i, statistic in inputs.statistics.items():
        arguments = [softmaxes[key] for key in statistic.get_distributions()]
        value = statistic.finalize(partials.statistics[i], *arguments)
        value = jax.tree.map(lambda x: mask_values(x, mask, error_codes), value)
        values[i] = value if statistic.differentiable else lax.stop_gradient(value)
    return values, error_codes


def compute_objective(config: Config, inputs: Inputs, partials: Partials) -> Array:
    """The objective of `token_loss`."""
    return compute_weighted_losses(config, inputs, *finalize_statistics(inputs, partials))


def compute_weighted_losses(
    config: Config, inputs: Inputs, values: Values, error_codes: Array
) -> Array:
    """Each token's loss times its weight."""
    loss, mask = inputs.loss, inputs.mask
    assert loss is not None
    indices = range(loss.statistic_count)
    arguments = [values[i] if i in config.active else lax.stop_gradient(values[i]) for i in indices]
    arguments = [arguments, *loss.args]
    removed_losses: Any = 0
    if loss.has_weights:
        # A weight of 0 removes a token whose values or loss are infinite from the derivatives.
        losses = loss.fn(mask, *lax.stop_gradient(arguments))
        losses = lax.stop_gradient(losses.astype(config.dtype))
        is_finite = jnp.isfinite(losses)
        removed_losses = jnp.where(mask & is_finite, losses, 0)
        for x in jax.tree.leaves(arguments[0]):
            is_finite &= jnp.isfinite(x).all(range(mask.ndim, x.ndim))
        mask &= is_finite | (loss.weights != 0) | (error_codes != 0)
    losses = loss.fn(mask, *jax.tree.map(lambda x: mask_unscored(x, mask), arguments))
    losses = jnp.where(mask, losses.astype(config.dtype), removed_losses)
    return mask_values(loss.weights, inputs.mask, error_codes) * losses
