"""The chain rule of every backward pass: loss to partials, partials to logits, logits to arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jppl._backends.interface import (
    Config,
    Inputs,
    Partials,
    fill_frozen,
    make_empty_grads,
    map_grads,
)
from jppl._backends.reduction import get_transforms, merge_partials, reduce_tiles, select_statistics
from jppl._predictions import Layout, Prediction
from jppl._stats.tile import Columns, Ops
from jppl._stats.user_function import fill_unscored


@dataclasses.dataclass
class PortableOps(Ops):
    """A back end's `exp`, with the portable reductions: they transpose to one elementwise pass."""

    exp: Callable[[Array], Array]  # type: ignore[assignment]
    take: Callable[[Array, Array], Array] = Ops().take  # type: ignore[assignment]


def select_active(config: Config, inputs: Inputs, partials: Partials) -> Partials:
    """The partials of the active statistics, and of the distributions that they read."""
    keys = get_transforms(select_statistics(inputs, config.active))
    softmaxes = {key: partials.softmaxes[key] for key in keys}
    return Partials(softmaxes, {i: partials.statistics[i] for i in config.active})


def update_active(partials: Partials, active: Partials) -> Partials:
    return Partials(partials.softmaxes | active.softmaxes, partials.statistics | active.statistics)


def attach_cotangent(config: Config, inputs: Inputs, partials: Partials) -> Inputs:
    """Differentiate the objective by the partials of the whole vocabulary.

    At their common shift the shards' partials add, so each shard has that same cotangent.
    """
    if axes := config.placement.vocab_axes:
        partials = merge_partials(inputs, lax.all_gather(partials, axes))

    def sum_objective(active: Partials) -> Array:
        assert config.objective is not None
        return config.objective(config, inputs, update_active(partials, active)).sum()

    active = select_active(config, inputs, partials)
    return inputs._replace(partials=active, cotangent=jax.grad(sum_objective)(active))


def reduce_at_final_shift(
    config: Config, inputs: Inputs, raw_logits: Sequence[Array], columns: Columns, ops: Ops
) -> Partials:
    """A tile's additive part of `inputs.partials`. Its derivative is that of the whole pass."""
    shifts = {key: lax.stop_gradient(x.shift) for key, x in inputs.partials.softmaxes.items()}
    raw_logits = [x.astype(config.dtype) for x in raw_logits]  # Cotangents add in this dtype.
    inputs, columns = select_statistics(inputs, config.active), columns._replace(masks_tokens=True)
    return reduce_tiles(inputs, raw_logits, columns, ops, shifts)[0]


def grad_from_logits(
    config: Config, inputs: Inputs, raw_logits: Sequence[Array], columns: Columns, ops: Ops
) -> tuple[list[Array], Inputs]:
    """The gradients of a tile's raw logits, and of the arrays that are outside the predictions."""

    def recompute_partials(raw_logits: list[Array], others: Inputs) -> Partials:
        tile = fill_frozen(others, inputs)
        return reduce_at_final_shift(config, tile, raw_logits, columns, PortableOps(ops.exp))

    layouts = config.requires_grad._replace(predictions=make_empty_grads(config).predictions)
    others = map_grads(lambda _, x: x, layouts, inputs)
    raw_logits = [x.astype(config.dtype) for x in raw_logits]
    logit_grads, grads = jax.vjp(recompute_partials, raw_logits, others)[1](inputs.cotangent)
    return logit_grads, jax.tree.map(lambda x: x.astype(config.dtype), grads)


def pull_back(
    config: Config,
    inputs: Inputs,
    columns: Columns,
    logit_grads: Sequence[Array],
    other_grads: Inputs,
    accumulates: bool = False,
) -> Inputs:
    """`other_grads`, with the predictions' gradients from those of their raw logits."""
    results = []
    for index, layouts in enumerate(config.requires_grad.predictions):
        if not jax.tree.leaves(layouts):
            results.append(layouts)
            continue
        prediction = fill_padding(config, inputs.predictions[index], columns)
        cotangent = logit_grads[index].astype(prediction.cotangent_dtype)
        if not prediction._is_materialized:
            # Without the barrier, a bias's gradient would make XLA store a float32 copy too.
            cotangent = lax.optimization_barrier(cotangent)
        by_name = prediction.pull_back(cotangent, None, accumulates)
        grads = {
            name: by_name[name].astype(config.dtype)
            if name in by_name
            else jnp.zeros_like(getattr(prediction, name), config.dtype)
            for name in prediction.arrays()
            if getattr(layouts, name) is not None
        }
        if prediction._is_custom:  # With no valid logit, `fill_padding` had nothing to copy.
            has_logits = inputs.mask.any() & (
                columns.limit is None or columns.start < columns.limit
            )
            grads = {name: jnp.where(has_logits, x, 0) for name, x in grads.items()}
        results.append(layouts._replace(**grads))
    return other_grads._replace(predictions=tuple(results))


def fill_padding(config: Config, prediction: Prediction, columns: Columns) -> Prediction:
    """Replace unscored rows and padding columns, whose NaN a matmul would spread as `0 * NaN`.

    A custom `project` may have no derivative at 0, so it gets copies of a valid row or column.
    """

    def fill(x: Array, is_valid: Any, axis: int) -> Array:
        if prediction._is_custom:
            return jnp.moveaxis(fill_unscored(is_valid, jnp.moveaxis(x, axis, 0)), 0, axis)
        return jnp.where(lax.broadcast_in_dim(is_valid, x.shape, [axis]), x, jnp.zeros_like(x))

    def fill_array(layout: Layout, x: Array) -> Array:
        if layout.per_token:
            x = fill(x, columns.token_mask, 0)
        if layout.vocab and config.has_padding and not config.padding_is_zero:
            x = fill(x, columns.ids.ravel() < columns.limit, x.ndim + layout.vocab)
        return x

    if prediction._is_materialized:
        return prediction
    return prediction._replace(**{name: fill_array(*x) for name, x in prediction.arrays().items()})
