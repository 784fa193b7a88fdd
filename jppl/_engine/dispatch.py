"""Runs a pass on one device, with the back end for the platform that the program is lowered for.

`lax.platform_dependent` would trace every back end for every call. This primitive holds a trace
for the default platform only, and traces another back end if the lowering calls for it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, mlir

from jppl._backends import selection
from jppl._backends.columns import get_width
from jppl._backends.hopper import Hopper
from jppl._backends.interface import Backend, Config, Inputs, Outputs, map_grads

PassName = Literal["reduce", "reduce_and_save", "compute_grads", "reduce_with_grads"]


def run_backend(backend: Backend, name: PassName, config: Config, inputs: Inputs) -> Outputs:
    """Run a pass on inputs with any token axes. A back end gets one."""
    config, shape = dataclasses.replace(config, column_count=get_width(inputs)), inputs.mask.shape
    if config.placement.is_auto_partitioned:  # Merging axes that may be sharded would move data.
        return getattr(backend, name)(config, inputs)
    rows = flatten_tokens(inputs)
    partials, grads, saved = getattr(backend, name)(config, rows)
    partials = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]) if shape else x[0], partials)
    return Outputs(partials, map_grads(lambda grad, x: grad.reshape(x.shape), grads, inputs), saved)


def flatten_tokens(inputs: Inputs) -> Inputs:
    shape = inputs.mask.shape
    return inputs.map_arrays(
        lambda layout, x: (
            x.reshape(math.prod(shape), *x.shape[len(shape) :]) if layout.per_token else x
        )
    )


def dispatch_pass(name: PassName, config: Config, inputs: Inputs) -> Outputs:
    leaves, in_tree = jax.tree.flatten(inputs)
    shapes = jax.tree.unflatten(in_tree, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves])
    precision = jax.config.jax_default_matmul_precision  # A later trace is outside its context.

    def run_flat(backend: Backend, *leaves: Any) -> Outputs:
        with jax.default_matmul_precision(precision):
            return run_backend(backend, name, config, jax.tree.unflatten(in_tree, leaves))

    select = functools.partial(selection.select_backend, config, shapes)
    backend = select(jax.default_backend().replace("gpu", "cuda"), False)
    trace = jax.make_jaxpr(functools.partial(run_flat, backend), return_shape=True)
    jaxpr, outputs = trace(*leaves)
    reference = selection.select_reference(inputs)
    call = _Call(backend, config.backend is not None, reference, select, run_flat)
    results = _pass_p.bind(*leaves, jaxpr=jaxpr, call=call)
    return jax.tree.unflatten(jax.tree.structure(outputs), results)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Call:
    traced_backend: Backend
    is_forced: bool  # Whether a test has chosen it.
    reference: Backend
    select: Callable[[str, bool], Backend]
    run: Callable[..., Outputs]

    def get_flat_fn(self, backend: Backend) -> Callable[..., list[Any]]:
        return lambda *leaves: jax.tree.leaves(self.run(backend, *leaves))


def _lower_pass(platform: str, ctx: Any, *args: Any, jaxpr: Any, call: _Call) -> Any:
    backend = call.select(platform, ctx.module_context.lowering_parameters.for_export)
    # On a CPU, only Pallas's interpreter can run the kernel, and its callbacks are effects.
    if isinstance(backend, Hopper) and platform != "cuda" and not (jaxpr.effects or call.is_forced):
        raise ValueError(
            "`implementation` is 'mosaic_gpu', which needs an H100 or H200, but the platform is "
            f"{platform}."
        )
    fn = jaxpr_as_fun(jaxpr) if backend == call.traced_backend else call.get_flat_fn(backend)
    return mlir.lower_fun(fn, multiple_results=True)(ctx, *args)


def _differentiate_pass(primals: Any, tangents: Any, *, jaxpr: Any, call: _Call) -> Any:
    """Reached only where JAX has dropped the custom rules: in a second derivative of a `scan`."""
    tangents = type(primals)(map(ad.instantiate_zeros, tangents))
    return jax.jvp(call.get_flat_fn(call.reference), primals, tangents)


_pass_p = Primitive("jppl_pass")
_pass_p.multiple_results = True
_pass_p.def_impl(lambda *args, jaxpr, call: jaxpr_as_fun(jaxpr)(*args))
_pass_p.def_effectful_abstract_eval(lambda *_, jaxpr, call: (jaxpr.out_avals, jaxpr.effects))
ad.primitive_jvps[_pass_p] = _differentiate_pass
mlir.register_lowering(_pass_p, functools.partial(_lower_pass, "not CUDA"))
for _platform in ("cpu", "cuda", "tpu"):
    mlir.register_lowering(_pass_p, functools.partial(_lower_pass, _platform), _platform)
