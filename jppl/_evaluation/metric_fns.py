"""Per-token values from a batch's predictions. No other file here depends on the engine.

A metric function maps each model's prediction, and the targets, to each model's NLLs and a pytree
of other values.
"""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jppl._evaluation.batching import UNSCORED
from jppl._functions.token_stats import token_stats
from jppl._predictions import Prediction, convert_prediction
from jppl._stats.divergence import Divergence
from jppl._stats.statistic import Access, Distribution
from jppl._validation.error_codes import ERROR_MESSAGES
from jppl.stats import KL, NLL, LogProbs, Statistic, TopK


def check_prediction(output: Any, shape: tuple[int, ...]) -> Prediction:
    if not isinstance(output, Array | np.ndarray | Prediction):
        kind = type(output).__name__
        raise TypeError(f"`apply` returned a {kind}; expected logits or a `Prediction`.")
    prediction = convert_prediction(output)
    message = f"`apply` mapped tokens of shape {shape} to {prediction}; expected (B, T, V)."
    chex.assert_equal(prediction.token_shape, shape, custom_message=message)
    return prediction


def describe_predictions(predictions: list[Prediction]) -> tuple[int, str]:
    """The vocabulary size, and what a NaN means. A NaN in any prediction spreads to every value."""
    cause = ", or ".join(dict.fromkeys(ERROR_MESSAGES[each._error_code] for each in predictions))
    cause += ", in one model: `evaluate` tells which" * (len(predictions) > 1)
    return predictions[0].vocab_size or predictions[0].width, cause


def check_stat_ids(stats: Any, vocab_size: int) -> None:
    for stat in jax.tree.leaves(stats, is_leaf=lambda x: isinstance(x, Statistic)):
        ids = np.asarray(stat.ids if isinstance(stat, LogProbs) else [])
        if (invalid := ids[(ids < -1) | (ids >= vocab_size)]).size:
            raise ValueError(
                f"`stats` has a `LogProbs` of id {invalid[0]}, which is outside the model's "
                f"vocabulary of {vocab_size:,}."
            )


def compute_stats(stats: Any, predictions: list[Prediction], targets: Array) -> Any:
    """The arrays in `stats` have no token axes, and are broadcast to every token."""

    def broadcast(x: Any) -> Any:
        if isinstance(x, Prediction):
            raise ValueError("`stats` holds a prediction. To compare models, use `divergence`.")
        if not isinstance(x, Array | np.ndarray):
            return x
        # Unlike `broadcast_to`, this gives the result the sharding of `targets`.
        condition = jnp.expand_dims(targets < 0, range(2, 2 + x.ndim))
        return jnp.where(condition, x[None, None], x[None, None])

    stats = jax.tree.map(broadcast, stats, is_leaf=lambda x: isinstance(x, Prediction))
    nll, values = token_stats(predictions[0], targets, targets != UNSCORED, stats=(NLL(), stats))
    return [nll], values


def compute_scalar_stats(stats: Any, predictions: list[Prediction], targets: Array) -> Any:
    nll, values = compute_stats(stats, predictions, targets)
    if any(x.ndim > targets.ndim for x in jax.tree.leaves(values)):
        raise ValueError(
            f"`stats` is {stats}, but `evaluate` averages only statistics with one value for each "
            "token. For the others, use `score`."
        )
    return nll, values


def compute_kl_and_agreement(predictions: list[Prediction], targets: Array) -> Any:
    """In one pass, so that each model's logits are computed once."""
    reference, model = predictions
    # Both NLLs use the same arithmetic, so that its rounding favours neither model.
    per_model = LogProbs(jnp.maximum(targets, 0)[..., None]), TopK(1)
    stats = [_OfReference(reference, each) for each in per_model], per_model, KL(reference)
    *by_model, kl = token_stats(model, targets, targets != UNSCORED, stats=stats)
    reference_argmax, model_argmax = (ids[..., 0] for _, (ids, _) in by_model)
    nll = [-log_probs[..., 0] for log_probs, _ in by_model]
    return nll, (kl, model_argmax == reference_argmax)


@dataclasses.dataclass(frozen=True, eq=False)
class _OfReference(Divergence):
    """Computes `statistic` of the reference, in the pass that compares the logits with it."""

    statistic: Statistic

    differentiable = False

    @property
    def access(self) -> Access:  # type: ignore[override]
        return self.statistic.access

    def get_distributions(self) -> tuple[Distribution, ...]:
        return super().get_distributions()[:1]

    def reduce_tile(self, *tiles: Any) -> Any:
        return self.statistic.reduce_tile(*tiles)

    def merge(self, stacked: Any) -> Any:
        return self.statistic.merge(stacked)

    def finalize(self, partials: Any, /, *softmaxes: Any) -> Any:
        return self.statistic.finalize(partials, *softmaxes)
