"""Moves data into and out of the register layout of the accumulator."""

from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax


def load_vectors(refs: Any, index: Any, broadcast_axis: int) -> Any:
    """Load a slice of each vector, in the layout that broadcasts along an axis of a tile."""
    layout = plgpu.Layout.WGMMA.reduce(broadcast_axis)
    return jax.tree.map(lambda ref: plgpu.load(ref.at[index], layout=layout, optimized=False), refs)


def make_column_indices(shape: tuple[int, ...], start: Array | int) -> Array:
    """`start + column`, for a scalar or per-row `start`.

    It is built from 8 columns, since the compiler hoists a full-width iota and spills it.
    """
    indices = plgpu.broadcasted_iota(jnp.int32, (shape[0], 8), 1, layout=plgpu.Layout.WGMMA)
    indices += lax.broadcast_in_dim(start, indices.shape, [0]) if jnp.ndim(start) else start
    return jnp.concatenate([indices + offset for offset in range(0, shape[1], 8)], 1)


def mask_columns(tile: Array, valid_count: Array) -> Array:
    """Set the columns from `valid_count` on to -inf. A full tile pays only for the branch."""
    return lax.cond(
        valid_count < tile.shape[1],
        lambda x: jnp.where(make_column_indices(x.shape, 0) < valid_count, x, -jnp.inf),
        lambda x: x,
        tile,
    )


def store_rows(
    values: Array, buffers: Any, first_buffer: int, out_ref: Any, rows: Any, column: Any
) -> int:
    """Copy `values` to global memory through a ring of buffers. Returns the next buffer's index."""
    buffer_count, _, chunk_size = buffers.shape
    offsets = range(0, values.shape[1], chunk_size)
    for index, offset in enumerate(offsets, first_buffer):
        buffer = buffers.at[index % buffer_count]
        plgpu.wait_smem_to_gmem(buffer_count - 1, wait_read_only=True)
        buffer[...] = values[:, offset : offset + chunk_size]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, out_ref.at[rows, pl.ds(column + offset, chunk_size)])
    return first_buffer + len(offsets)
