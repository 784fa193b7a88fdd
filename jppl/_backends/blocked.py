"""The passes of the optimised back ends: blocks of scored rows, and tiles of columns in each."""

import abc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jppl._backends import gradients, saved_exp
from jppl._backends.columns import (
    LOGITS_LAYOUT,
    add_columns,
    get_width,
    make_columns,
    restore_columns,
    scan_column_tiles,
    slice_columns,
    update_columns,
)
from jppl._backends.elementary import LOGIT_OPS
from jppl._backends.interface import (
    Backend,
    Config,
    Inputs,
    Outputs,
    Partials,
    SavedExp,
    fill_frozen,
    make_empty_grads,
    map_grads,
)
from jppl._backends.reduction import has_access, merge_partials, reduce_tiles
from jppl._backends.rows import allocate, is_loop, scan_row_blocks, update_rows
from jppl._stats import softmax
from jppl._stats.statistic import MAIN, Access
from jppl._stats.tile import Columns, Ops


class Plan(NamedTuple):
    """How a back end runs one pass."""

    config: Config
    ops: Ops
    tile_columns: int
    block_rows: tuple[int, ...] = ()  # As for `scan_row_blocks`.
    saves_exp: bool = False  # Whether a block keeps `E` for its gradient, and not its logits.


class Blocked(Backend):
    """A subclass chooses the `Plan`, and may override the methods that touch every logit."""

    @abc.abstractmethod
    def make_plan(self, config: Config, inputs: Inputs, has_residual: bool) -> tuple[Plan, Inputs]:
        """The plan and the aligned inputs. `has_residual` if a `SavedExp` links two passes."""

    def reduce(self, config: Config, inputs: Inputs) -> Outputs:
        plan, inputs = self.make_plan(config, inputs, has_residual=False)
        _, partials = scan_row_blocks(
            lambda block, *_: (None, self.reduce_block(plan, block, saves_logits=False)[0]),
            plan.block_rows,
            inputs,
            None,
        )
        return Outputs(partials)

    def reduce_and_save(self, config: Config, inputs: Inputs) -> Outputs:
        shape, dtype = saved_exp.get_saved_shape(inputs), inputs.predictions[0].cotangent_dtype
        plan, inputs = self.make_plan(config, inputs, has_residual=True)

        def save_block(block: Inputs, _: Array, start: Any, saved: SavedExp) -> Any:
            partials, rows = self.exponentiate_block(plan, block)
            return jax.tree.map(lambda x, new: update_rows(x, new, start), saved, rows), partials

        mask = inputs.mask
        saved = SavedExp(allocate(mask, shape, dtype), allocate(mask, shape[:1], config.dtype))
        saved, partials = scan_row_blocks(save_block, plan.block_rows, inputs, saved)
        return Outputs(partials, saved=saved)

    def compute_grads(self, config: Config, inputs: Inputs) -> Outputs:
        def load_block(plan: Plan, block: Inputs, start: Any) -> tuple[None, Inputs, Any]:
            if inputs.saved is not None:
                size = len(block.mask)
                saved = jax.tree.map(
                    lambda x: lax.dynamic_slice_in_dim(x, start, size), inputs.saved
                )
            elif plan.saves_exp:
                saved = self.exponentiate_block(plan, block)[1]
            elif plan.tile_columns == get_width(block) or has_access(block, Access.FULL_ROW):
                saved = self.reduce_block(plan, block, saves_logits=True)[1]
            else:
                saved = None  # Each tile is projected where it is differentiated.
            return None, block, saved

        return self._scan_grads(config, inputs, load_block)

    def reduce_with_grads(self, config: Config, inputs: Inputs) -> Outputs:
        def run_forward(plan: Plan, block: Inputs, _: Any) -> tuple[Partials, Inputs, Any]:
            if plan.saves_exp:
                partials, saved = self.exponentiate_block(plan, block)
            else:
                partials, saved = self.reduce_block(plan, block, saves_logits=True)
            return partials, gradients.attach_cotangent(plan.config, block, partials), saved

        return self._scan_grads(config, inputs, run_forward, config.placement.collective_axes)

    def reduce_tile(
        self, plan: Plan, tile: Inputs, raw_logits: Sequence[Array], columns: Columns
    ) -> Partials:
        return reduce_tiles(tile, raw_logits, columns, plan.ops)[0]

    def reduce_block(self, plan: Plan, block: Inputs, saves_logits: bool) -> tuple[Partials, Any]:
        """The block's partials, and if `saves_logits` each prediction's raw logits."""
        config, width, full_rows = plan.config, get_width(block), has_access(block, Access.FULL_ROW)

        def project_tile(tile: Inputs, columns: Columns, start: Any, buffers: list[Any]) -> Any:
            raw_logits = [prediction.project() for prediction in tile.predictions]
            pairs = zip(buffers, raw_logits, strict=False)
            buffers = [update_columns(LOGITS_LAYOUT, x, start, new) for x, new in pairs]
            return buffers, None if full_rows else self.reduce_tile(plan, tile, raw_logits, columns)

        is_tiled = plan.tile_columns < width
        buffer = allocate(block.mask, (len(block.mask), width), config.dtype) if is_tiled else None
        buffers: list[Any] = [buffer] * len(block.predictions) if saves_logits or full_rows else []
        buffers, partials = scan_column_tiles(
            project_tile, config, block, plan.tile_columns, buffers
        )
        if full_rows:
            columns = make_columns(config, block, width)
            return self.reduce_tile(plan, block, buffers, columns), buffers
        return merge_partials(block, partials) if is_tiled else partials, buffers

    def exponentiate_block(self, plan: Plan, block: Inputs) -> tuple[Partials, SavedExp]:
        """The block's partials and its `E`."""
        partials, (raw_logits,) = self.reduce_block(plan, block, saves_logits=True)
        columns = make_columns(plan.config, block, get_width(block))
        shift = partials.softmaxes[MAIN].shift
        tile = softmax.reduce_tile(raw_logits, columns, block.transforms[0], LOGIT_OPS, shift)
        exp_logits = saved_exp.select_saved_exp(plan.config, block, tile)
        return partials, SavedExp(exp_logits.astype(block.predictions[0].cotangent_dtype), shift)

    def differentiate_tile(
        self, plan: Plan, tile: Inputs, saved: Any, columns: Columns, accumulates: bool
    ) -> Inputs:
        """A tile's gradients, from its `SavedExp` or its raw logits."""
        config = plan.config
        if isinstance(saved, SavedExp):
            logit_grads, grads = saved_exp.grad_from_saved_exp(config, tile, saved, columns)
        else:
            logit_grads, grads = gradients.grad_from_logits(config, tile, saved, columns, plan.ops)
        return gradients.pull_back(config, tile, columns, logit_grads, grads, accumulates)

    def _scan_grads(
        self,
        config: Config,
        inputs: Inputs,
        forward_fn: Callable[[Plan, Inputs, Any], tuple[Any, Inputs, Any]],
        collective_axes: tuple[str, ...] = (),
    ) -> Outputs:
        """Run the backward pass over all blocks. Gradients with no token axis accumulate.

        `forward_fn` returns a block's partials, the block with its cotangent, and what it saved.
        """
        has_residual = inputs.saved is not None
        plan, aligned = self.make_plan(config, inputs._replace(saved=None), has_residual)
        config, layouts, size = plan.config, config.requires_grad, plan.tile_columns
        width, empty = get_width(aligned), make_empty_grads(config)
        accumulates = size < width or is_loop(plan.block_rows, inputs.mask.size)
        per_token_layouts = jax.tree.map(
            lambda layout: layout if layout.per_token else None, layouts
        )
        shared_layouts = jax.tree.map(lambda layout: None if layout.per_token else layout, layouts)

        def run_block(block: Inputs, _: Array, start: Any, totals: Inputs) -> Any:
            partials, block, saved = forward_fn(plan, block, start)
            if size < width:
                zeros = map_grads(
                    lambda _, x: jnp.zeros_like(x, config.dtype), per_token_layouts, block
                )
                totals = fill_frozen(totals, zeros)
            if full_rows := has_access(block, Access.FULL_ROW):
                # Only the matmuls can be tiled, so `saved` becomes the logits' gradients.
                columns = make_columns(config, block, width)
                saved, grads = gradients.grad_from_logits(config, block, saved, columns, plan.ops)
                totals = map_grads(add_columns, layouts, totals, grads)

            def add_tile(tile: Inputs, columns: Columns, start: Any, totals: Inputs) -> Any:
                def select_tile(x: Array) -> Array:
                    if plan.saves_exp and size < width:  # The tiles are stacked.
                        index = lax.div(start + size - 1, size)
                        return lax.dynamic_index_in_dim(x, index, keepdims=False)
                    return slice_columns(LOGITS_LAYOUT, x, start, size) if x.ndim == 2 else x

                arrays = jax.tree.map(select_tile, saved)
                if full_rows:
                    arrays = [columns.mask(x, 0) for x in arrays]
                    grads = gradients.pull_back(config, tile, columns, arrays, empty, accumulates)
                else:
                    arrays = arrays or [prediction.project() for prediction in tile.predictions]
                    grads = self.differentiate_tile(plan, tile, arrays, columns, accumulates)
                return map_grads(partial(add_columns, start=start), layouts, totals, grads), None

            totals, _ = scan_column_tiles(add_tile, config, block, size, totals)
            shared, per_token = (
                map_grads(lambda _, x: x, layout, totals)
                for layout in (shared_layouts, per_token_layouts)
            )
            return shared, (partials, per_token)

        zeros = map_grads(lambda _, x: jnp.zeros_like(x, config.dtype), shared_layouts, aligned)
        shared, (partials, per_token) = scan_row_blocks(
            run_block, plan.block_rows, aligned, zeros if accumulates else empty, collective_axes
        )
        return Outputs(partials, restore_columns(fill_frozen(shared, per_token), inputs))


def split_evenly(total: int, max_size: int, multiple: int) -> int:
    """The size that splits `total` into the fewest near-equal parts of about `max_size`."""
    size = -(-total // -(-total // max_size))
    return size + -size % multiple if max_size >= multiple else size
