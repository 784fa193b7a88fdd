"""A jaxpr that compares by content, so that `jit` compiles equal user functions only once."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

_CUSTOM_RULES = {"custom_jvp_call", "custom_vjp_call"}
# What JAX raises for a function that has no reverse-mode derivative, such as a `while_loop`.
NOT_DIFFERENTIABLE = ValueError, NotImplementedError


class Program:
    """`operands` are examples of the jaxpr's constants and arguments, for their types."""

    def __init__(self, jaxpr: Jaxpr, operands: list[Any]) -> None:
        self.jaxpr = jaxpr
        primitives: set[str] = set()
        self._description = [_describe_jaxpr(jaxpr, primitives)]
        self.has_custom_vjp = "custom_vjp_call" in primitives
        self.has_callback = "pure_callback" in primitives
        if primitives & _CUSTOM_RULES:  # A rule is a new function each time: compare what it does.
            try:
                derivative = _describe(jax.make_jaxpr(self._compute_vjp)(operands), primitives)
            except NOT_DIFFERENTIABLE:
                derivative = object()
            self._description.append(derivative)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._description == other._description

    def __hash__(self) -> int:
        return hash(tuple(equation.primitive for equation in self.jaxpr.eqns))

    def _evaluate(self, operands: list[Any]) -> Any:
        count = len(self.jaxpr.constvars)
        return jax.core.eval_jaxpr(self.jaxpr, operands[:count], *operands[count:])

    def _compute_vjp(self, operands: list[Any]) -> Any:
        result, vjp_fn = jax.vjp(self._evaluate, operands)
        return [x for x in vjp_fn(result)[0] if x.dtype != jax.dtypes.float0]


def _describe(value: Any, primitives: set[str]) -> Any:
    """A value that compares by content. The names of nested primitives go into `primitives`."""
    if isinstance(value, tuple | list):
        return [_describe(each, primitives) for each in value]
    if isinstance(value, ClosedJaxpr | Jaxpr):
        constants = [_get_bytes(x) for x in getattr(value, "consts", ())]
        return constants, _describe_jaxpr(getattr(value, "jaxpr", value), primitives)
    return value


def _describe_jaxpr(jaxpr: Jaxpr, primitives: set[str]) -> Any:
    indices: dict[Any, int] = {}

    def describe_atoms(*atoms: Any) -> Any:
        return [
            (x.aval, _get_bytes(x.val))
            if isinstance(x, Literal)
            else (x.aval, indices.setdefault(x, len(indices)))
            for x in atoms
        ]

    description = [describe_atoms(*jaxpr.constvars, *jaxpr.invars)]
    for equation in jaxpr.eqns:
        primitives.add(name := equation.primitive.name)
        keys = ["call_jaxpr"] if name in _CUSTOM_RULES else equation.params
        params = {key: _describe(equation.params[key], primitives) for key in keys}
        atoms = describe_atoms(*equation.invars, *equation.outvars)
        description.append((equation.primitive, params, atoms))
    return description, describe_atoms(*jaxpr.outvars)


def _get_bytes(x: Any) -> Any:
    """An array's bytes. A tracer or a key has none, and equals nothing else."""
    is_key = jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    return object() if is_key or isinstance(x, jax.core.Tracer) else np.asarray(x).tobytes()
