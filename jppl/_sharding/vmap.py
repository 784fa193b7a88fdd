"""`vmap` over an axis that an Explicit mesh splits."""

from collections.abc import Callable
from typing import Any

import jax
from jax import P

from jppl._sharding.axes import get_explicit_axes, use_mesh_of
from jppl._validation.varying import cast_to_varying, get_varying_axes


def vmap_per_device[T](fn: Callable[..., T]) -> Callable[..., T]:
    """Make `vmap` over an Explicit-sharded axis a `vmap` on each device, as loops need."""
    batchable = jax.custom_batching.custom_vmap(fn)

    @batchable.def_vmap
    def vmap_rule(_: int, batched: Any, *args: Any) -> tuple[T, Any]:
        flags = jax.tree.leaves(batched)

        def select_by_flag(if_batched: Any, otherwise: Any) -> Any:
            return jax.tree.unflatten(
                jax.tree.structure(args), [if_batched if flag else otherwise for flag in flags]
            )

        mapped = jax.vmap(fn, select_by_flag(0, None))
        first = jax.tree.leaves(args)[flags.index(True)]
        if axes := get_explicit_axes(first, 0):
            mapped = jax.shard_map(
                mapped,
                in_specs=select_by_flag(P(axes), P()),
                out_specs=P(axes),
                axis_names=frozenset(axes),
                check_vma=False,
            )
        with use_mesh_of(args):
            results = cast_to_varying(vmap_per_device(mapped)(*args), get_varying_axes(args))
        return results, jax.tree.map(lambda _: True, results)

    return batchable
