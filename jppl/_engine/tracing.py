"""Traces a user's function of one token, on each call, for every context in which it will run."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jppl import _sharding, _validation
from jppl._backends.interface import Inputs
from jppl._engine.call import prepare_call
from jppl._sharding import Placement
from jppl._stats.custom import Custom
from jppl._stats.program import NOT_DIFFERENTIABLE, Program
from jppl._stats.statistic import PredictionIndex
from jppl._stats.user_function import Context, UserFunction, get_context
from jppl._validation.varying import cast_to_varying, get_varying_axes


def get_token_shapes(tree: Any, token_ndim: int) -> Any:
    """The shapes that a function of one token receives."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape[token_ndim:], jax.typeof(x).dtype), tree
    )


def describe_call(inputs: Inputs) -> tuple[Placement, jax.ShapeDtypeStruct]:
    """Validate, and return the placement and the type of one token's log-probabilities."""
    statistics = {
        i: x._replace(fn=None) if isinstance(x, Custom) else x for i, x in inputs.statistics.items()
    }
    placement, row = _describe_call.eval_shape(inputs._replace(statistics=statistics))
    return placement, jax.ShapeDtypeStruct(row.shape, row.dtype)


@jax.jit
def _describe_call(inputs: Inputs) -> tuple[Placement, Array]:
    with _sharding.use_mesh_of(inputs):
        config, _ = prepare_call(inputs, None)
        return config.placement, jnp.zeros(config.vocab_size, config.dtype)


def trace_customs(inputs: Inputs, other_arrays: Any = None) -> Inputs:
    """Replace the function of each `Custom` with its trace."""
    statistics = dict(inputs.statistics)
    for i, statistic in inputs.statistics.items():
        if not isinstance(statistic, Custom) or statistic.fn is None:
            continue
        placement, row = describe_call(inputs)
        token_ndim = len(placement.token_axes)
        args = [
            row if isinstance(x, PredictionIndex) else get_token_shapes(x, token_ndim)
            for x in statistic.args
        ]
        traced = trace_function(
            "Custom's `fn`", statistic.fn, (row, *args), placement, (inputs, other_arrays)
        )
        if not traced.runs_in_pass:
            raise ValueError(
                "On an Explicit mesh, the `fn` of a `Custom` cannot close over a traced value. "
                "Broadcast the value to the token axes, and pass it as an argument."
            )
        statistics[i] = statistic._replace(fn=None, traced_fn=traced)
    return inputs._replace(statistics=statistics)


def trace_function(
    name: str, fn: Callable[..., Any], shapes: tuple[Any, ...], placement: Placement, arrays: Any
) -> UserFunction:
    """`shapes` are those of the arguments, and `arrays` are all that the call received."""
    programs: dict[Context, Program] = {}
    constants: dict[Context, list[Any]] = {}

    def call_fn(*args: Any) -> Array:
        result = fn(*args)
        _validation.assert_scalar_result(name, result)
        return jnp.asarray(result)

    def record_trace(axes: frozenset[str]) -> None:
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        args = cast_to_varying(_sharding.replicate(zeros), axes)
        # A new function each time, since JAX would reuse the trace of one that it has seen.
        traced, context = jax.make_jaxpr(lambda *args: call_fn(*args))(*args), get_context(args)
        constants[context] = list(traced.consts)
        programs[context] = Program(traced.jaxpr, [*traced.consts, *jax.tree.leaves(args)])

    with _sharding.use_mesh_of(arrays):
        axes = get_varying_axes(arrays)
        jax.eval_shape(functools.partial(record_trace, axes))
        axes |= get_varying_axes(list(constants.values()))
        for each in {axes, axes - set(placement.outer_vocab_axes)} - {x[1] for x in programs}:
            jax.eval_shape(functools.partial(record_trace, each))
    # JAX cannot trace, for a `shard_map`, a function that closes over a value on an Explicit mesh.
    meshes = placement.list_pass_meshes()
    types = map(jax.typeof, jax.tree.leaves(list(constants.values())))
    runs_in_pass = not (meshes and any(x.sharding.mesh.explicit_axes for x in types))
    for mesh in meshes if runs_in_pass else ():
        with jax.sharding.use_abstract_mesh(mesh):
            # jppl's own `shard_map` does not track what varies.
            jax.eval_shape(functools.partial(record_trace, frozenset()))
    contexts = tuple(sorted(programs, key=lambda context: list(map(sorted, context))))
    return UserFunction(
        runs_in_pass,
        contexts,
        tuple(programs[x] for x in contexts),
        tuple(constants[x] for x in contexts),
    )


def find_active(
    fn: Callable[..., Any], values: list[Any], args: tuple[Any, ...]
) -> tuple[int, ...]:
    """The indices of the `values` that a gradient of `fn(values, *args)` reaches, from shapes."""
    active = list(range(len(values)))

    def record_cotangents(_: None, cotangents: list[Any]) -> tuple[None]:
        for i, cotangent in enumerate(cotangents):
            if all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(cotangent)):
                active.remove(i)
        return (None,)

    probe = jax.custom_vjp(lambda values: values)
    get_primals = jax.custom_derivatives.custom_vjp_primal_tree_values
    probe.defvjp(lambda x: (get_primals(x), None), record_cotangents, symbolic_zeros=True)

    def run_backward(values: list[Any], args: tuple[Any, ...]) -> None:
        result, vjp_fn = jax.vjp(lambda x: jnp.asarray(fn(probe(x), *args), float), values)
        vjp_fn(result)

    with contextlib.suppress(*NOT_DIFFERENTIABLE):  # JAX raises it again if a gradient is needed.
        jax.eval_shape(run_backward, values, args)
    return tuple(active)
