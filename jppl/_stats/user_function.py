"""A user's function of one token, traced so that it can pass through `jit` and derivative rules.

As a Python function it would go stale in `jit`'s cache when a value that it reads changes, and a
derivative rule, which runs later, could not reach the tracers that it closes over.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jppl._predictions import broadcast_rows
from jppl._predictions.pytree import STATIC, Pytree
from jppl._stats.program import Program
from jppl._validation import MAX_ID
from jppl._validation.varying import cast_to_varying, get_varying_axes

# The manual mesh axes, and those along which the arguments vary. A trace is valid for one pair.
Context = tuple[frozenset[str], frozenset[str]]


def get_context(arguments: Any) -> Context:
    return frozenset(jax.sharding.get_abstract_mesh().manual_axes), get_varying_axes(arguments)


@dataclasses.dataclass(frozen=True, eq=False)
class UserFunction(Pytree):
    runs_in_pass: bool = dataclasses.field(metadata=STATIC)  # Whether a back end may call it.
    contexts: tuple[Context, ...] = dataclasses.field(metadata=STATIC)
    programs: tuple[Program, ...] = dataclasses.field(metadata=STATIC)  # One for each context.
    constants: tuple[list[Array], ...]  # What it closes over, likewise.

    @property
    def has_custom_vjp(self) -> bool:
        """If so, its backward pass may be nonlinear, and needs the caller's true cotangent."""
        return self.programs[0].has_custom_vjp

    def __call__(self, mask: Array, *args: Any) -> Array:
        """The function of every token, or 0 where `mask` is False. `args` start with its axes."""
        leaves = jax.tree.leaves(args)
        context = get_context((mask, leaves))
        index = self.contexts.index(context)
        program, constants = self.programs[index], self.constants[index]
        # All tokens' gradients add up in the constants, so an unscored one must not give 0 * NaN.
        has_float_constant = any(map(_is_float, constants))
        leaves = [
            fill_unscored(mask, x) if has_float_constant or not _is_float(x) else x for x in leaves
        ]
        constants = [_stop_gradient_unless(mask.any(), x) for x in constants]

        def evaluate(leaves: list[Array]) -> Array:
            return jax.core.eval_jaxpr(program.jaxpr, constants, *leaves)[0]

        if program.has_callback:  # `vmap` rejects one that has no `vmap_method`.
            evaluate = jax.custom_batching.sequential_vmap(evaluate)
        for _ in mask.shape:
            evaluate = jax.vmap(evaluate)
        values = evaluate(cast_to_varying(leaves, context[1]))
        return jnp.where(mask, values, jnp.zeros_like(values))


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def fill_unscored(mask: Array, x: Array) -> Array:
    """Give each unscored token the first scored token's value, or ones if none is scored."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x
    index = jnp.arange(math.prod(mask.shape), dtype=jnp.int32).reshape(mask.shape)
    is_first = mask & (index == jnp.where(mask, index, MAX_ID).min(initial=MAX_ID))
    # A sum, unlike an index, works on token axes that an Explicit mesh splits.
    first = jnp.where(broadcast_rows(is_first, x), x, jnp.zeros_like(x))
    first = lax.stop_gradient(first.sum(range(mask.ndim), keepdims=True).astype(x.dtype))
    return jnp.where(broadcast_rows(mask, x), x, jnp.where(mask.any(), first, jnp.ones_like(first)))


def _stop_gradient_unless(condition: Array, x: Array) -> Array:
    if get_varying_axes(condition) - get_varying_axes(x) or not _is_float(x):
        return x
    return jnp.where(condition, x, lax.stop_gradient(x))
