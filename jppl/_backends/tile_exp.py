"""Gradients of a `Head` in tiles of columns, where they are linear in `E`.

Each tile's `E` is computed once, at the tile's own shift, while its logits are in cache.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jppl._backends import gradients, saved_exp
from jppl._backends.blocked import Plan
from jppl._backends.columns import make_columns, scan_column_tiles, slice_columns
from jppl._backends.elementary import TOKEN_OPS
from jppl._backends.interface import Inputs, Partials, SavedExp, make_empty_grads
from jppl._backends.reduction import merge_partials, reduce_tiles
from jppl._stats.statistic import MAIN
from jppl._stats.tile import Columns


def exponentiate_block(plan: Plan, block: Inputs) -> tuple[Partials, SavedExp]:
    """The block's partials, and the `SavedExp` of each tile, stacked."""

    def run_tile(tile: Inputs, columns: Columns, *_: Any) -> tuple[None, Any]:
        return None, _exponentiate_tile(plan, tile, columns)

    _, (partials, saved) = scan_column_tiles(run_tile, plan.config, block, plan.tile_columns, None)
    return merge_partials(block, partials), saved


def differentiate_hidden(plan: Plan, block: Inputs) -> tuple[Partials, Inputs]:
    """With a frozen kernel, `E @ kernel.T` accumulates online, so that no tile is stored."""
    config, transform = plan.config, block.transforms[0]
    empty = make_empty_grads(config)

    def add_tile(tile: Inputs, columns: Columns, _: Any, carry: tuple[Array, Array]) -> Any:
        partials, (exp_logits, tile_shift) = _exponentiate_tile(plan, tile, columns)
        grads: Any = gradients.pull_back(config, tile, columns, [exp_logits], empty, True)
        shift, terms = jnp.maximum(carry[0], tile_shift), (grads.predictions[0].hidden, carry[1])
        new, old = (
            x * TOKEN_OPS.exp(transform.apply_scale(own_shift - shift))[:, None]
            for x, own_shift in zip(terms, (tile_shift, carry[0]), strict=True)
        )
        return (shift, old + new), partials

    head: Any = block.predictions[0]
    lowest = jnp.full_like(block.mask, jnp.finfo(config.dtype).min, config.dtype)
    initial = lowest, jnp.zeros_like(head.hidden, config.dtype)
    (shift, total), partials = scan_column_tiles(
        add_tile, config, block, plan.tile_columns, initial
    )
    partials = merge_partials(block, partials)
    block = gradients.attach_cotangent(config, block, partials)
    rescale, sum_grad, target_grad = saved_exp.compute_row_factors(block, shift)
    total = total * rescale[:, None] * sum_grad[:, None]
    if target_grad is not None:
        total += _pull_back_targets(plan, block, target_grad)
    return partials, empty._replace(predictions=(empty.predictions[0]._replace(hidden=total),))


def _exponentiate_tile(plan: Plan, tile: Inputs, columns: Columns) -> tuple[Partials, SavedExp]:
    head = tile.predictions[0]
    partials, tiles = reduce_tiles(tile, [head.project()], columns, plan.ops)
    exp_logits = saved_exp.select_saved_exp(plan.config, tile, tiles[MAIN])
    shift = partials.softmaxes[MAIN].shift
    return partials, SavedExp(exp_logits.astype(head.cotangent_dtype), shift)


def _pull_back_targets(plan: Plan, block: Inputs, target_grad: Array) -> Array:
    """What the targets' columns add to the hidden states' gradient."""
    head: Any = block.predictions[0]

    def pull_back_token(hidden: Array, index: Array, factor: Array) -> Array:
        arrays = {
            name: slice_columns(layout, x, index, 1) for name, (layout, x) in head.arrays().items()
        }
        column = head._replace(**arrays | {"hidden": hidden[None]})
        one = jnp.ones_like(factor, shape=(1, 1))
        return column.pull_back(one, factor * one, True)["hidden"][0]

    indices = block.targets - make_columns(plan.config, block, 0).start
    is_local = ((indices >= 0) & (indices < head.width))[:, None]
    grads = jax.vmap(pull_back_token)(head.hidden, indices.clip(0, head.width - 1), target_grad)
    return jnp.where(is_local, grads, 0)
