"""Runs a low-precision model in float32, to separate rounding error from a real dependence."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var


def upcast_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with float32 in place of every narrower float dtype in its jaxpr."""

    def upcasted(*args: Any, **kwargs: Any) -> Any:
        jaxpr, output = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        jaxpr = _upcast(jaxpr, functools.cache(lambda var: type(var)(_upcast_aval(var.aval))))
        leaves = jax.core.eval_jaxpr(jaxpr, jaxpr.consts)
        return jax.tree.unflatten(jax.tree.structure(output), leaves)

    return upcasted


def _upcast(node: Any, replace_var: Callable[[Var], Var]) -> Any:
    def replace_fields(*names: str) -> Any:
        return node.replace(**{name: _upcast(getattr(node, name), replace_var) for name in names})

    match node:
        case Jaxpr():
            return replace_fields("constvars", "consts", "invars", "eqns", "outvars")
        case JaxprEqn() if node.primitive is lax.bitcast_convert_type_p:
            operands, results = _upcast((node.invars, node.outvars), replace_var)
            (call,) = jax.make_jaxpr(jax.jit(lambda x: _bitcast(node, x)))(operands[0].aval).eqns
            return call.replace(invars=operands, outvars=results)
        case JaxprEqn():
            return replace_fields("invars", "params", "outvars")
        case Var():
            return replace_var(node)
        case Literal() if _is_low_precision(node.aval):
            return Literal(np.float32(node.val), _upcast_aval(node.aval))
        case np.dtype() if _is_low_precision(node):
            return np.dtype("float32")
        case dict():
            return {key: _upcast(value, replace_var) for key, value in node.items()}
        case _ if type(node) in (list, tuple):
            return type(node)(_upcast(each, replace_var) for each in node)
        case _ if _is_low_precision(node):
            return node.astype("float32")
    return node


def _bitcast(equation: Any, x: Array) -> Array:
    """A bitcast, as in `jax.random`, depends on the original dtypes."""
    y = lax.bitcast_convert_type(x.astype(equation.invars[0].aval.dtype), **equation.params)
    return y.astype("float32") if _is_low_precision(y) else y


def _upcast_aval(aval: Any) -> Any:
    return aval.update(dtype=np.dtype("float32")) if _is_low_precision(aval) else aval


def _is_low_precision(value: Any) -> bool:
    dtype = getattr(value, "dtype", value)
    return isinstance(dtype, np.dtype) and dtype.itemsize < 4 and jnp.issubdtype(dtype, np.floating)
