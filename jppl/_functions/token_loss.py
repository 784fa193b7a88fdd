"""Any loss that is a sum over tokens, with its gradients formed in the same pass."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jppl import _sharding, _tally, _validation
from jppl._backends.interface import Inputs, Loss
from jppl._backends.selection import REFERENCE, use_backend
from jppl._engine import derivatives, tracing
from jppl._engine.call import collect_inputs, prepare_call
from jppl._engine.masking import IGNORE_INDEX
from jppl._engine.values import compute_weighted_losses, finalize_statistics
from jppl._functions.token_stats import compute_values
from jppl._predictions import LogitsLike
from jppl._predictions.pytree import Pytree
from jppl._stats.nll import NLL
from jppl._stats.statistic import Statistics
from jppl._stats.user_function import UserFunction
from jppl._tally import Tally
from jppl._validation import ArrayInput


class BuiltinLoss(Pytree):
    """One of jppl's own losses. It closes over nothing, so it need not be traced on each call."""

    runs_in_pass = True

    def __call__(self, mask: Array, values: list[Array]) -> Array:
        raise NotImplementedError


def token_loss(
    logits: LogitsLike,
    targets: ArrayInput | None,
    mask: ArrayInput | None = None,
    *,
    stats: Statistics,
    fn: Callable[..., ArrayLike],
    args: Sequence[ArrayInput] = (),
    weights: ArrayInput | None = None,
    denominator: ArrayLike | None = None,
    groups: ArrayInput | None = None,
    num_groups: int | None = None,
    ignore_index: int | None = IGNORE_INDEX,
) -> tuple[Array, tuple[Tally | None, Any]]:
    """`sum(weights * fn(values, *args)) / denominator` over the scored tokens.

    On a `Head`, its gradient takes three matmuls the size of the logits, and two if the kernel is
    frozen. Gradients also reach `args`, `weights` and what `fn` closes over.

    Args:
        logits, targets, mask, stats, ignore_index: As for `token_stats`.
        fn: A pure function from one token's values, in the structure of `stats`, and its entry of
            each of `args`, to that token's loss: a scalar.
        args: Arrays that start with the token axes. What they hold under the mask changes nothing.
        weights: One for each token. Negative ones need a `denominator`, or the loss is NaN.
        denominator: By default the sum of the scored tokens' weights. Pass the whole batch's to
            make the losses of its micro-batches add up to its own. Below 0, the loss is NaN.
        groups, num_groups: As for `tally`. They change only the tally.

    Returns:
        `loss, (tally, values)`, as `jax.value_and_grad(..., has_aux=True)` expects. The loss is
        0 if nothing is scored. The tally is of the plain NLL. It is None without targets, and for
        `NLL(candidates)` alone. Neither it nor the values carry a gradient, so a statistic that is
        only logged costs no backward work, and a sequence-level loss must start from `token_nll`.

    >>> from jppl.stats import NLL, Entropy
    >>> loss, (tally, values) = jppl.token_loss(
    ...     jnp.zeros((2, 4)), [0, 1], stats=(NLL(), Entropy()), fn=lambda v: v[0] - 0.5 * v[1]
    ... )
    >>> round(float(loss), 4), tally.tokens
    (0.6931, 2)
    """
    ignore_index = _validation.check_integer("ignore_index", ignore_index, optional=True)
    if isinstance(denominator, numbers.Real):
        denominator = _validation.check_number("denominator", denominator, within=(0, math.inf))
    if not isinstance(args, tuple | list):
        raise ValueError(
            f"`args` has type {type(args).__name__}; expected a tuple, such as `(x,)`."
        )
    inputs, structure = collect_inputs(logits, targets, mask, stats)
    args = tuple(_validation.convert_argument(f"args[{i}]", x) for i, x in enumerate(args))
    weights = _validation.convert_floats("weights", weights)
    inputs = tracing.trace_customs(inputs, (args, weights))
    active = tuple(inputs.statistics)
    loss = Loss(fn, args, weights, len(active), weights is not None)
    if not isinstance(fn, BuiltinLoss):
        traced_fn, active = _trace_loss(inputs, loss, structure, ignore_index)
        loss = loss._replace(fn=traced_fn)
    total, tally, values = _compute_loss(
        inputs._replace(loss=loss),
        _validation.convert_floats("denominator", denominator),
        *_tally.check_groups(groups, num_groups),
        active,
        ignore_index,
    )
    return total, (tally, structure.unflatten(values))


@functools.partial(jax.jit, static_argnames=("num_groups", "active", "ignore_index"))
def _compute_loss(
    inputs: Inputs,
    denominator: ArrayLike | None,
    groups: Array | None,
    num_groups: int | None,
    active: tuple[int, ...],
    ignore_index: int | None,
) -> tuple[Array, Tally | None, list[Any]]:
    statistics = inputs.statistics
    nlls = {i: x.candidates is None for i, x in statistics.items() if isinstance(x, NLL)}
    nll_index = next((i for i in nlls if nlls[i]), len(statistics))
    # Beside candidates alone, the plain NLL would cost the full matmul that they avoid.
    has_tally = inputs.targets is not None and (len(statistics) > 1 or all(nlls.values()))
    if has_tally:
        inputs = inputs._replace(statistics=statistics | {nll_index: NLL()})
    elif groups is not None:
        raise ValueError(
            "`groups` is given, but there is no tally: pass `targets`, and add `NLL()` to `stats`."
        )
    with _sharding.use_mesh_of((inputs, groups)):
        config, inputs = prepare_call(inputs, ignore_index)
        config = dataclasses.replace(config, active=tuple(i for i in config.active if i in active))
        loss: Any = inputs.loss
        weights = (loss.weights if loss.has_weights else inputs.mask).astype(config.dtype)
        weights, nan_if_invalid = _normalize_weights(
            jnp.where(inputs.mask, weights, 0), denominator
        )
        inputs = inputs._replace(loss=loss._replace(weights=jnp.where(inputs.mask, weights, 0)))
        if config.is_materialized or not loss.fn.runs_in_pass or derivatives.has_custom_vjp(inputs):
            values, error_codes = derivatives.compute_statistics(config, inputs)
            total = compute_weighted_losses(config, inputs, values, error_codes).sum()
        else:
            total, partials = derivatives.compute_projected_loss(config, inputs)
            values, error_codes = finalize_statistics(*lax.stop_gradient((inputs, partials)))
        values, tally = lax.stop_gradient(values), None
        if has_tally:
            tally = Tally(
                *_tally.sum_batch(values[nll_index], inputs.mask, error_codes, groups, num_groups)
            )
        return total + nan_if_invalid, tally, [values[i] for i in statistics]


def _normalize_weights(weights: Array, denominator: ArrayLike | None) -> tuple[Array, Any]:
    """The weights over the denominator; and NaN if a given one is negative or infinite, else 0.

    Dividing the total instead would cost one more pass over a kernel's gradient.
    """
    is_given = denominator is not None
    if denominator is None:  # Weights of both signs may add up to anything, so they are no count.
        denominator = jnp.where(weights < 0, math.nan, weights).sum()
    denominator = jnp.asarray(denominator, weights.dtype)
    _validation.assert_shape("denominator", denominator, (), "Pass one number for the whole batch.")
    is_valid = (denominator >= 0) & (denominator < math.inf)
    nan_if_invalid = jnp.where(is_valid, 0, jnp.full_like(denominator, math.nan))
    divisors = jnp.where((denominator == 0) & (weights == 0), 1, denominator + nan_if_invalid)
    return weights / divisors, nan_if_invalid if is_given else 0


def _trace_loss(
    inputs: Inputs, loss: Loss, structure: Any, ignore_index: int | None
) -> tuple[UserFunction, tuple[int, ...]]:
    """The user's function as a pytree, and the statistics that its gradient reaches."""
    _validation.check_callable("fn", loss.fn)
    with use_backend(REFERENCE):  # It is the quickest to trace.
        values = compute_values.eval_shape(inputs, ignore_index)
    token_shape = inputs.predictions[0].token_shape
    _validation.assert_token_arguments("args", loss.args, token_shape)
    values, args = tracing.get_token_shapes((values, loss.args), len(token_shape))

    def call_fn(values: list[Any], *args: Any) -> ArrayLike:
        return loss.fn(structure.unflatten(values), *args)

    placement, arrays = tracing.describe_call(inputs)[0], (inputs, loss.args, loss.weights)
    traced_fn = tracing.trace_function("`fn`", call_fn, (values, *args), placement, arrays)
    with _sharding.use_mesh_of(inputs):
        return traced_fn, tracing.find_active(call_fn, values, args)
