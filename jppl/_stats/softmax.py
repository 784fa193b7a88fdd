"""The online softmax, as pure functions that every back end and the kernel's epilogues call.

For final logits `z`, a target `t` and any shift `s`:

    nontarget_sum_exp = sum(exp(z[v] - s) for v != t)
    sum_exp           = nontarget_sum_exp + exp(z[t] - s)
    log p[v]          = z[v] - s - log(sum_exp)

Excluding the target from the sum keeps the digits of a tiny NLL. No result depends on the shift,
so derivatives treat it as a constant.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jppl._predictions import LogitTransform, broadcast_rows
from jppl._stats.tile import Columns, Ops


class SoftmaxPartials(NamedTuple):
    """The partial reduction of some columns. Each array has the token axes."""

    shift: Array  # An unscaled logit.
    nontarget_sum_exp: Array
    raw_target_logit: Array | None  # 0 if the target is in other columns.


class Tile(NamedTuple):
    """A reduced tile, with the `(*tokens, columns)` terms that statistics share."""

    partials: SoftmaxPartials
    max_raw_logit: Array  # For each token.
    raw_logits: Array
    unscaled_logits: Array  # -inf in invalid columns.
    shifted_logits: Array  # `z - s`, in nats.
    exp_logits: Array
    nontarget_exp: Array  # The same, with 0 at the target.
    columns: Columns
    transform: LogitTransform
    ops: Ops


class Rescaling(NamedTuple):
    """A change of shift, in three representations."""

    shift_delta: Array  # The old shift minus the new one, unscaled.
    log_factor: Array  # The same in nats. It may be -inf.
    factor: Array
    nontarget_sum_exp: Array  # At the new shift.


class Softmax(NamedTuple):
    """One distribution over the whole vocabulary."""

    partials: SoftmaxPartials
    shifted_target_logit: Array | None
    sum_exp: Array
    normalizer: Array  # `sum_exp`, or 1 for probabilities that are used as given.
    log_normalizer: Array
    transform: LogitTransform
    ops: Ops


def reduce_tile(
    raw_logits: Array,
    columns: Columns,
    transform: LogitTransform,
    ops: Ops,
    shift: Array | None = None,
    needs_sum: bool = True,
) -> Tile:
    """Reduce `(*tokens, columns)` raw logits at `shift`, which defaults to their maximum."""
    raw = raw_logits.astype(columns.dtype)
    # A maximum may skip NaN. The sum detects it; with no sum, count it as +inf.
    comparable = raw if needs_sum else jnp.where(raw != raw, math.inf, raw)
    max_raw = ops.max(ops.stop_gradient(columns.mask(comparable, -math.inf)))
    if shift is None:
        shift = compute_shift(max_raw, transform, ops)

    if transform.is_probability or transform.tanh_scale:
        # Zero invalid columns before `log` or `tanh`, to prevent NaN gradients.
        raw = columns.mask(raw, 0)
    unscaled = columns.mask(transform.compute_unscaled(raw, ops.tanh), -math.inf)
    shifted = transform.apply_scale(unscaled - broadcast_rows(shift, unscaled))
    exp_logits = jnp.where(raw < 0, math.nan, raw) if transform.is_normalized else ops.exp(shifted)

    nontarget_exp, raw_target = exp_logits, None
    if columns.targets is not None:
        nontarget_exp = ops.zero_target(exp_logits, columns)
        raw_target = ops.select_target(raw_logits, columns)
    if needs_sum:
        sum_exp = ops.sum(nontarget_exp)
    else:  # The largest term alone: 1 in a valid row, else 0 or NaN.
        sum_exp = jnp.exp(transform.compute_unscaled(max_raw) - shift)
    partials = SoftmaxPartials(shift, sum_exp, raw_target)
    terms = unscaled, shifted, exp_logits, nontarget_exp
    return Tile(partials, max_raw, raw_logits, *terms, columns, transform, ops)


def compute_shift(raw_logit: Array, transform: LogitTransform, ops: Ops) -> Array:
    """The shift at a raw logit. It is above -inf, so that `-inf - shift` is not NaN."""
    if transform.is_normalized:
        return jnp.zeros_like(raw_logit)
    unscaled = transform.compute_unscaled(raw_logit, ops.tanh)
    return ops.stop_gradient(jnp.maximum(unscaled, jnp.finfo(unscaled.dtype).min))


def rescale_partials(
    partials: SoftmaxPartials, shift: Array, transform: LogitTransform, ops: Ops
) -> tuple[SoftmaxPartials, Rescaling]:
    """Move partials to another shift. At a common shift, they merge by addition."""
    shift_delta = partials.shift - shift
    log_factor = transform.apply_scale(shift_delta)
    factor = ops.exp(log_factor)
    sum_exp = partials.nontarget_sum_exp * factor
    rescaling = Rescaling(shift_delta, log_factor, factor, sum_exp)
    return SoftmaxPartials(shift, sum_exp, partials.raw_target_logit), rescaling


def finalize(partials: SoftmaxPartials, transform: LogitTransform, ops: Ops) -> Softmax:
    """The softmax, from the partials of all columns."""
    sum_exp, shifted_target = partials.nontarget_sum_exp, None
    if partials.raw_target_logit is not None:
        unscaled = transform.compute_unscaled(partials.raw_target_logit)
        shifted_target = transform.apply_scale(unscaled - partials.shift)
        sum_exp += ops.exp(shifted_target)
    # For given probabilities it is 1, but an invalid token's NaN gradient must still propagate.
    normalizer = 1 + 0 * sum_exp if transform.is_normalized else sum_exp
    log_normalizer = ops.log(normalizer)
    return Softmax(partials, shifted_target, sum_exp, normalizer, log_normalizer, transform, ops)


def compute_log_probs(softmax: Softmax, raw_logits: Array) -> Array:
    """The log-probabilities of `(*tokens, K)` raw logits."""
    transform = softmax.transform
    shift = broadcast_rows(softmax.partials.shift, raw_logits)
    shifted = transform.apply_scale(transform.compute_unscaled(raw_logits) - shift)
    log_probs = shifted - broadcast_rows(softmax.log_normalizer, raw_logits)
    if transform.is_normalized:
        return log_probs
    # Rounding can make the largest log-probability positive. Clamp it, and keep the derivative.
    return log_probs - lax.stop_gradient(jnp.maximum(log_probs, 0))


def differentiate_sum_exp(tile: Tile) -> Array:
    """`d nontarget_sum_exp / d raw_logits`, divided by the per-token `compute_logit_scale`."""
    if tile.transform.tanh_scale is None:
        return tile.nontarget_exp
    tanh = jnp.maximum(tile.unscaled_logits, -1)
    return tile.nontarget_exp * (1 - tanh * tanh)


def compute_logit_scale(transform: LogitTransform, like: Array) -> Array:
    """The derivative of a final logit by its raw logit, apart from that of a soft-cap's `tanh`."""
    factor = transform.apply_scale(jnp.ones_like(like))
    return factor if transform.tanh_scale is None else transform.tanh_scale.multiply(factor)
