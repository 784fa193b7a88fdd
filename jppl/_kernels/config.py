"""The matmul's tunable sizes."""

import dataclasses
from typing import Any

TILE_K = 64  # 128 bytes of bfloat16, which is the widest swizzle.
WGMMA_ROWS = 64


@dataclasses.dataclass(frozen=True)
class KernelConfig:
    tile_m: int = 128  # For each consumer warpgroup.
    tile_n: int = 192
    stage_count: int = 4
    # Whether the two consumers each take half of one tile's rows. Otherwise they take alternate
    # tiles (ping-pong), so that the epilogue of one overlaps the matmul of the other.
    cooperative: bool = False
    cluster_size: int = 2  # Blocks of a cluster take adjacent row tiles, and share the rhs tile.
    group_rows: int = 2048  # Rows that traverse all columns together, to stay in the L2 cache.
    store_buffer_count: int = 2
    sm_count: int = 132
    interpret: Any = None  # Pallas's `InterpretGPUParams`, to run on a CPU.

    @property
    def block_rows(self) -> int:
        return self.tile_m * (2 if self.cooperative else 1)

    @property
    def cluster_rows(self) -> int:
        return self.block_rows * self.cluster_size

    @property
    def cluster_count(self) -> int:
        return self.sm_count // self.cluster_size
