"""Keeps a sum over the hosts usable beside any mesh.

Such a sum spans every device, which is how it is known not to need summing again. JAX does not
mix arrays whose devices are in different orders, so it is moved to each mesh that it meets.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import NamedSharding, P
from jax.experimental import multihost_utils
from jax.sharding import Mesh

T = TypeVar("T")

_AXIS = "jppl_every_device"


def gather_and_sum[T](tree: T, sum_stacked: Callable[[T], T]) -> T:
    """The sum of every process's `tree`, on the current mesh if that spans the processes."""
    mesh = jax.sharding.get_mesh()
    if mesh.empty or not mesh.is_multi_process:
        mesh = Mesh(np.array(jax.devices()), (_AXIS,))
    with jax.set_mesh(None):
        return _copy_to_mesh(
            mesh, sum_stacked(multihost_utils.process_allgather(jax.device_get(tree)))
        )


def apply_across_meshes[T](fn: Callable[..., T], *trees: Any) -> T:
    """`fn(*trees)`, whose result still spans the processes if one of them is a sum over hosts."""
    if not any(map(_is_sum_over_hosts, trees)):
        return fn(*trees)
    meshes = [_get_mesh(tree) for tree in trees if not _is_sum_over_hosts(tree)]
    with jax.set_mesh(None):
        for mesh in meshes:
            if mesh is not None and mesh.is_multi_process:
                return fn(*(_copy_to_mesh(mesh, x) if _is_sum_over_hosts(x) else x for x in trees))
        return fn(*trees)


def move_to_current_mesh[T](tree: T) -> T:
    """`tree`, or if it is a sum over hosts and a mesh is set, its copy there."""
    if _is_sum_over_hosts(tree) and not (mesh := jax.sharding.get_mesh()).empty:
        return _copy_to_mesh(mesh, tree)
    return tree


def _is_sum_over_hosts(tree: Any) -> bool:
    return jax.process_count() > 1 and _AXIS in getattr(_get_mesh(tree), "axis_names", ())


def _get_mesh(tree: Any) -> Mesh | None:
    leaf = jax.tree.leaves(tree)[0]
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    return getattr(sharding, "mesh", None)


def _copy_to_mesh[T](mesh: Mesh, tree: T) -> T:
    replicated = NamedSharding(mesh, P())
    values = jax.device_get(tree)
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(replicated, x), values)
