"""The three derivative rules, written once above every prediction, statistic and back end.

Every result is finalised from partials at a fixed shift, and no rule differentiates the shift.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values, zero_from_primal

from jppl import _sharding
from jppl._backends import gradients, saved_exp
from jppl._backends.candidates import reads_only_candidates
from jppl._backends.columns import get_width
from jppl._backends.elementary import LOGIT_OPS
from jppl._backends.interface import Config, Inputs, Partials, SavedExp, fill_frozen, map_grads
from jppl._backends.reduction import get_transforms, select_statistics
from jppl._backends.selection import select_reference
from jppl._engine.dispatch import flatten_tokens
from jppl._engine.passes import run_pass
from jppl._engine.values import Values, compute_objective, finalize_statistics
from jppl._predictions import Layout, broadcast_rows
from jppl._sharding.axes import psum
from jppl._stats.statistic import Access
from jppl._stats.user_function import UserFunction
from jppl._validation.varying import cast_to_varying, get_varying_axes


def compute_statistics(config: Config, inputs: Inputs) -> tuple[Values, Array]:
    """Each statistic's value, and each token's error code."""
    inputs = inputs._replace(loss=None)
    inputs = inputs if config.active else lax.stop_gradient(inputs)
    if config.is_materialized:
        return finalize_statistics(inputs, _reduce_materialized(config, inputs))
    return _compute_projected_values(config, inputs)


def has_custom_vjp(inputs: Inputs) -> bool:
    """If so, a gradient is not linear in the cotangent, and cannot be formed before it is known."""
    nodes = jax.tree.leaves(inputs, lambda node: isinstance(node, UserFunction))
    return any(isinstance(node, UserFunction) and node.has_custom_vjp for node in nodes)


def _request_grads(config: Config, inputs: Inputs, perturbed: Inputs, active: Any) -> Config:
    """Request only the gradients that can be nonzero: a frozen kernel then costs no matmul."""
    config.placement.check_differentiable()
    layouts = map_grads(
        lambda _, layout: layout, perturbed, inputs.map_arrays(lambda layout, _: layout)
    )
    empty = jax.tree.map(lambda _: None, layouts)
    used = {key.prediction_index for key in get_transforms(select_statistics(inputs, active))}
    sources = [layouts if i in used else empty for i in range(len(inputs.predictions))]
    requires_grad = Inputs(
        predictions=tuple(x.predictions[i] for i, x in enumerate(sources)),
        statistics={
            i: (layouts if i in active else empty).statistics[i] for i in inputs.statistics
        },
        targets=None,
        mask=None,
        transforms=tuple(x.transforms[i] for i, x in enumerate(sources)),
    )
    # A constant's gradient would be summed over the devices inside a loop, which could deadlock.
    trained = map_grads(lambda _, x: x, requires_grad.statistics, inputs.statistics)
    if any(get_varying_axes(inputs.mask) - get_varying_axes(x) for x in jax.tree.leaves(trained)):
        raise ValueError(
            "Inside `shard_map`, the `fn` of a `Custom` on a `Head` cannot give a gradient to a "
            "value that it closes over. Broadcast the value to the token axes, and pass it as an "
            "argument."
        )
    requested = requires_grad if jax.tree.leaves(requires_grad) else None
    return dataclasses.replace(config, requires_grad=requested, active=tuple(active))


def _drop_zeros(tangents: Any) -> Any:
    return jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, tangents)


# Materialized logits. The tangent is plain JAX, so it transposes to one elementwise operation, and
# can be differentiated again.


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _reduce_materialized(config: Config, inputs: Inputs) -> Partials:
    return run_pass("reduce", config, inputs).partials


@functools.partial(_reduce_materialized.defjvp, symbolic_zeros=True)
def _reduce_materialized_jvp(config: Config, primals: Any, tangents: Any) -> Any:
    placement, (inputs,), (tangents,) = config.placement, primals, _drop_zeros(tangents)
    placement.check_differentiable()
    partials, shape = _reduce_materialized(config, inputs), inputs.mask.shape
    final = lax.stop_gradient(gradients.select_active(config, inputs, partials))
    # XLA:CPU splits a loop between its cores along the first axis, which may be short.
    flattens = len(shape) > 1 and not (
        placement.is_auto_partitioned or any(placement.token_axes[1:])
    )
    ops = gradients.PortableOps(LOGIT_OPS.exp, _sharding.take_from_rows)

    # Without the checkpoint, a `scan` around the call would store float32 exponentials.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def recompute_partials(perturbed: Inputs) -> Partials:
        tile = fill_frozen(perturbed, inputs)._replace(partials=final)
        tile = flatten_tokens(tile) if flattens else tile
        tile_config = dataclasses.replace(config, column_count=get_width(tile))
        raw_logits, columns = select_reference(tile).project(tile_config, tile)
        if flattens:  # This keeps XLA:CPU from moving the token axes back into the loop.
            raw_logits = lax.platform_dependent(
                raw_logits, cpu=lax.optimization_barrier, default=list
            )
        terms = gradients.reduce_at_final_shift(config, tile, raw_logits, columns, ops)
        if flattens:
            terms = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), terms)
        axes = placement.outer_vocab_axes
        return psum(cast_to_varying(terms, frozenset(axes)), axes)

    _, active = jax.jvp(
        recompute_partials, (map_grads(lambda _, x: x, tangents, inputs),), (tangents,)
    )
    tangent = gradients.update_active(zero_from_primal(partials), active)
    return partials, jax.tree.map(
        lambda x, like: cast_to_varying(x, get_varying_axes(like)), tangent, partials
    )


# A scalar loss of projected logits. It knows its tokens' cotangents up to one factor, so the pass
# forms the gradients while it still holds the logits.


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def compute_projected_loss(config: Config, inputs: Inputs) -> tuple[Array, Partials]:
    partials = run_pass("reduce", config, inputs).partials
    return compute_objective(config, inputs, partials).sum(), partials


@functools.partial(compute_projected_loss.defjvp, symbolic_zeros=True)
def _compute_projected_loss_jvp(config: Config, primals: Any, tangents: Any) -> Any:
    (inputs,), (tangents,) = primals, _drop_zeros(tangents)
    config = _request_grads(config, inputs, tangents, config.active)
    if config.requires_grad is None:
        partials, grads, _ = run_pass("reduce", config, inputs)
    else:
        config = dataclasses.replace(config, objective=compute_objective)
        partials, grads, _ = run_pass("reduce_with_grads", config, inputs)
    direct = tangents._replace(predictions=None)  # These also reach the loss outside the pass.
    loss, tangent = jax.jvp(
        lambda perturbed: compute_objective(config, fill_frozen(perturbed, inputs), partials).sum(),
        (map_grads(lambda _, x: x, direct, inputs),),
        (direct,),
    )

    def compute_inner_product(grad: Array, layout: Layout, direction: Array) -> Array:
        direction = direction.astype(grad.dtype)
        if layout.per_token:
            direction = jnp.where(broadcast_rows(inputs.mask, direction), direction, 0)
        return psum((grad * direction).sum(), config.placement.outer_vocab_axes)

    products = map_grads(compute_inner_product, grads, config.requires_grad, tangents)
    return (loss, partials), (sum(jax.tree.leaves(products), tangent), zero_from_primal(partials))


# Per-token values of projected logits, under any cotangent. With a frozen kernel, the forward pass
# forms each token's gradient of one statistic: two matmuls. Otherwise it saves `E` if that fits,
# for three, or the backward pass projects the logits again, for four.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _compute_projected_values(config: Config, inputs: Inputs) -> tuple[Values, Array]:
    return finalize_statistics(inputs, run_pass("reduce", config, inputs).partials)


def _run_forward(config: Config, wrapped: Any) -> Any:
    inputs = custom_vjp_primal_tree_values(wrapped)
    perturbed = jax.tree.map(lambda x: x.perturbed or None, wrapped)
    config = _request_grads(config, inputs, perturbed, config.active)
    if _can_precompute_token_grads(config, inputs):
        config = dataclasses.replace(config, objective=_get_active_value)
        outputs = run_pass("reduce_with_grads", config, inputs)
    else:
        saves_exp = _saves_exp(config, inputs)
        outputs = run_pass("reduce_and_save" if saves_exp else "reduce", config, inputs)
    # Under a cached `jit`, JAX pairs the residuals with the tree of whichever trace came last. So
    # the tree never varies, and the shapes of empty arrays record what was perturbed.
    markers = jax.tree.map(lambda x: jnp.zeros((0, int(x.perturbed))), wrapped)
    saved = outputs.saved or SavedExp(jnp.zeros(0), jnp.zeros(0))
    residuals = inputs, outputs.partials, markers, fill_frozen(outputs.grads, markers), saved
    return finalize_statistics(inputs, outputs.partials), residuals


def _run_backward(config: Config, residuals: Any, cotangents: Any) -> tuple[Inputs]:
    inputs, partials, markers, token_grads, saved = residuals
    perturbed = jax.tree.map(lambda marker: marker.shape[-1] or None, markers)
    cotangents = {i: cotangents[0][i] for i in config.active}
    cotangents = {i: x for i, x in cotangents.items() if not isinstance(x, SymbolicZero)}
    forward_config = _request_grads(config, inputs, perturbed, config.active)
    config = _request_grads(config, inputs, perturbed, cotangents)

    def finalize_active(active: Partials, direct: Inputs) -> Values:
        values, _ = finalize_statistics(
            fill_frozen(direct, inputs), gradients.update_active(partials, active)
        )
        return {i: values[i] for i in cotangents}

    active = gradients.select_active(config, inputs, partials)
    # These arrays also reach the values directly, outside the pass.
    direct = map_grads(lambda _, x: x, perturbed._replace(predictions=None), inputs)
    cotangent, direct_grads = jax.vjp(finalize_active, active, direct)[1](cotangents)
    direct_grads = direct_grads._replace(
        predictions=jax.tree.map(lambda _: None, inputs.predictions)
    )
    if config.requires_grad is None:
        return (direct_grads,)
    if _can_precompute_token_grads(forward_config, inputs):
        factor = jnp.where(inputs.mask, cotangents[config.active[0]], 0)
        grads = map_grads(
            lambda _, x: x * broadcast_rows(factor, x), config.requires_grad, token_grads
        )
    else:
        saved = saved if _saves_exp(forward_config, inputs) else None
        backward_inputs = inputs._replace(partials=active, cotangent=cotangent, saved=saved)
        grads = run_pass("compute_grads", config, backward_inputs).grads

    def add_direct(grad: Array, x: Array, direct: Array | None) -> Array:
        grad = psum(grad, sorted(get_varying_axes(grad) - get_varying_axes(x))).astype(x.dtype)
        return grad if direct is None else grad + direct

    return (fill_frozen(map_grads(add_direct, grads, inputs, direct_grads), direct_grads),)


_compute_projected_values.defvjp(_run_forward, _run_backward, symbolic_zeros=True)


def _get_active_value(config: Config, inputs: Inputs, partials: Partials) -> Array:
    return finalize_statistics(inputs, partials)[0][config.active[0]]


def _can_precompute_token_grads(config: Config, inputs: Inputs) -> bool:
    is_scalar = [inputs.statistics[i].access is not Access.GATHER for i in config.active] == [True]
    is_per_token = {layout.per_token for layout in jax.tree.leaves(config.requires_grad)} == {True}
    return is_scalar and is_per_token and not has_custom_vjp(inputs)


def _saves_exp(config: Config, inputs: Inputs) -> bool:
    if config.requires_grad is None or reads_only_candidates(inputs):
        return False
    placement, size = config.placement, inputs.mask.size * get_width(inputs)
    if jax.export.is_symbolic_dim(size) or not size:
        return False
    device_count = math.prod(placement.mesh.shape[axis] for axis in placement.split_axes)
    byte_count = size // device_count * inputs.predictions[0].cotangent_dtype.itemsize
    return byte_count <= saved_exp.MAX_SAVED_BYTES and saved_exp.can_use_saved_exp(config, inputs)
