"""`run_matmul`, which assembles the schedule, the pipeline and the epilogue into one kernel."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from jppl._kernels import registers
from jppl._kernels.config import TILE_K, WGMMA_ROWS, KernelConfig
from jppl._kernels.pipeline import Pipeline, make_scratch, make_shared_memory
from jppl._kernels.schedule import Schedule

# (float32 tile, column index minus the row's origin, row operands, column operands)
#     -> (a pytree of row reductions, a tile to store or None)
Epilogue = Callable[[Array, Array, Any, Any], tuple[Any, Array | None]]

_PRODUCER = 2  # The index of its warpgroup.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240


def run_matmul(
    lhs: Array,
    rhs: Array,
    epilogue: Epilogue,
    config: KernelConfig,
    *,
    transpose_lhs: bool = False,
    transpose_rhs: bool = False,
    row_operands: Any = None,
    column_operands: Any = None,
    column_origins: Array | None = None,
    row_count: Array | None = None,
    contraction_count: Array | None = None,
    column_count: Array | int | None = None,
) -> tuple[Any, Array | None]:
    """Apply `epilogue` to each tile of the bfloat16 product `lhs @ rhs`, of shape `(M, N)`.

    Every side must be a multiple of 64.

    Args:
        row_operands, column_operands: Pytrees of vectors of length M and N.
        column_origins: `(M,)` integers, from which each row's column indices count.
        row_count: Row tiles from this row on are not computed, and their results are uninitialised.
        contraction_count: A positive length, rounded up to 64, at which the sum stops.
        column_count: The epilogue receives -inf from this column on.

    Returns:
        The row reductions, each `(column tiles, M)`, and the stored `(M, N)` matrix or None.
    """
    size_m, size_k = lhs.shape[::-1] if transpose_lhs else lhs.shape
    size_n, tile_n = rhs.shape[0 if transpose_rhs else 1], config.tile_n
    assert size_m % TILE_K == size_k % TILE_K == size_n % TILE_K == 0
    n_tile_count, padded_m = pl.cdiv(size_n, tile_n), size_m + -size_m % config.cluster_rows
    # TMA clips a matrix's tiles at its edge, but vectors are accessed directly.
    row_vectors = _pad_vectors((row_operands, column_origins), padded_m)
    column_vectors = _pad_vectors(column_operands, n_tile_count * tile_n)
    column_count = size_n if column_count is None else column_count
    masks_columns = not isinstance(column_count, int) or column_count < n_tile_count * tile_n

    struct = jax.ShapeDtypeStruct
    reduction_types, stored_type = jax.eval_shape(
        epilogue,
        struct((WGMMA_ROWS, tile_n), jnp.float32),
        struct((WGMMA_ROWS, tile_n), jnp.int32),
        jax.tree.map(lambda x: struct((WGMMA_ROWS,), x.dtype), row_operands),
        jax.tree.map(lambda x: struct((tile_n,), x.dtype), column_operands),
    )
    masks_columns &= bool(jax.tree.leaves(reduction_types))
    out_types, out_tree = jax.tree.flatten(
        (
            jax.tree.map(lambda x: struct((n_tile_count, padded_m), x.dtype), reduction_types),
            stored_type and struct((size_m, size_n), stored_type.dtype),
        )
    )
    counts = [size_m if row_count is None else row_count, column_count]
    counts.append(size_k if contraction_count is None else contraction_count)
    operands, in_tree = jax.tree.flatten(
        (jnp.array(counts, jnp.int32), lhs, rhs, row_vectors, column_vectors)
    )

    def run_block(*refs: Any, store_buffers: Any = None, **scratch: Any) -> None:
        in_refs, out_refs = refs[: len(operands)], refs[len(operands) :]
        counts_ref, lhs_ref, rhs_ref, row_refs, column_refs = jax.tree.unflatten(in_tree, in_refs)
        reduction_refs, stored_ref = jax.tree.unflatten(out_tree, out_refs)
        warpgroup = lax.axis_index("warpgroup")
        k_step_count: Any = size_k // TILE_K
        if contraction_count is not None:
            k_step_count = lax.div(counts_ref[2] + TILE_K - 1, TILE_K)
        schedule = Schedule(config, counts_ref[0], n_tile_count)
        pipeline = Pipeline(config, transpose_lhs, transpose_rhs, k_step_count, **scratch)
        column_limit = column_count if isinstance(column_count, int) else counts_ref[1]

        def compute_tile(tile_index: Array) -> None:
            first_row, n_index = schedule.get_origin(tile_index)
            first_row += warpgroup * config.tile_m if config.cooperative else 0
            first_column, offsets = n_index * tile_n, range(0, config.tile_m, WGMMA_ROWS)
            row_slices = [pl.ds(first_row + offset, WGMMA_ROWS) for offset in offsets]
            # These loads are issued before the matmul, which hides their latency.
            row_values = [registers.load_vectors(row_refs, rows, 1) for rows in row_slices]
            tile = pl.run_scoped(
                functools.partial(pipeline.multiply_tile, tile_index),
                plgpu.ACC((config.tile_m, tile_n), jnp.float32),
            )
            if masks_columns:
                tile = registers.mask_columns(tile, column_limit - first_column)
            buffer_index = 0
            for offset, rows, (values, origins) in zip(
                offsets, row_slices, row_values, strict=True
            ):
                part = tile[offset : offset + WGMMA_ROWS]
                start = first_column if origins is None else first_column - origins
                indices = registers.make_column_indices(part.shape, start)
                columns = registers.load_vectors(column_refs, pl.ds(first_column, tile_n), 0)
                reductions, stored = epilogue(part, indices, values, columns)
                if stored is not None:
                    buffers = store_buffers.at[warpgroup]
                    buffer_index = registers.store_rows(
                        stored, buffers, buffer_index, stored_ref, rows, first_column
                    )
                for ref, x in zip(*map(jax.tree.leaves, (reduction_refs, reductions)), strict=True):
                    ref[n_index, rows] = x
            assert buffer_index % config.store_buffer_count == 0  # Each tile starts the ring anew.

        def run_consumer() -> None:
            plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            if config.cooperative:
                pl.loop(0, schedule.tile_count)(compute_tile)
            else:
                own_count = lax.div(schedule.tile_count - warpgroup + 1, 2)
                pl.loop(0, own_count)(lambda index: compute_tile(2 * index + warpgroup))
            if stored_ref is not None:
                plgpu.wait_smem_to_gmem(0)

        def run_producer() -> None:
            plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            pipeline.load_tiles(schedule, lhs_ref, rhs_ref)

        lax.cond(warpgroup == _PRODUCER, run_producer, run_consumer)

    scratch_types = make_scratch(config, transpose_lhs, transpose_rhs)
    if stored_type is not None:
        shape = (2, config.store_buffer_count, WGMMA_ROWS, 128 // stored_type.dtype.itemsize)
        scratch_types["store_buffers"] = make_shared_memory(shape, stored_type.dtype)
    outputs = plgpu.kernel(
        run_block,
        out_type=out_types,
        scratch_types=scratch_types,
        grid=(config.cluster_count,),
        grid_names=("clusters",),
        cluster=(config.cluster_size,),
        cluster_names=("cluster",),
        num_threads=3,
        thread_name="warpgroup",
        # `approx_math` makes `exp` one instruction. It also makes `tanh` too coarse to use.
        compiler_params=plgpu.CompilerParams(
            approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
        interpret=config.interpret,
    )(*operands)
    reductions, stored = jax.tree.unflatten(out_tree, outputs)
    return jax.tree.map(lambda x: x[:, :size_m], reductions), stored


def _pad_vectors(vectors: Any, length: int) -> Any:
    return jax.tree.map(lambda x: jnp.pad(x, (0, length - len(x))), vectors)
