"""A head's derivative rules under a warm cache, and differentiated again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jppl
import oracle
import statistics_table as table
from support import assert_close, cases, draw_head_batch

LOSSES = {
    "token_nll": lambda head, y: jppl.token_nll(head, y).mean(),
    "cross_entropy": lambda head, y: jppl.cross_entropy(head, y)[0],
    "token_kl": lambda head, y: jppl.token_kl(jppl.Head(-head.hidden, head.kernel), head).mean(),
}
REPLAYS = {
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda *a: jax.lax.scan(lambda c, _: (c + f(*a), None), 0.0, length=1)[0],
}


@pytest.mark.parametrize(
    ("name", "replay"),
    cases(
        [("token_nll", "checkpoint"), ("cross_entropy", "checkpoint"), ("token_kl", "scan")],
        [("token_nll", "checkpoint")],
    ),
)
def test_a_gradient_does_not_depend_on_what_was_traced_before(name, replay):
    (hidden, kernel, _), targets, _ = draw_head_batch(0, (512,), 16, 8192, scored=1)

    def loss(hidden, kernel):
        return LOSSES[name](jppl.Head(hidden, kernel), targets)

    first = jax.jit(jax.grad(loss, (0, 1)))(hidden, kernel)
    jax.jit(jax.grad(loss, 0)).trace(hidden, kernel)
    assert_close(jax.jit(jax.grad(REPLAYS[replay](loss), (0, 1)))(hidden, kernel), first, 1e-6)
    assert np.asarray(first[1]).any()


@pytest.mark.parametrize("name", list(LOSSES)[:2])
def test_second_derivative_of_a_tiny_head(name):
    def loss(kernel):
        return LOSSES[name](jppl.Head(jnp.ones((1, 1)), kernel), np.array([0]))

    kernel, direction = np.array([[[0.5, 0]], [[1, 0]]], np.float32)
    curvature = np.exp(0.5) / (1 + np.exp(0.5)) ** 2  # 0.235
    along = jax.jit(lambda *args: jax.jvp(jax.grad(loss), *args)[1])((kernel,), (direction,))
    assert_allclose(along, [[curvature, -curvature]], rtol=1e-6)
    hessian = jax.jit(jax.hessian(loss))(kernel).reshape(2, 2)
    assert_allclose(hessian, curvature * np.array([[1, -1], [-1, 1]]), rtol=1e-6)


@pytest.mark.parametrize("name", ["token_kl", pytest.param("token_loss", marks=pytest.mark.long)])
def test_second_derivative_under_vmap_with_a_shared_reference(name):
    (hidden, kernel, _), _, _ = draw_head_batch(0, (3, 3), vocab=71, scored=1)
    reference = hidden[0] @ kernel / 2

    def by_jppl(hidden):
        head = jppl.Head(hidden, kernel)
        if name == "token_kl":
            return jppl.token_kl(reference, head).mean()
        return jppl.token_loss(head, None, stats=jppl.stats.KL(reference), fn=lambda kl: kl)[0]

    def compute_by_formula(hidden):
        return oracle.kl(reference.astype(float), hidden @ kernel.astype(float), xp=jnp).mean()

    def curvature(loss):
        gradient = jax.grad(lambda hidden: (jax.vmap(loss, 1)(hidden) ** 2).sum())
        return lambda hidden: jax.jvp(gradient, (hidden,), (hidden[::-1],))[1]

    actual = jax.jit(curvature(by_jppl))(hidden)
    assert_close(actual, oracle.call_in_float64(curvature(compute_by_formula), hidden))


SECOND = [
    (("nll",), "token_stats", "frozen"),
    (table.GROUPS["any shift"], "token_stats", "full"),
    (table.GROUPS["full rows"], "token_loss", "full"),
]


@pytest.mark.long
@pytest.mark.parametrize(("names", "function", "kernel"), SECOND)
def test_second_derivatives_match_float64(tiled, names, function, kernel):
    arrays, targets, mask = draw_head_batch(1, (20,), vocab=301)
    direction = draw_head_batch(2, (20,), vocab=301, scored=1)[0]
    count = 1 if kernel == "frozen" else 3
    ids, number = np.stack([targets, targets // 2], -1), np.ones(20, np.float32)
    given = table.Arguments(targets, ids, number, None)
    cotangents = table.draw_cotangents(np.random.default_rng(0), given, mask, names)
    cotangents = jax.tree.map(np.nan_to_num, cotangents)

    def orders(total, **options):
        def loss(moved, fixed):
            hidden, kernel, bias = *moved, *fixed
            reference = jppl.Head(hidden, kernel / 2)
            head = jppl.Head(hidden, kernel, bias, softcap=20.0)
            value = total(head, given._replace(reference=reference), mask, cotangents, **options)
            return value[0] ** 2  # So that the cotangents move too.

        def both(arrays, direction):
            def gradient(moved):
                return jax.grad(loss)(moved, arrays[count:])

            moved, direction = (arrays[:count],), (direction[:count],)
            forward = jax.jvp(gradient, moved, direction)[1]
            return forward, jax.vjp(gradient, *moved)[1](*direction)

        return both

    actual = jax.jit(orders(getattr(table, f"compute_with_{function}"), names=names))(
        arrays, direction
    )
    assert_close(
        actual,
        oracle.call_in_float64(orders(table.compute_by_formula, names=names), arrays, direction),
    )
