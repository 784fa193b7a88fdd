"""Wraps a back end's pass for `vmap`, for the mesh, and for second derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from jppl._backends import selection
from jppl._backends.columns import get_width
from jppl._backends.interface import Config, Inputs, Outputs, map_grads
from jppl._backends.reduction import merge_partials
from jppl._engine.dispatch import PassName, dispatch_pass, run_backend
from jppl._predictions import Layout
from jppl._sharding import Placement, stack_devices, use_mesh_of
from jppl._sharding.axes import Axes, get_axis_names, get_explicit_axes, psum
from jppl._sharding.vmap import vmap_per_device
from jppl._stats.user_function import UserFunction
from jppl._validation.varying import cast_to_varying, get_varying_axes

Pass = Callable[[Inputs], Outputs]


def run_pass(name: PassName, config: Config, inputs: Inputs) -> Outputs:
    """Run a pass on every device. Gradients are summed over the inner axes only."""
    local_pass = _define_vmap(functools.partial(dispatch_pass, name, config), name, config)
    mesh_pass: Any = functools.partial(_run_on_mesh, local_pass, name, config)
    mesh_pass = jax.custom_jvp(
        vmap_per_device(mesh_pass) if config.placement.mesh.explicit_axes else mesh_pass
    )

    @mesh_pass.defjvp
    def differentiate_pass(primals: Any, tangents: Any) -> Any:
        """Only a second derivative comes here. JAX cannot transpose the other back ends' loops."""
        if selection.requires_kernel(*primals):
            raise ValueError("`implementation` is 'mosaic_gpu', which has no second derivatives.")
        reference = functools.partial(
            run_backend, selection.select_reference(*primals), name, config
        )
        outputs, tangents = jax.jvp(
            functools.partial(_run_on_mesh, reference, name, config), primals, tangents
        )
        return _batch_like_pass(outputs, primals), tangents

    outputs = mesh_pass(inputs)
    if outputs.partials and (axes := config.placement.outer_vocab_axes):
        partials = merge_partials(inputs, stack_devices(outputs.partials, axes))
        return outputs._replace(partials=partials)
    return outputs


def _define_vmap(local_pass: Pass, name: PassName, config: Config) -> Pass:
    """Make `vmap` of a pass one call with one more token axis, or else a loop over the batch.

    JAX's own rule would multiply every block by the batch size, and run each loop for as long as
    its longest member.
    """
    batchable = jax.custom_batching.custom_vmap(local_pass)

    @batchable.def_vmap
    def vmap_rule(size: int, in_batched: Any, inputs: Inputs) -> tuple[Outputs, Any]:
        layouts = inputs.map_arrays(lambda layout, _: layout)
        is_batched = jax.tree.unflatten(jax.tree.structure(inputs), jax.tree.leaves(in_batched))
        fits = jax.tree.map(
            lambda layout, batched: layout.per_token or not batched, layouts, is_batched
        )
        # Broadcasting a prediction that the members share would copy its logits.
        owned = jax.tree.map(
            lambda layout, x: x or not layout.per_token, layouts.predictions, is_batched.predictions
        )
        layouts_of_grads = config.requires_grad if name.endswith("grads") else None
        per_token_grads = [layout.per_token for layout in jax.tree.leaves(layouts_of_grads)]
        if name != "reduce_and_save" and all(jax.tree.leaves((fits, owned, per_token_grads))):
            outputs = batchable(
                jax.tree.map(
                    lambda layout, batched, x: (
                        jnp.broadcast_to(x, (size, *x.shape))
                        if layout.per_token and not batched
                        else x
                    ),
                    layouts,
                    is_batched,
                    inputs,
                )
            )
        else:
            outputs = lax.map(
                lambda i: batchable(
                    jax.tree.map(lambda batched, x: x[i] if batched else x, is_batched, inputs)
                ),
                jnp.arange(size),
            )
        return outputs, jax.tree.map(lambda _: True, outputs)

    return batchable


@jax.custom_jvp
def _batch_like_pass(outputs: Any, arguments: Any) -> Any:
    """If `vmap` batches any argument, batch all outputs on axis 0, as `_define_vmap` does.

    JAX assumes that the rule of a `custom_jvp` is batched like its function.
    """
    return vmap_per_device(lambda outputs, _: outputs)(outputs, arguments)


_batch_like_pass.defjvp(lambda primals, tangents: (_batch_like_pass(*primals), tangents[0]))


def _run_on_mesh(local_pass: Pass, name: PassName, config: Config, inputs: Inputs) -> Outputs:
    with use_mesh_of(inputs):
        # A loop's carry must keep its type. A traced function's constants must keep theirs.
        axes = get_varying_axes(inputs)
        inputs = jax.tree.map(
            lambda x: x if isinstance(x, UserFunction) else cast_to_varying(x, axes),
            inputs,
            is_leaf=lambda x: isinstance(x, UserFunction),
        )
        if config.placement.inner_axes:
            return cast_to_varying(_run_in_shard_map(local_pass, name, config, inputs), axes)
        return cast_to_varying(local_pass(inputs), axes)


def _run_in_shard_map(local_pass: Pass, name: PassName, config: Config, inputs: Inputs) -> Outputs:
    placement = config.placement

    def run_on_device(local: Inputs) -> Outputs:
        if axes := placement.inner_vocab_axes:
            offset = lax.axis_index(axes) * get_width(local)
            outer_offset = local.column_offset
            local = local._replace(
                column_offset=offset if outer_offset is None else outer_offset + offset
            )
        partials, grads, saved = local_pass(local)
        if partials and axes:
            partials = merge_partials(local, stack_devices(partials, axes))
        return Outputs(partials, map_grads(sum_grad, grads, config.requires_grad, inputs), saved)

    def sum_grad(grad: Array, layout: Layout, x: Array) -> Array:
        _, scattered, summed = _plan_grad_sum(placement, layout, x)
        for dimension, axes in scattered.items():
            grad = lax.psum_scatter(grad, axes, scatter_dimension=dimension, tiled=True)
        return psum(grad, summed)

    # Each device's `SavedExp` is its own, so they are concatenated along the rows.
    saved_spec, arrays = P(placement.inner_axes), inputs._replace(saved=None)
    in_specs = arrays.map_arrays(placement.get_spec)._replace(saved=saved_spec)
    grad_specs = map_grads(
        lambda *x: _plan_grad_sum(placement, *x)[0], config.requires_grad, inputs
    )
    arrays = arrays.map_arrays(
        lambda layout, x: placement.reshard(x, layout)
    )  # Gathers an FSDP kernel.
    outputs = jax.shard_map(
        run_on_device,
        in_specs=(in_specs,),
        out_specs=Outputs(
            P(*(axes or None for axes in placement.token_axes)),
            grad_specs if name.endswith("grads") else None,
            saved_spec,
        ),
        axis_names=frozenset(placement.inner_axes),
        check_vma=False,  # The derivative rules are outside, so this needs no tracking.
    )(arrays._replace(saved=inputs.saved))
    if not placement.mesh.explicit_axes:
        return outputs
    grads = map_grads(lambda y, x: jax.reshard(y, jax.typeof(x).sharding), outputs.grads, inputs)
    return outputs._replace(grads=grads)


def _plan_grad_sum(
    placement: Placement, layout: Layout, x: Array
) -> tuple[P, dict[int, Axes], Axes]:
    """How the devices' gradients of `x` add up.

    Returns the sum's spec, the axes to scatter each dimension over, and the axes to sum over.
    An axis that splits `x` itself, as in FSDP, is scattered, at half the cost of a sum.
    """
    spec = [get_axis_names(axes) for axes in placement.get_spec(layout, x)]
    summed = [axis for axis in placement.split_axes if not any(axis in axes for axes in spec)]
    scattered = {}
    for dimension, axes in enumerate(spec):
        original = get_explicit_axes(x, dimension)
        gathered = original[len(axes) :]
        if gathered and original[: len(axes)] == axes and set(gathered) <= set(summed):
            scattered[dimension], spec[dimension] = gathered, original
            summed = [axis for axis in summed if axis not in gathered]
    return P(*(axes or None for axes in spec)), scattered, tuple(summed)
