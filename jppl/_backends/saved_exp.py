"""Gradients from the exponentials `E = exp(z - shift)` that a forward pass has stored.

`E` does not depend on the cotangent, and has the matmuls' dtype. Its entry at the target is 0.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jppl._backends import gradients
from jppl._backends.columns import get_width
from jppl._backends.elementary import TOKEN_OPS
from jppl._backends.interface import Config, Inputs, SavedExp, make_empty_grads
from jppl._backends.reduction import get_transforms, has_access
from jppl._stats import softmax
from jppl._stats.softmax import Tile
from jppl._stats.statistic import MAIN, Access
from jppl._stats.tile import Columns

MAX_SAVED_BYTES = 5 * 10**9  # On each device.
ROW_ALIGNMENT, COLUMN_ALIGNMENT = 256, 128
MAX_LAST_BLOCK_ROWS = 1024  # A loop's last block may extend this far beyond the last token.
_MIN_ROW_SCALE = 2.0**-90  # `row_scale * hidden` must not underflow.


def is_linear_in_exp(config: Config, inputs: Inputs) -> bool:
    """Whether a row's gradient is `E` times one number, except at the target."""
    reads_softmax = all(inputs.statistics[i].access is Access.SOFTMAX for i in config.active)
    trains_transform = bool(jax.tree.leaves(config.requires_grad.transforms))
    return has_one_softmax(inputs) and reads_softmax and not trains_transform


def can_use_saved_exp(config: Config, inputs: Inputs) -> bool:
    """Other gradients recover the logits as `log(E)`: too coarse for a soft-cap's derivative."""
    has_softcap = inputs.transforms[0].tanh_scale is not None
    return is_linear_in_exp(config, inputs) or (has_one_softmax(inputs) and not has_softcap)


def has_one_softmax(inputs: Inputs) -> bool:
    if has_access(inputs, Access.FULL_ROW) or inputs.transforms[0].is_probability:
        return False
    return list(get_transforms(inputs)) == [MAIN]


def get_saved_shape(inputs: Inputs) -> tuple[int, int]:
    """It suits every back end, since the platform is not known until lowering."""
    rows, columns = inputs.mask.size + min(inputs.mask.size, MAX_LAST_BLOCK_ROWS), get_width(inputs)
    return rows + -rows % ROW_ALIGNMENT, columns + -columns % COLUMN_ALIGNMENT


def select_saved_exp(config: Config, inputs: Inputs, tile: Tile) -> Array:
    """A tile's `E`. Where the gradient is linear in it, it includes a soft-cap's derivative."""
    is_linear = is_linear_in_exp(config, inputs)
    return softmax.differentiate_sum_exp(tile) if is_linear else tile.nontarget_exp


def grad_from_saved_exp(
    config: Config, inputs: Inputs, saved: SavedExp, columns: Columns
) -> tuple[list[Array], Inputs]:
    """The results of `grad_from_logits`, in one elementwise pass over `E`."""
    rescale, sum_grad, target_grad = compute_row_factors(inputs, saved.shift)
    exp_logits = saved.exp_logits.astype(config.dtype) * rescale[:, None]
    if is_linear_in_exp(config, inputs):
        grads = exp_logits * sum_grad[:, None]
        if target_grad is not None:
            grads = jnp.where(columns.ids == columns.targets, target_grad[:, None], grads)
        return [columns._replace(masks_tokens=True).mask(grads, 0)], make_empty_grads(config)
    # Undo the rounding of the maximum's term, which is 1: a confident token's entropy needs it.
    rounding = 0.505 * float(jnp.finfo(saved.exp_logits.dtype).eps)
    exp_logits = jnp.where(abs(exp_logits - 1) <= rounding, 1, exp_logits)
    shift = inputs.partials.softmaxes[MAIN].shift
    inverse_scale = 1 / softmax.compute_logit_scale(inputs.transforms[0], shift)
    raw_logits = jnp.log(exp_logits) * inverse_scale[:, None] + shift[:, None]
    ops = gradients.PortableOps(lambda shifted: _reuse_exp(shifted, exp_logits))
    return gradients.grad_from_logits(config, inputs, [raw_logits], columns, ops)


def factor_saved_exp(inputs: Inputs, saved: SavedExp, columns: Columns) -> tuple[Array, Array]:
    """If `is_linear_in_exp`: the logits' gradient as a matrix and a `row_scale`, with no pass.

    The matrix is `E` with each target's entry written in. Unscored rows of `E` must be 0.
    """
    rescale, sum_grad, target_grad = compute_row_factors(inputs, saved.shift)
    row_scale, magnitude = rescale * sum_grad, abs(sum_grad)
    if target_grad is not None:
        magnitude = jnp.maximum(magnitude, abs(target_grad))
    # `target_grad / row_scale` must not overflow either. Otherwise, scale `E` itself.
    underflows = (magnitude > 0) & (abs(row_scale) < _MIN_ROW_SCALE * jnp.maximum(magnitude, 1))
    scales_matrix = underflows.any()

    def scale_rows(matrix: Array) -> Array:
        scaled = matrix.astype(rescale.dtype) * rescale[:, None] * sum_grad[:, None]
        return scaled.astype(matrix.dtype)

    matrix = apply_in_place(scales_matrix, scale_rows, saved.exp_logits)
    row_scale = jnp.where(scales_matrix & inputs.mask, 1, row_scale)
    if target_grad is not None:
        entries = (target_grad / jnp.where(row_scale == 0, 1, row_scale)).astype(matrix.dtype)
        indices = lax.iota("int32", len(entries)), inputs.targets - columns.start
        if columns.limit is not None:  # Another shard's target may fall in this one's padding.
            entries = jnp.where(inputs.targets < columns.limit, entries, 0)
        matrix = matrix.at[indices].set(
            entries, mode="drop", unique_indices=True, wrap_negative_indices=False
        )
    return matrix, row_scale


def apply_in_place[T](condition: Array, fn: Callable[[T], T], x: T) -> T:
    """`fn(x) if condition else x`. Unlike a `cond`, a loop is sure to reuse the buffers of `x`."""
    return lax.while_loop(lambda s: s[0], lambda s: (~s[0], fn(s[1])), (condition, x))[1]


def compute_row_factors(inputs: Inputs, saved_shift: Array) -> tuple[Array, Array, Array | None]:
    """The factor from `E` to the final shift, and the gradients of the sum and the target.

    The product of the first two can underflow where a gradient does not, so they stay apart.
    """
    transform, cotangent = inputs.transforms[0], inputs.cotangent.softmaxes[MAIN]
    shift = inputs.partials.softmaxes[MAIN].shift
    rescale = TOKEN_OPS.exp(transform.apply_scale(saved_shift - shift))
    sum_grad = cotangent.nontarget_sum_exp * softmax.compute_logit_scale(transform, shift)
    factors = rescale, sum_grad, cotangent.raw_target_logit
    return jax.tree.map(lambda x: jnp.where(inputs.mask, x, 0), factors)


@jax.custom_jvp
def _reuse_exp(shifted_logits: Array, exp_logits: Array) -> Array:
    """`exp(shifted_logits)`, which is known already."""
    return exp_logits


_reuse_exp.defjvps(lambda tangent, result, *_: tangent * result, None)
