"""The hand-written `exp`, `log` and `log1p` are as accurate as their docstrings say."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jppl._backends.elementary import TOKEN_OPS, polynomial_exp, series_log, series_log1p

INF, NAN = np.inf, np.nan
UNIT = np.random.default_rng(0).random(500_000)
FUNCTIONS = {
    "exp": (polynomial_exp, np.exp, 2, [UNIT * 175 - 87, UNIT * 3 - 1.5]),
    "log": (series_log, np.log, 4, [np.exp(UNIT * 175 - 87), 0.5 + UNIT * 1.5, 1 + UNIT / 1e4]),
    "log1p": (series_log1p, np.log1p, 4, [np.exp(UNIT * 170 - 85), UNIT * 2]),
}


# LLVM's optimiser fuses multiplications into additions, and a TPU need not.
@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.optimised)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_units_in_the_last_place(name, fused):
    own, exact, ulps, samples = FUNCTIONS[name]
    x = np.concatenate(samples).astype(np.float32)
    actual = np.asarray(jax.jit(lambda x: own(x))(jax.device_put(x, jax.devices("cpu")[0])))
    expected = exact(x.astype(np.float64))
    assert (abs(actual - expected) / np.spacing(abs(expected).astype(np.float32))).max() <= ulps


@pytest.mark.parametrize(
    ("own", "x", "expected", "slope_at_2"),
    [
        (
            polynomial_exp,
            [0, -INF, -1e30, -100, 100, INF, NAN],
            [1, 0, 0, 0, INF, INF, NAN],
            np.e**2,
        ),
        (series_log, [1, 0, -1, INF, NAN], [0, -INF, NAN, INF, NAN], 1 / 2),
        (series_log1p, [0, INF, NAN], [0, INF, NAN], 1 / 3),
    ],
)
def test_edges_and_derivatives(own, x, expected, slope_at_2):
    assert_array_equal(jax.jit(own)(np.array(x, np.float32)), expected)
    with_rule = {polynomial_exp: TOKEN_OPS.exp, series_log: TOKEN_OPS.log}.get(own, TOKEN_OPS.log1p)
    assert_allclose(jax.jit(jax.grad(with_rule))(2.0), slope_at_2, rtol=1e-6)
