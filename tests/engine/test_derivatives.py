"""Derivatives of every order, and JAX's transformations."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jppl
import oracle
from support import UNOPTIMIZED, assert_close, batch, cases, draw_head_batch

TRANSFORM = {"scale": 0.8, "softcap": 12.0, "vocab_size": 1020}


@pytest.mark.backends("cpu", "accelerator")
@pytest.mark.parametrize(
    ("dtype", "tolerance", "transform"), [("float32", 2e-6, TRANSFORM), ("bfloat16", 3e-3, {})]
)
def test_gradient_of_the_loss(backend, dtype, tolerance, transform):
    logits, targets, mask = batch(0, dtype=dtype)
    targets %= 1020
    weights = np.where(mask, np.random.default_rng(0).random(mask.shape), np.nan)
    options = {"label_smoothing": 0.1, "z_loss": 1e-2} if transform else {}

    def actual(x, w):
        prediction = jppl.Logits(x, **transform)
        return jppl.cross_entropy(prediction, targets, mask, weights=w, **options)[0]

    def expected(x, w):
        z = oracle.logits(x, mask, xp=jnp, **transform)
        return oracle.loss(z, targets, mask, w, xp=jnp, **options)

    value, gradients = jax.jit(jax.value_and_grad(actual, (0, 1)))(logits, weights)
    assert gradients[0].dtype == dtype
    exact_value, exact = oracle.call_in_float64(
        jax.value_and_grad(expected, (0, 1)), logits, weights
    )
    assert_close(value, exact_value, 1e-6)
    assert_close(gradients, exact, tolerance)


@pytest.mark.long
@pytest.mark.backends("cpu", "accelerator")
def test_forward_mode_and_higher_orders(backend):
    logits, targets, mask = batch(1, (5,))
    logits = logits.at[0].multiply(20)
    direction = np.random.default_rng(1).normal(size=logits.shape).astype(np.float32)

    def orders(fn, x):
        def along(f):
            return lambda x: jax.jvp(f, (x,), (direction.astype(x.dtype),))[1]

        gradient = jax.grad(fn)
        twice = jax.grad(lambda x: (gradient(x) ** 2).sum())
        return along(fn)(x), along(gradient)(x), twice(x), along(along(gradient))(x)

    actual = functools.partial(orders, lambda x: jppl.token_nll(x, targets, mask).sum())
    expected = functools.partial(
        orders, lambda x: oracle.nll(oracle.logits(x, mask, xp=jnp), targets, mask, jnp).sum()
    )
    expected = oracle.call_in_float64(expected, logits)
    assert_close(oracle.call_in_float64(actual, logits), expected, 1e-11)
    # On a peaked row the third derivative's terms cancel to a hundredth, which needs float64.
    assert_close(jax.jit(actual)(logits)[:3], expected[:3])


@pytest.mark.backends("default", "accelerator")
def test_second_derivative_through_a_scan(backend):
    logits, targets, mask = batch(0, (2, 5), vocab=101)
    direction = np.random.default_rng(0).normal(size=logits.shape)

    def curvature(nll, x):
        gradient = jax.grad(lambda x: jax.lax.map(lambda a: nll(*a), (x, targets, mask)).sum())
        return jax.jvp(gradient, (x,), (direction.astype(x.dtype),))[1]

    def plain(x, targets, mask):
        return oracle.nll(oracle.logits(x, mask, xp=jnp), targets, mask, jnp)

    logits = logits.round()  # This makes ties.
    expected = oracle.call_in_float64(functools.partial(curvature, plain), logits)
    assert_close(curvature(jppl.token_nll, logits), expected)


def test_second_derivative_at_a_tiny_probability():
    probs, gradient = jnp.array([1e-25, 1]), jax.grad(lambda p: jppl.token_nll(jppl.Probs(p), 0))
    assert_allclose(jax.jvp(gradient, (probs,), (probs,))[1], [1e25, 0], rtol=1e-6)


def test_second_derivative_of_equal_huge_logits(backend):
    direction = np.random.default_rng(0).uniform(-1, 1, (3, 491)).astype(np.float32)
    gradient = jax.grad(lambda x: jppl.token_nll(jppl.Logits(x, scale=0.7), [0, 1, 2]).sum())
    _, actual = jax.jvp(gradient, (jnp.full((3, 491), 1e9),), (direction,))
    assert_close(actual, 0.7**2 / 491 * (direction - direction.mean(-1, keepdims=True)))


@pytest.mark.parametrize("gap", [20.0, 60.0, 68.0, 85.0, 200.0])
def test_gradient_does_not_underflow_when_the_target_is_unlikely(backend, gap):
    logits = jnp.full((9, 1031), -jnp.inf).at[:, :2].set(jnp.array([[0, -gap]]))
    gradient = jax.grad(lambda x: 1e-12 * jppl.token_nll(x, [1] * 9).sum())(logits)
    assert_allclose(gradient[:, :3], [[1e-12, -1e-12, 0]] * 9, rtol=1e-5)


def test_both_passes_use_one_shift_bit_for_bit(tiled):
    rng = np.random.default_rng(0)
    logits, targets = 50 + 4 * rng.normal(size=(4096, 360)), rng.integers(0, 360, 4096)
    gradient = jax.grad(lambda x: jppl.token_nll(jppl.Logits(x, scale=1 / 0.7), targets).sum())
    sums = np.asarray(jax.jit(gradient)(logits.astype(np.float32))).sum(-1, np.float64)
    assert_allclose(sums, 0, atol=8e-6)


def test_gradient_of_a_near_certain_token(tiled):
    gradient = jax.grad(lambda x: jppl.token_nll(x, 0))(jnp.array([30.0, 0, 0]))
    assert_allclose(gradient, np.exp(-30) * np.array([-2, 1, 1]), rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "z_loss": 0.01}])
def test_loss_of_masked_probs(options):
    logits, targets, mask = batch(2)
    probs = jax.nn.softmax(logits)
    loss = jppl.cross_entropy(jppl.Probs(probs), targets, mask, **options)[0]
    z = oracle.logits(np.log(oracle.to_float64(probs)), mask)
    assert_close(loss, oracle.loss(z, targets, mask, **options))


def test_gradient_of_probs():
    probs = jnp.array([[0.25, 0.75, 0], [np.nan] * 3])
    gradient = jax.grad(lambda p: jppl.token_nll(jppl.Probs(p), [0, 0], [1, 0]).sum())(probs)
    assert_allclose(gradient, [[-4, 0, 0], [0, 0, 0]], rtol=1e-6)


@pytest.mark.long
def test_vmap_over_any_argument(tiled):
    logits, targets, _ = batch(2, (2, 3, 5), scored=1)
    z = oracle.to_float64(logits)
    twice = jax.vmap(jax.vmap(jppl.token_nll), in_axes=1, out_axes=1)
    assert_close(twice(logits, targets), oracle.nll(z, targets))
    shared = jax.vmap(jppl.token_nll, (0, None))(logits, targets[0])
    assert_close(shared, oracle.nll(z, targets[[0, 0]]))
    shared = jax.vmap(jppl.token_nll, (None, 0))(logits[0], targets)
    assert_close(shared, oracle.nll(z[[0, 0]], targets))
    scales = jnp.array([0.5, 2.0])
    fused = jax.vmap(lambda s: jppl.token_nll(jppl.Logits(logits, scale=s), targets))(scales)
    assert_close(fused, np.stack([oracle.nll(z * s, targets) for s in (0.5, 2.0)]))
    assert_close(jax.vmap(jppl.token_nll)(jppl.Logits(logits, scale=2), targets), fused[1])


def test_vmap_keeps_the_fallback_conditional():
    logits = jax.ShapeDtypeStruct((4, 64, 8191), "float32")
    lowered = jax.jit(jax.vmap(jppl.token_nll)).lower(logits, np.zeros((4, 64), int))
    assert (
        " conditional(" in lowered.compile(UNOPTIMIZED).as_text()
    )  # `vmap` would make it a select.


TRANSFORMS = {
    "checkpoint": lambda f: lambda *a: jax.checkpoint(f)(*a).sum(),
    "vmap": lambda f: lambda *a: jax.vmap(f)(*a).sum(),
    "scan": lambda f: lambda *a: jax.lax.scan(lambda c, x: (c + f(*x), None), 0.0, a)[0],
}


@pytest.mark.parametrize(
    ("name", "kind"),
    cases(
        itertools.product(TRANSFORMS, ["logits", "head", "head loss"]),
        [("scan", "logits"), ("vmap", "head loss")],
    ),
)
def test_gradient_through_transformations(tiled, name, kind):
    arrays, targets, mask = draw_head_batch(3)

    def actual(hidden, kernel, bias):
        def total(hidden, targets, mask):
            head = jppl.Head(hidden, kernel, bias)
            if kind == "head loss":
                return jppl.cross_entropy(head, targets, mask, denominator=1)[0]
            if kind == "logits":
                head = oracle.head(hidden, kernel, bias, mask, jnp)
            return jppl.token_nll(head, targets, mask).sum()

        return TRANSFORMS[name](total)(hidden, targets, mask)

    def expected(*arrays):
        return oracle.nll(oracle.head(*arrays, mask, jnp), targets, mask, jnp).sum()

    assert_close(jax.jit(jax.grad(actual, (0, 1, 2)))(*arrays), oracle.gradient(expected, *arrays))
