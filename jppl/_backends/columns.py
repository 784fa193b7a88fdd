"""Slices the inputs into tiles of columns, and loops over them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jppl._backends.interface import Config, Inputs, map_grads
from jppl._predictions import Layout
from jppl._stats.tile import Columns

LOGITS_LAYOUT = Layout(per_token=True, vocab=-1)
_VECTOR_SIZE = 8  # The slices of a row start at multiples of this many columns.


def get_width(inputs: Inputs) -> int:
    """The columns that every prediction holds on this device, padding included."""
    return min(prediction.width for prediction in inputs.predictions)


def make_columns(
    config: Config, inputs: Inputs, size: int, start: Any = 0, first: Any = None
) -> Columns:
    """Describe `size` of this device's columns from `start`. Those before `first` are invalid."""
    offset = inputs.column_offset
    limit: Any = config.vocab_size if config.has_padding else None
    if offset is not None:
        start, first = offset + start, None if first is None else offset + first
        limit = limit and jnp.minimum(offset + config.column_count, limit)
    ids = lax.broadcast_to_rank(start + lax.iota("int32", size), inputs.mask.ndim + 1)
    targets = None if inputs.targets is None else inputs.targets[..., None]
    return Columns(ids, targets, config.vocab_size, config.dtype, start, first, limit, inputs.mask)


def get_slice_starts(width: int, max_count: int) -> tuple[int, range]:
    """The size of the slices that cover a row, and their first columns. The last may not fit."""
    size = min(-(-width // (max_count * _VECTOR_SIZE)) * _VECTOR_SIZE, width)
    return size, range(0, width, size)


def slice_rows(columns: Columns, max_count: int) -> tuple[int, list[tuple[int, Columns]]]:
    """Cover a tile with equal slices. Returns their size, and each one's start and `Columns`.

    Ids count from the target, less the slice's start, so that all slices share one array of them.
    """
    width, limit = columns.ids.shape[-1], columns.limit
    if isinstance(limit, int):
        width, limit = min(width, limit), None
    size, firsts = get_slice_starts(width, max_count)
    origins = columns.start if columns.targets is None else columns.start - columns.targets
    ids, slices = origins + lax.broadcast_to_rank(lax.iota("int32", size), columns.ids.ndim), []
    for first in firsts:
        start = min(first, width - size)
        relative = columns._replace(
            ids=ids,
            targets=None if columns.targets is None else -start,
            first=None if first == start else origins + (first - start),
            limit=None if limit is None else origins + (limit - columns.start - start),
        )
        slices.append((start, relative))
    return size, slices


def slice_columns(layout: Layout, x: Array, start: Any, size: int) -> Array:
    if layout.vocab is None or size == x.shape[layout.vocab]:
        return x
    axis = x.ndim + layout.vocab
    return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)


def update_columns(layout: Layout, x: Array | None, start: Any, tile: Array) -> Array:
    if x is None or layout.vocab is None or tile.shape == x.shape:
        return tile
    axis = x.ndim + layout.vocab
    return lax.dynamic_update_slice_in_dim(
        x, tile.astype(x.dtype), start, axis, allow_negative_indices=False
    )


def add_columns(layout: Layout, total: Array | None, tile: Array | None, start: Any = 0) -> Any:
    """The transpose of `slice_columns`. None stands for zeros."""
    if total is None or tile is None:
        return tile if total is None else total
    size = tile.shape[layout.vocab] if layout.vocab else 0
    return update_columns(layout, total, start, slice_columns(layout, total, start, size) + tile)


def scan_column_tiles[Carry, Result](
    body_fn: Callable[[Inputs, Columns, Any, Carry], tuple[Carry, Result]],
    config: Config,
    inputs: Inputs,
    size: int,
    carry: Carry,
) -> tuple[Carry, Result]:
    """`lax.scan` of `body_fn(tile, columns, start, carry)`. One tile's result is not stacked.

    The last tile is moved back to fit, so that nothing is padded. The loop runs in reverse, so
    that what it writes for the overlap is overwritten by the tile that owns those columns.
    """
    width = get_width(inputs)

    def run_tile(carry: Carry, first: Any) -> tuple[Carry, Result]:
        start = jnp.minimum(first, width - size) if width % size else first
        columns = make_columns(config, inputs, size, start, first if width % size else None)
        tile = inputs.map_arrays(lambda layout, x: slice_columns(layout, x, start, size))
        return body_fn(tile, columns, start, carry)

    if size == width:
        return run_tile(carry, 0)
    return lax.scan(run_tile, carry, jnp.arange(0, width, size, "int32"), reverse=True)


def align_columns(config: Config, inputs: Inputs, multiple: int) -> tuple[Config, Inputs]:
    """Pad the columns to a `multiple`, and zero a `Head`'s padding, once for all blocks."""
    width = get_width(inputs)
    is_custom = any(prediction._is_custom for prediction in inputs.predictions)
    zeroes_padding = config.requires_grad is not None and not is_custom

    def align_array(layout: Layout, x: Array) -> Array:
        if layout.vocab is None:
            return x
        axis = x.ndim + layout.vocab
        x = lax.slice_in_dim(x, 0, width, axis=axis)
        if zeroes_padding and config.has_padding:
            columns = make_columns(config, inputs, width)
            is_valid = lax.broadcast_in_dim(columns.ids.ravel() < columns.limit, x.shape, [axis])
            x = jnp.where(is_valid, x, jnp.zeros_like(x))
        return jnp.pad(x, [(0, -width % multiple * (i == axis)) for i in range(x.ndim)])

    inputs = inputs.map_arrays(align_array)
    has_padding = config.has_padding or width % multiple != 0
    config = dataclasses.replace(config, has_padding=has_padding, padding_is_zero=zeroes_padding)
    return config, inputs


def restore_columns(grads: Inputs, inputs: Inputs) -> Inputs:
    """Give each gradient the column count of its array, which a pass may have sliced or padded."""

    def resize(grad: Array, x: Array) -> Array:
        edges = [(0, new - old, 0) for new, old in zip(x.shape, grad.shape, strict=True)]
        return grad if grad.shape == x.shape else lax.pad(grad, jnp.zeros((), grad.dtype), edges)

    return map_grads(resize, grads, inputs)
