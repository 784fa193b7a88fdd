"""float32 `exp`, `log` and `log1p` made of additions, multiplications and divisions.

XLA:CPU's own `exp` takes most of the time of a softmax. By JAX's accuracy tables, a TPU's `exp` is
about 100 units in the last place off, and its `log1p` up to 4,000.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jppl._predictions.logarithm import reciprocal
from jppl._stats.tile import GatherOps, Ops

# ln 2 in two parts, the first short enough that its product with an exponent is exact.
_LN2_HIGH = round(math.log(2) * 2**12) / 2**12
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to an integer, and leaves it in the low bits with float32's exponent bias.
_ROUNDER = 1.5 * 2**23 + 127
_ROUNDER_BITS = int(np.float32(_ROUNDER).view(np.int32))
_HALF_ROOT_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
# (exp(r) - 1) / r for |r| <= ln(2) / 2, highest power first.
_NODES = np.polynomial.chebyshev.chebpts1(6) * math.log(2) / 2
_COEFFICIENTS = np.polyfit(_NODES, np.expm1(_NODES) / _NODES, 5).tolist()


def polynomial_exp(x: Array) -> Array:
    """Within two units in the last place, 0 below -87.3, and infinite above 88.3."""
    x = lax.clamp(np.float32(-88), x, np.float32(89))
    bits = lax.bitcast_convert_type(x * (1 / math.log(2)) + _ROUNDER, jnp.int32)
    exponent = (bits - _ROUNDER_BITS).astype(jnp.float32)
    r = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    series: Array | float = _COEFFICIENTS[0]
    for coefficient in (*_COEFFICIENTS[1:], 1.0):
        series = series * r + coefficient
    return series * lax.bitcast_convert_type(bits << 23, jnp.float32)


def series_log1p(x: Array) -> Array:
    """Within four units in the last place, for `x` of at least 0."""
    return jnp.where(x < math.sqrt(2) - 1, _compute_twice_artanh(x / (2 + x)), series_log(1 + x))


def series_log(x: Array) -> Array:
    """Within four units in the last place."""
    # Split `x` into a power of two and a factor between sqrt(1/2) and sqrt(2).
    bits = lax.bitcast_convert_type(x, jnp.int32)
    exponent = (bits - _HALF_ROOT_BITS) >> 23
    factor = lax.bitcast_convert_type(bits - (exponent << 23), jnp.float32)
    power = exponent.astype(jnp.float32)
    log_factor = _compute_twice_artanh((factor - 1) / (factor + 1))
    result = power * _LN2_HIGH + (power * _LN2_LOW + log_factor)
    return jnp.where((x > 0) & (x < math.inf), result, jnp.log(x))


def _compute_twice_artanh(s: Array) -> Array:
    """`log((1 + s) / (1 - s))`, for `|s|` up to 0.18."""
    square = s * s
    return 2 * s + s * square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9))))


def _select_by_platform(
    default: Callable[[Array], Array],
    jvp: Callable[[Array, Array, Array], Array],
    **by_platform: Callable[[Array], Array],
) -> Any:
    """An elementwise function whose float32 implementation is traced at lowering.

    `lax.platform_dependent` would trace every platform's polynomial on every call.
    """
    primitive = Primitive(f"jppl_{default.__name__}")
    primitive.def_impl(default)
    primitive.def_abstract_eval(lambda x: x)
    ad.defjvp2(primitive, jvp)
    batching.defvectorized(primitive)
    for platform, fn in [(None, default), *by_platform.items()]:
        mlir.register_lowering(primitive, mlir.lower_fun(fn, multiple_results=False), platform)
    return staticmethod(lambda x: primitive.bind(x) if x.dtype == jnp.float32 else default(x))


class TokenOps(Ops):
    """For the few operations on each token, which can afford to be accurate on every platform."""

    exp = _select_by_platform(jnp.exp, lambda dx, y, _: dx * y, tpu=polynomial_exp)
    log = _select_by_platform(jnp.log, lambda dx, _, x: dx * reciprocal(x), tpu=series_log)
    log1p = _select_by_platform(jnp.log1p, lambda dx, _, x: dx / (1 + x), tpu=series_log1p)


class LogitOps(GatherOps):
    """For every logit: the fastest `exp` that is accurate on each platform."""

    exp = _select_by_platform(
        jnp.exp,
        lambda dx, y, _: dx * y,
        cpu=polynomial_exp,
        tpu=functools.partial(lax.exp, accuracy=lax.AccuracyMode.HIGHEST),
    )


TOKEN_OPS, LOGIT_OPS = TokenOps(), LogitOps()
