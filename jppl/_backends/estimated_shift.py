"""Reduces at a shift that is known before the maximum, and repeats a block that overflows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jppl._backends.columns import get_width, make_columns, slice_columns
from jppl._backends.interface import Config, Inputs, Partials
from jppl._backends.reduction import rescale_partials
from jppl._backends.rows import allocate
from jppl._stats.softmax import compute_shift
from jppl._stats.statistic import MAIN
from jppl._stats.tile import Ops

MAX_SHIFTED_LOGIT = 39.0  # `exp` of it is 2**56, which leaves float32 room for a small cotangent.
_SAMPLED_COLUMNS = 128


def estimate_shift(config: Config, inputs: Inputs, raw_target: Array | None) -> Array:
    """The target's logit; or if that may be on another device, its maximum with the first few."""
    if raw_target is None or inputs.column_offset is not None:
        size = min(get_width(inputs), _SAMPLED_COLUMNS)
        columns = make_columns(config, inputs, size)
        sample = inputs.map_arrays(lambda layout, x: slice_columns(layout, x, 0, size))
        raw_logits = sample.predictions[0].project().astype(config.dtype)
        maximum = columns.mask(raw_logits, -jnp.inf).max(-1)
        if raw_target is not None:
            indices = inputs.targets - columns.start
            is_in_range = (indices >= 0) & (indices < config.column_count)
            maximum = jnp.maximum(maximum, jnp.where(is_in_range, raw_target, -jnp.inf))
        raw_target = maximum
    return compute_shift(raw_target, inputs.transforms[0], Ops())


def retry_on_overflow[T](
    reduce_fn: Callable[[Array], tuple[Partials, Array, T]], inputs: Inputs, shift: Array
) -> tuple[Partials, Array, T]:
    """Run `reduce_fn(shift) -> (partials, max_shift, stored)`, and again if a row overflows.

    Returns the partials at `max_shift`, the shift that was used, and what was stored at it.
    """
    jitted_fn = jax.jit(reduce_fn)  # `eval_shape` and the loop share one trace.

    def run_attempt(state: Any) -> Any:
        attempts_left, shift, _ = state
        result = jitted_fn(shift)
        excess = inputs.transforms[0].apply_scale(result[1] - shift)
        # The estimate exceeds the maximum only by rounding, which is large beside a huge logit.
        retries = inputs.mask & ((excess > MAX_SHIFTED_LOGIT) | (excess < -1)) & (attempts_left > 1)
        return retries.any().astype("int32"), jnp.where(retries, result[1], shift), result

    result = jax.tree.map(lambda x: allocate(shift, x.shape, x.dtype), jitted_fn.eval_shape(shift))
    state = jnp.full_like(shift, 2, "int32", ()), shift, result
    _, shift, (partials, max_shift, stored) = lax.while_loop(lambda x: x[0] > 0, run_attempt, state)
    return rescale_partials(inputs, partials, {MAIN: max_shift}), shift, stored
