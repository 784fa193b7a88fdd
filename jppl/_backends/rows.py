"""The loop over blocks of scored tokens."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jppl._backends.interface import Inputs
from jppl._predictions import broadcast_rows
from jppl._validation import MAX_ID
from jppl._validation.varying import cast_to_varying, get_varying_axes


def is_loop(block_rows: tuple[int, ...], token_count: Any) -> bool:
    if jax.export.is_symbolic_dim(token_count):
        return bool(block_rows)
    return bool(block_rows) and block_rows[-1] < token_count


def scan_row_blocks[Carry, Result](
    body_fn: Callable[[Inputs, Any, Any, Carry], tuple[Carry, Result]],
    block_rows: tuple[int, ...],
    inputs: Inputs,
    carry: Carry,
    collective_axes: tuple[str, ...] = (),
) -> tuple[Carry, Result]:
    """Fold `body_fn(block, token_indices, start, carry)` over the scored tokens.

    The scored tokens are compacted, and a block holds those from row `start` on. Its results have
    one row for each of its tokens, and are returned in the order of `inputs`.

    Args:
        block_rows: A block size, and optionally a smaller one for the last rows. With no size,
            `inputs` is one block as it is.
        collective_axes: Devices along these run equally many blocks, so that a collective in
            `body_fn` cannot deadlock.
    """
    if not block_rows:
        return body_fn(inputs, slice(None), 0, carry)
    mask, token_count = inputs.mask, inputs.mask.shape[0]
    # Sorting compiles far faster than a cumulative sum and a scatter. Unscored tokens come last.
    rows = lax.iota("int32", token_count)
    order = lax.sort(jnp.where(mask, rows, rows + token_count), is_stable=False)
    padded_order = jnp.pad(order, (0, block_rows[0]), constant_values=MAX_ID)
    lowest_order = lax.pmin(padded_order, collective_axes) if collective_axes else padded_order

    def run_block(size: int, start: Any, carry: Carry) -> tuple[Carry, Result]:
        indices = lax.dynamic_slice_in_dim(padded_order, start, size, allow_negative_indices=False)
        block = inputs.map_arrays(
            lambda layout, x: take_rows(x, indices) if layout.per_token else x
        )
        return body_fn(block._replace(mask=indices < token_count), indices, start, carry)

    def has_row(row: Array) -> Array:
        return lax.dynamic_index_in_dim(lowest_order, row, keepdims=False) < token_count

    if is_loop(block_rows, token_count):
        start = jnp.zeros_like(mask, "int32", ())
        jitted_block = jax.jit(run_block, static_argnums=0)  # `eval_shape` shares its trace.
        _, shapes = jitted_block.eval_shape(block_rows[0], start, carry)
        row_count = token_count + block_rows[0]
        results = jax.tree.map(lambda x: allocate(mask, (row_count, *x.shape[1:]), x.dtype), shapes)
        for size in block_rows:

            def run_iteration(state: Any, size: int = size) -> Any:
                start, carry, results = state
                carry, block = jitted_block(size, start, carry)
                results = jax.tree.map(lambda x, new: update_rows(x, new, start), results, block)
                return start + size, carry, results

            # A full block runs unless smaller ones would cover the remaining rows with less waste.
            start, carry, results = lax.while_loop(
                lambda state, offset=size - block_rows[-1]: has_row(state[0] + offset),  # type: ignore[misc]
                run_iteration,
                (start, carry, results),
            )
    else:
        carry, results = run_block(block_rows[0], 0, carry)
    rank = jnp.zeros_like(mask, "int32")  # The inverse of `order`.
    rank = rank.at[order].set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)
    results = jax.tree.map(
        lambda x: x.at[rank].get(mode="promise_in_bounds", wrap_negative_indices=False), results
    )
    return carry, jax.tree.map(lambda x: jnp.where(broadcast_rows(mask, x), x, 0), results)


def take_rows(x: Array, indices: Array) -> Array:
    return x.at[indices].get(mode="clip", indices_are_sorted=True, wrap_negative_indices=False)


def update_rows(x: Array, rows: Array, start: Any) -> Array:
    if rows.shape == x.shape:
        return rows
    starts = [jnp.asarray(start, "int32")] + [jnp.int32(0)] * (x.ndim - 1)
    return lax.dynamic_update_slice(x, rows, starts, allow_negative_indices=False)


def allocate(like: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """An uninitialised array that varies along the same mesh axes as `like`."""
    mesh = jax.typeof(like).sharding.mesh
    sharding = None if mesh.empty else jax.NamedSharding(mesh, jax.P())
    return cast_to_varying(lax.empty(shape, dtype, out_sharding=sharding), get_varying_axes(like))
