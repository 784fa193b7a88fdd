"""The order in which the clusters of a persistent grid visit the output tiles."""

from jax import Array, lax

from jppl._kernels.config import KernelConfig


class Schedule:
    """Clusters take tiles in turn: down a group of row tiles, and then across the columns."""

    def __init__(self, config: KernelConfig, row_count: Array, n_tile_count: int) -> None:
        self._config, self._n_tile_count = config, n_tile_count
        self._cluster_index = lax.axis_index("clusters")
        self._m_tile_count = lax.div(row_count + config.cluster_rows - 1, config.cluster_rows)
        remaining = self._m_tile_count * n_tile_count - self._cluster_index
        self.tile_count = lax.div(remaining + config.cluster_count - 1, config.cluster_count)

    def get_origin(self, tile_index: Array) -> tuple[Array, Array]:
        """The first row of this block's tile `tile_index`, and the index of its column tile."""
        config = self._config
        group_size = max(config.group_rows // config.cluster_rows, 1)
        index = self._cluster_index + tile_index * config.cluster_count
        first_m = lax.div(index, group_size * self._n_tile_count) * group_size
        m_count = lax.min(self._m_tile_count - first_m, group_size)
        index -= first_m * self._n_tile_count
        m_index = (first_m + lax.rem(index, m_count)) * config.cluster_size
        return (m_index + lax.axis_index("cluster")) * config.block_rows, lax.div(index, m_count)
