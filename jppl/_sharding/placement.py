"""How a call's arrays are split over a mesh.

An axis is either *outer*, made manual by the caller's `shard_map` or `pmap`, or *inner*, made
manual by jppl around a pass.
"""

import dataclasses
import itertools
import math

import jax
from jax import Array, NamedSharding, P, lax
from jax.sharding import AbstractMesh, AxisType

from jppl._predictions import Layout
from jppl._sharding.axes import Axes, get_axis_names, is_tracked

_PER_TOKEN = Layout(per_token=True)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Placement:
    mesh: AbstractMesh
    inner_axes: Axes
    token_axes: tuple[Axes, ...]  # The inner axes that split each token axis.
    inner_vocab_axes: Axes
    outer_vocab_axes: Axes
    is_auto_partitioned: bool  # Whether the compiler partitions the logits, over Auto axes.

    @property
    def outer_shard_count(self) -> int:
        return math.prod(map(lax.axis_size, self.outer_vocab_axes))

    @property
    def vocab_axes(self) -> Axes:
        return (*self.outer_vocab_axes, *self.inner_vocab_axes)

    @property
    def collective_axes(self) -> Axes:
        """All axes if the vocabulary is split, since each block's merge is then a collective."""
        return self.vocab_axes and (*self.outer_vocab_axes, *self.inner_axes)

    @property
    def split_axes(self) -> Axes:
        """The inner axes that split the logits."""
        return (*itertools.chain(*self.token_axes), *self.inner_vocab_axes)

    def list_pass_meshes(self) -> list[AbstractMesh]:
        """The meshes that may be current in a pass. `vmap` can make two more axes manual."""
        free = [axis for axis in self.mesh.explicit_axes if axis not in self.inner_axes]
        mapped = (axes for count in range(3) for axes in itertools.combinations(free, count))
        manual = ((*self.inner_axes, *axes) for axes in mapped)
        return [self.mesh.update_axis_types(dict.fromkeys(x, AxisType.Manual)) for x in manual if x]

    def get_spec(self, layout: Layout, x: Array) -> P:
        axes = list(self.token_axes) if layout.per_token else []
        axes += [()] * (x.ndim - len(axes))
        if layout.vocab is not None:
            axes[layout.vocab] = self.inner_vocab_axes
        return P(*(each or None for each in axes))

    def reshard(self, x: Array, layout: Layout = _PER_TOKEN) -> Array:
        """Reshard an array over the Explicit axes."""
        if not (explicit := self.mesh.explicit_axes):
            return x
        all_axes = map(get_axis_names, self.get_spec(layout, x))
        spec = P(*(tuple(axis for axis in axes if axis in explicit) or None for axes in all_axes))
        return jax.reshard(x, NamedSharding(jax.sharding.get_abstract_mesh(), spec))

    def check_differentiable(self) -> None:
        if not all(map(is_tracked, self.outer_vocab_axes)):
            raise ValueError(
                f"`vocab_axis` has {self.outer_vocab_axes}, under `pmap`, `vmap` or "
                "`check_vma=False`. There, a gradient taken outside the mapped function is "
                "indistinguishable from one taken inside, and one of them would be scaled by the "
                "number of shards. Use `jax.shard_map` with `check_vma=True`, its default, or "
                "`jit` on a mesh."
            )
