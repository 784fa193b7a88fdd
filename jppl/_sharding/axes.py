"""What the types say about mesh axes, and sums over them."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jppl._predictions import AxisNames
from jppl._validation.varying import get_varying_axes

Axes = tuple[str, ...]


def get_axis_names(axes: AxisNames | None) -> Axes:
    return () if axes is None else tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def get_mesh(tree: Any) -> Any:
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    current = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in meshes if not mesh.empty), current) if current.empty else current


def use_mesh_of(tree: Any) -> contextlib.AbstractContextManager[Any]:
    """Make the inputs' mesh current, for a caller that has set none."""
    if jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.use_abstract_mesh(get_mesh(tree))
    return contextlib.nullcontext()


def get_explicit_axes(x: Array, axis: int) -> Axes:
    return get_axis_names(jax.typeof(x).sharding.spec[axis])


def is_bound(axis: str) -> bool:
    try:
        lax.axis_size(axis)
    except NameError:
        return False
    return True


def is_tracked(axis: str) -> bool:
    """Whether types say what varies along `axis`: not under `pmap` or `check_vma=False`."""
    return axis in get_varying_axes(lax.axis_index(axis))


def psum[T](tree: T, axes: Iterable[str]) -> T:
    axes = tuple(axes)
    return lax.psum(tree, axes) if axes else tree


def stack_devices[T](tree: T, axes: Axes) -> T:
    """Every device's value, stacked on a new axis 0, and the same on all of them."""
    size, index = math.prod(map(lax.axis_size, axes)), lax.axis_index(axes)

    def fill_slot(x: Array) -> Array:
        slots = jnp.expand_dims(lax.iota("int32", size), range(1, x.ndim + 1))
        return jnp.where(slots == index, x[None], 0)

    return lax.psum(jax.tree.map(fill_slot, tree), axes)


def get_unreduced_axes(tree: Any, axis_name: AxisNames) -> Axes:
    """The named axes, less those along which `tree` is known to be the same already."""
    axes = get_axis_names(axis_name)
    if unbound := [a for a in axes if not is_bound(a)]:
        raise ValueError(
            f"`axis_name` has {unbound[0]!r}, which no enclosing shard_map, pmap or vmap binds. "
            "Under a plain jit, a result is already summed over all devices and hosts."
        )
    return tuple(a for a in axes if a in get_varying_axes(tree) or not is_tracked(a))
