"""The ring of shared-memory stages between the producer warpgroup and the two consumers.

The producer waits on a stage's `empty` barrier, and its copies complete the `full` one. A consumer
waits on `full`, multiplies, and arrives on `empty`. A mistake here hangs the GPU, and the
interpreter does not model all of it: change this protocol only with a GPU at hand.
"""

import dataclasses
from typing import Any

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from jppl._kernels.config import TILE_K, KernelConfig
from jppl._kernels.schedule import Schedule


def make_shared_memory(shape: tuple[int, ...], dtype: Any) -> Any:
    """A buffer whose rows are split into swizzled tiles of 128 bytes."""
    tiling = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def make_scratch(config: KernelConfig, transpose_lhs: bool, transpose_rhs: bool) -> dict[str, Any]:
    """The scratch fields of a `Pipeline`."""
    lhs_shape = (TILE_K, config.block_rows) if transpose_lhs else (config.block_rows, TILE_K)
    rhs_shape = (config.tile_n, TILE_K) if transpose_rhs else (TILE_K, config.tile_n)
    counts: Any = {"num_arrivals": 1 + config.cooperative, "num_barriers": config.stage_count}
    return {
        "lhs_smem": make_shared_memory((config.stage_count, *lhs_shape), jnp.bfloat16),
        "rhs_smem": make_shared_memory((config.stage_count, *rhs_shape), jnp.bfloat16),
        "full": plgpu.Barrier(num_arrivals=2, num_barriers=2 * config.stage_count),
        "empty": plgpu.ClusterBarrier(collective_axes=("cluster",), **counts)
        if config.cluster_size > 1
        else plgpu.Barrier(**counts),
    }


@dataclasses.dataclass(frozen=True)
class Pipeline:
    config: KernelConfig
    transpose_lhs: bool
    transpose_rhs: bool
    k_step_count: Any  # At least 1.
    lhs_smem: Any
    rhs_smem: Any
    full: Any
    empty: Any

    def load_tiles(self, schedule: Schedule, lhs_ref: Any, rhs_ref: Any) -> None:
        """The producer: copy the operands of each of this block's tiles into the ring."""
        config = self.config
        multicast_axis = "cluster" if config.cluster_size > 1 else None

        @pl.loop(0, schedule.tile_count)
        def load_tile(tile_index: Array) -> None:
            first_row, n_index = schedule.get_origin(tile_index)
            rows = pl.ds(first_row, config.block_rows)
            columns = pl.ds(n_index * config.tile_n, config.tile_n)

            @pl.loop(0, self.k_step_count)
            def load_stage(k_index: Array) -> None:
                step = tile_index * self.k_step_count + k_index
                stage, k_slice = lax.rem(step, config.stage_count), pl.ds(k_index * TILE_K, TILE_K)
                pl.when(step >= config.stage_count)(
                    lambda: plgpu.barrier_wait(self.empty.at[stage])
                )
                barrier = self._get_full_barrier(tile_index, stage)
                lhs = lhs_ref.at[(k_slice, rows) if self.transpose_lhs else (rows, k_slice)]
                rhs = rhs_ref.at[(columns, k_slice) if self.transpose_rhs else (k_slice, columns)]
                plgpu.copy_gmem_to_smem(lhs, self.lhs_smem.at[stage], barrier)
                plgpu.copy_gmem_to_smem(
                    rhs, self.rhs_smem.at[stage], barrier, collective_axes=multicast_axis
                )

        # A block must not exit while another block of its cluster can still signal it.
        @pl.loop(0, jnp.minimum(schedule.tile_count * self.k_step_count, config.stage_count))
        def drain_stage(stage: Array) -> None:
            plgpu.barrier_wait(self.empty.at[stage])

    def multiply_tile(self, tile_index: Array, accumulator: Any) -> Array:
        """A consumer: multiply one tile's stages, and return the float32 product."""
        config = self.config
        first_row = lax.axis_index("warpgroup") * config.tile_m
        rows = pl.ds(first_row, config.tile_m) if config.cooperative else slice(None)

        def get_stage(k_index: Array) -> Array:
            return lax.rem(tile_index * self.k_step_count + k_index, config.stage_count)

        @pl.loop(0, self.k_step_count)
        def multiply_stage(k_index: Array) -> None:
            stage = get_stage(k_index)
            plgpu.barrier_wait(self._get_full_barrier(tile_index, stage))
            if self.transpose_lhs:
                lhs = self.lhs_smem.at[stage, :, rows].transpose((1, 0))
            else:
                lhs = self.lhs_smem.at[stage, rows]
            rhs = self.rhs_smem.at[stage]
            plgpu.wgmma(accumulator, lhs, rhs.transpose((1, 0)) if self.transpose_rhs else rhs)
            plgpu.wgmma_wait(1)  # The previous step has finished reading its stage.
            pl.when(k_index > 0)(
                lambda: plgpu.barrier_arrive(self.empty.at[get_stage(k_index - 1)])
            )

        product = accumulator[...]
        plgpu.barrier_arrive(self.empty.at[get_stage(self.k_step_count - 1)])
        return product

    def _get_full_barrier(self, tile_index: Array, stage: Array) -> Any:
        """A waiter must observe every phase, so each ping-pong consumer has its own barriers."""
        if self.config.cooperative:
            return self.full.at[stage]
        return self.full.at[lax.rem(tile_index, 2) * self.config.stage_count + stage]
