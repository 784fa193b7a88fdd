"""The back end for XLA:CPU: tiles that stay in cache, and sums that its loops vectorise."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jppl._backends import saved_exp, tile_exp
from jppl._backends.blocked import Blocked, Plan, split_evenly
from jppl._backends.columns import get_slice_starts, get_width, make_columns, slice_rows
from jppl._backends.elementary import LOGIT_OPS
from jppl._backends.estimated_shift import MAX_SHIFTED_LOGIT, estimate_shift
from jppl._backends.gradients import PortableOps
from jppl._backends.interface import Config, Inputs, Outputs, Partials, SavedExp
from jppl._backends.reduction import (
    get_transforms,
    has_access,
    needs_sum,
    reduce_tiles,
    rescale_partials,
)
from jppl._backends.rows import scan_row_blocks, take_rows
from jppl._predictions import broadcast_rows
from jppl._stats import softmax
from jppl._stats.statistic import MAIN, Access
from jppl._stats.tile import Columns, GatherOps

_ALIGNMENT = 128  # Of a matmul tile's columns.
_MAX_BLOCKS_WITH_TAIL = 6
_ROW_SLICES = lax.GatherDimensionNumbers((1,), (0,), (0, 1))


@dataclasses.dataclass(frozen=True)
class Cpu(Blocked):
    """Sizes count logits unless their name says otherwise."""

    slice_count: int = 8  # The slices of a row that are added elementwise before the reduction.
    max_unblocked_stored: int = 2**17
    stored_block: int = 2**21
    max_unblocked_head: int = 2**21
    max_unblocked_rows: int = 64  # Up to here, copying a kernel's tiles costs more than the logits.
    block_rows: int = 1024
    tile: int = 2**20
    multi_statistic_tile: int = 2**18  # The terms of all statistics must stay in cache.
    wide_tile: int = 2**22  # For full rows, and for `TopK`, which costs most in narrow tiles.
    max_saved: int = 2**26  # In one block.

    def make_plan(self, config: Config, inputs: Inputs, has_residual: bool) -> tuple[Plan, Inputs]:
        """Stored logits are read in blocks of full rows, and a head is projected in tiles.

        A tile is shifted by its maximum, which is cheap while it is in cache. For stored logits
        that pass is not cheap, so their shift is estimated where the statistics allow it.
        """
        tokens, width = inputs.mask.size, get_width(inputs)
        tokens = 2**16 if jax.export.is_symbolic_dim(tokens) else tokens
        if config.is_materialized:
            return self._plan_stored(config, inputs, tokens), inputs
        full_rows = has_access(inputs, Access.FULL_ROW)
        slice_count = self.slice_count if full_rows else 1
        # One tile of a quantised kernel would be a dequantised copy of all of it.
        is_float = all(
            jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(inputs.predictions)
        )
        has_few_rows = tokens <= self.max_unblocked_rows * (4 if full_rows else 1)
        if not tokens or (is_float and (has_few_rows or tokens * width <= self.max_unblocked_head)):
            return Plan(config, _CpuOps(slice_count), width), inputs

        min_rows, max_rows, tile = self.block_rows // 4, self.block_rows, self.tile
        if (
            (config.objective and not _is_frozen_online(config, inputs))
            or has_residual
            or full_rows
        ):
            max_rows = min(
                max_rows, max(self.max_saved // (width * len(inputs.predictions)), min_rows)
            )
        has_grads, has_many_sums = config.requires_grad is not None, False
        non_softmax = [x for x in inputs.statistics.values() if x.access is not Access.SOFTMAX]
        if full_rows or has_access(inputs, Access.TOP_K):
            tile = max(tile, self.wide_tile)
        elif has_many_sums := len(non_softmax) > 1 or len(inputs.predictions) > 1:
            tile = min(tile, self.multi_statistic_tile * (2 if has_grads else 1))
        # A tile of full rows needs no slice of the kernel.
        is_narrow = (
            is_float and width * min_rows <= self.wide_tile and (has_grads or not has_many_sums)
        )
        if is_narrow:
            max_rows = min(
                max_rows, max(self.wide_tile // (2 if non_softmax else 1) // width, min_rows)
            )
        rows = min(tokens, split_evenly(tokens, max_rows, 8))
        columns = split_evenly(width, max(tile // max(rows, min_rows), 1), _ALIGNMENT)
        # A smaller last block doubles the compile time. It pays where a mask may leave one of a
        # few blocks nearly empty.
        has_last_block = (
            config.has_mask and min_rows <= rows and tokens < _MAX_BLOCKS_WITH_TAIL * rows
        )
        block_rows = (rows, rows // 4) if has_last_block else (rows,)
        # Full rows outgrow the cache, so their exponentials are better computed twice than stored.
        ops = _CpuOps(
            slice_count, stores_exp=has_access(inputs, Access.STREAMING) and not full_rows
        )
        columns = width if is_narrow else min(width, columns)
        saves_exp = columns < width and _can_save_tile_exp(config, inputs)
        return Plan(config, ops, columns, block_rows, saves_exp), inputs

    def _plan_stored(self, config: Config, inputs: Inputs, tokens: int) -> Plan:
        width, estimates = get_width(inputs), _can_estimate_shift(inputs)
        # Two passes, or a short row, gain from a loop only from the second block on.
        max_unblocked = self.max_unblocked_stored * (1 if estimates and width > _ALIGNMENT else 16)
        if tokens * width <= max_unblocked:
            return Plan(config, _CpuOps(1), width)
        if config.placement.is_auto_partitioned:  # Blocks or slices could move the logits.
            dtype = inputs.predictions[0].project().dtype
            # The ids must be exact in float32, and the logits' dtype must have infinities.
            is_fusible = estimates and _is_one_sum(inputs) and width <= 2**24
            is_fusible &= jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1
            return Plan(config, _FusibleOps(dtype) if is_fusible else _CpuOps(1), width)
        # Adding slices of probabilities, with no exponential, is a loop that LLVM leaves scalar.
        slice_count = 1 if any(x.is_normalized for x in inputs.transforms) else self.slice_count
        # Where several loops read a block, its copy and its exponentials must stay in cache.
        block = self.stored_block // (1 if _is_one_sum(inputs) else 2 * len(get_transforms(inputs)))
        rows = split_evenly(tokens, max(block // width, 1), 1)
        return Plan(config, _CpuOps(slice_count, stores_exp=not estimates), width, (rows,))

    def reduce(self, config: Config, inputs: Inputs) -> Outputs:
        plan, _ = self.make_plan(config, inputs, has_residual=False)
        if config.is_materialized and plan.block_rows and _can_estimate_shift(inputs):
            return Outputs(_reduce_at_estimated_shift(plan, inputs, self.slice_count))
        return super().reduce(config, inputs)

    def reduce_with_grads(self, config: Config, inputs: Inputs) -> Outputs:
        plan, _ = self.make_plan(config, inputs, has_residual=False)
        if not (plan.saves_exp and _is_frozen_online(config, inputs)):
            return super().reduce_with_grads(config, inputs)

        def run_block(block: Inputs, *_: Any) -> tuple[None, Outputs]:
            return None, Outputs(*tile_exp.differentiate_hidden(plan, block))

        axes = config.placement.collective_axes
        return scan_row_blocks(run_block, plan.block_rows, inputs, None, axes)[1]

    def exponentiate_block(self, plan: Plan, block: Inputs) -> tuple[Partials, SavedExp]:
        if plan.saves_exp:
            return tile_exp.exponentiate_block(plan, block)
        return super().exponentiate_block(plan, block)

    def reduce_block(self, plan: Plan, block: Inputs, saves_logits: bool) -> tuple[Partials, Any]:
        if plan.config.is_materialized and (plan.block_rows or isinstance(plan.ops, _FusibleOps)):
            # A loop that gathers a block's rows while it adds their slices is not vectorised, and
            # a cast that the gradient shares is stored.
            block = block._replace(predictions=lax.optimization_barrier(block.predictions))
        return super().reduce_block(plan, block, saves_logits)


def _can_save_tile_exp(config: Config, inputs: Inputs) -> bool:
    is_head = config.objective is not None and not inputs.predictions[0]._is_custom
    return is_head and saved_exp.is_linear_in_exp(config, inputs)


def _is_frozen_online(config: Config, inputs: Inputs) -> bool:
    """Whether `tile_exp.differentiate_hidden` applies."""
    is_frozen = all(layout.per_token for layout in jax.tree.leaves(config.requires_grad))
    return is_frozen and _can_save_tile_exp(config, inputs)


def _can_estimate_shift(inputs: Inputs) -> bool:
    needs_max = any(statistic.needs_max for statistic in inputs.statistics.values())
    return needs_sum(inputs) and not needs_max and saved_exp.has_one_softmax(inputs)


def _is_one_sum(inputs: Inputs) -> bool:
    return not has_access(inputs, Access.STREAMING, Access.TOP_K, Access.FULL_ROW)


def _reduce_at_estimated_shift(plan: Plan, inputs: Inputs, slice_count: int) -> Partials:
    """Reduce stored logits with no pass for their maximum. Rows that overflow are done again."""
    config, ops, width = plan.config, plan.ops, plan.tile_columns
    logits, raw_targets = inputs.predictions[0].project(), None
    if inputs.targets is not None:
        raw_targets = ops.select_target(logits, make_columns(config, inputs, width))
    estimates = estimate_shift(config, inputs, raw_targets)

    def reduce_rows(block: Inputs, indices: Array, _: Any, is_retry: Array) -> Any:
        columns, transform = make_columns(config, block, width), block.transforms[0]

        def find_max_shift() -> Array:
            rows = columns.mask(take_rows(logits, indices).astype(config.dtype), -math.inf)
            return softmax.compute_shift(rows.max(-1), transform, ops)

        shift = lax.cond(is_retry, find_max_shift, lambda: take_rows(estimates, indices))
        rows = block.predictions[0].project()
        rows = rows if _is_one_sum(block) else lax.optimization_barrier(rows)
        partials, _ = reduce_tiles(block, [rows], columns, ops, {MAIN: shift})
        sum_exp = partials.softmaxes[MAIN].nontarget_sum_exp
        if _is_one_sum(block):
            # Read the rows in place. LLVM vectorises this only if each slice is its own gather.
            (size, slices), terms = slice_rows(columns, slice_count), []
            for start, part in slices:
                start_indices = jnp.stack([indices, jnp.full_like(indices, start)], -1)
                raw = lax.gather(logits, start_indices, _ROW_SLICES, (1, size), mode="clip")
                tile = softmax.reduce_tile(raw, part, transform, PortableOps(LOGIT_OPS.exp), shift)
                terms.append(tile.nontarget_exp)
            sum_exp = lax.optimization_barrier(functools.reduce(jnp.add, terms)).sum(-1)
        partials.softmaxes[MAIN] = softmax.SoftmaxPartials(shift, sum_exp, None)
        return is_retry, partials

    @jax.jit  # `eval_shape` and the loop share one trace.
    def reduce_pending(pending: Array, is_retry: Array) -> Partials:
        rows = inputs._replace(mask=pending)
        return scan_row_blocks(reduce_rows, plan.block_rows, rows, is_retry)[1]

    def run_attempt(state: tuple[Array, Array, Partials]) -> tuple[Array, Array, Partials]:
        pending, is_retry, old = state
        new = reduce_pending(pending, is_retry)
        partials = jax.tree.map(lambda x, y: jnp.where(broadcast_rows(pending, x), x, y), new, old)
        is_in_range = partials.softmaxes[MAIN].nontarget_sum_exp < math.exp(MAX_SHIFTED_LOGIT)
        return pending & ~(is_retry | is_in_range), jnp.ones_like(is_retry), partials

    is_retry = jnp.zeros_like(inputs.mask, shape=())
    shapes = reduce_pending.eval_shape(inputs.mask, is_retry)
    initial = jax.tree.map(lambda x: jnp.zeros_like(inputs.mask, x.dtype, x.shape), shapes)
    state = inputs.mask, is_retry, initial
    *_, partials = lax.while_loop(lambda x: x[0].any(), run_attempt, state)

    # Move to a shift near the maximum, where later arithmetic loses the fewest digits.
    shift, sum_exp, _ = partials.softmaxes[MAIN]
    partials.softmaxes[MAIN] = softmax.SoftmaxPartials(shift, sum_exp, raw_targets)
    logit_scale = inputs.transforms[0].apply_scale(jnp.ones_like(shift))
    shift += jnp.floor(jnp.log(jnp.maximum(sum_exp, 1))) / logit_scale
    # Without the barrier, XLA may compute the shift in two loops, and round it differently.
    return rescale_partials(inputs, partials, {MAIN: lax.optimization_barrier(shift)})


@dataclasses.dataclass(frozen=True)
class _FusibleOps(GatherOps):
    """XLA:CPU's vector library fuses terms with their sum, if they contain no `where`."""

    logits_dtype: Any

    def max(self, terms: Array) -> Array:
        # XLA would store a cast that the maximum shares with the sum, so this has its own.
        return lax.optimization_barrier(terms.astype(self.logits_dtype)).astype(terms.dtype).max(-1)

    def zero_target(self, values: Array, columns: Columns) -> Array:
        ids, targets = (jnp.asarray(x, values.dtype) for x in (columns.ids, columns.targets))
        # A constant that the gradient's loop shared would be stored in the shape of the logits.
        ids, ones = lax.optimization_barrier((ids, jnp.ones_like(ids)))
        return values * jnp.minimum(abs(ids - targets), ones)


@dataclasses.dataclass(frozen=True)
class _CpuOps(GatherOps):
    """XLA:CPU runs its elementwise loops on every core, and its reductions on one.

    Adding slices of a row moves most of a sum into the loop that computes its terms.
    """

    slice_count: int
    stores_exp: bool = False  # Whether several loops read the exponentials.

    def exp(self, x: Array) -> Array:  # type: ignore[override]
        return lax.optimization_barrier(LOGIT_OPS.exp(x)) if self.stores_exp else LOGIT_OPS.exp(x)

    def zero_target(self, values: Array, columns: Columns) -> Array:
        values = super().zero_target(values, columns)
        # An unsliced sum stores its terms anyway. This way, `E` is read from them.
        return lax.optimization_barrier(values) if self.slice_count == 1 else values

    def sum(self, terms: Array) -> Array:
        # XLA:CPU is several times slower when it fuses the terms into the reduction.
        return lax.optimization_barrier(self._combine_slices(terms, jnp.add, 0)).sum(-1)

    def max(self, terms: Array) -> Array:
        combined = self._combine_slices(terms, jnp.maximum, -math.inf)
        return (combined if combined is terms else lax.optimization_barrier(combined)).max(-1)

    def _combine_slices(
        self, terms: Array, combine: Callable[..., Array], identity: float
    ) -> Array:
        width = terms.shape[-1]
        size, firsts = get_slice_starts(width, self.slice_count)
        if size == width:
            return terms
        last = terms[..., width - size :]
        if overlap := firsts[-1] + size - width:
            is_new = lax.broadcast_to_rank(lax.iota("int32", size) >= overlap, terms.ndim)
            last = jnp.where(is_new, last, identity)
        return functools.reduce(combine, [*(terms[..., i : i + size] for i in firsts[:-1]), last])
