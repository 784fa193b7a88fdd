"""Closures, argument dtypes, scales and control flow in `fn` and in `Custom`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jppl
import oracle
from jppl.stats import JSD, NLL, Custom, LogProbs, TopK
from support import assert_close, assert_no_compilation, draw_head_batch

ARRAYS, TARGETS, MASK = draw_head_batch(0, (20,))
HEAD, LOGITS = jppl.Head(*ARRAYS), oracle.head(*ARRAYS, MASK).astype("float32")
PREDICTIONS = pytest.mark.parametrize("prediction", [HEAD, LOGITS], ids=["head", "logits"])


@pytest.mark.parametrize("scored_count", [1, 300])
def test_a_closure_of_custom_gets_no_gradient_from_a_blocks_padding(scored_count):
    (hidden, kernel, _), _, _ = draw_head_batch(0, (300,), 16, 9001, scored=1)
    mask = np.arange(300) >= 300 - scored_count

    def compute_total(beta):
        collision = Custom(lambda log_probs: beta * jnp.exp(2 * log_probs).sum())
        return jppl.token_stats(jppl.Head(hidden, kernel), None, mask, stats=collision).sum()

    expected = np.exp(2 * oracle.log_probs(oracle.head(hidden, kernel, None, mask)))[mask].sum()
    assert_close(jax.grad(compute_total)(1.0), expected)


@PREDICTIONS
@pytest.mark.parametrize("dtype", ["bool", "int32", "float32"])
def test_an_argument_that_is_zero_under_the_mask_gives_a_closure_no_nan(prediction, dtype):
    ids = np.stack([TARGETS, TARGETS // 2], -1)
    is_used = (MASK[:, None] & np.array([True, False])).astype(dtype)

    def compute_loss(beta):
        def fn(log_probs, is_used):
            return -beta * (log_probs * is_used.astype(float)).sum() / is_used.astype(float).sum()

        return jppl.token_loss(prediction, None, MASK, stats=LogProbs(ids), fn=fn, args=(is_used,))[
            0
        ]

    assert_close(jax.grad(compute_loss)(1.0), oracle.loss(oracle.to_float64(LOGITS), TARGETS, MASK))


def test_int64_weights_and_denominators_are_not_truncated():
    logits, weights = np.array([[2.0, 0], [0, 2.0]]), np.array([9 * 10**9, 10**9])
    total = (weights * oracle.nll(logits, np.array([0, 0]))).sum()
    assert_close(jppl.cross_entropy(logits, [0, 0], weights=weights)[0], total / 10**10)
    loss, _ = jppl.cross_entropy(logits, [0, 0], weights=weights, denominator=np.array(6 * 10**9))
    assert_close(loss, total / (6 * 10**9))
    assert_close(jppl.Logits(logits, temperature=weights).logits(), logits / weights[:, None])


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"count": x}], ids=["array", "dict"])
def test_int64_arguments_are_exact_or_rejected(wrap):
    def compute_loss():
        fn = lambda nll, x: nll * jax.tree.leaves(x)[0].astype(nll.dtype)  # noqa: E731
        args = (wrap(np.array([9 * 10**9])),)
        return jppl.token_loss(np.zeros((1, 2)), [0], stats=NLL(), fn=fn, args=args)[0]

    with jax.enable_x64(True):
        assert_close(compute_loss(), 9e9 * np.log(2))
    with pytest.raises(ValueError, match=r"`args\[0\]` holds 9000000000"):
        compute_loss()


@pytest.mark.optimised
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tiny_or_huge_loss_keeps_its_gradient(backend, dtype):
    arrays, targets, mask = draw_head_batch(0, (40,), dtype=dtype)
    arrays = (2 * arrays[0], *arrays[1:])  # NLLs of up to 50.

    @jax.jit
    def compute_grads(scale):
        def compute_loss(*arrays):
            head = jppl.Head(*arrays)
            fused = jppl.token_loss(head, targets, mask, stats=NLL(), fn=lambda nll: scale * nll)[0]
            return fused + scale * jppl.token_nll(head, targets, mask).sum() / int(mask.sum())

        return jax.grad(compute_loss, (0, 1))(*arrays)

    expected = oracle.gradient(
        lambda *x: 2 * oracle.loss(oracle.head(*x, mask, jnp), targets, mask, xp=jnp), *arrays
    )
    for scale in (1e-30, 1e-20, 1e30):
        actual = [oracle.to_float64(x) / scale for x in compute_grads(scale)]
        assert_close(actual, expected[:2], 2e-5 if dtype == "float32" else 6e-3)


def make_gradient_clip(limit):
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent.clip(-limit, limit),))
    return clip


@pytest.mark.parametrize("location", ["fn", "Custom"])
def test_a_custom_vjp_receives_the_callers_cotangent(location, caplog):
    def compute_loss(hidden, limit):
        head, clip = jppl.Head(hidden, *ARRAYS[1:]), make_gradient_clip(limit)
        if location == "fn":
            return 1024 * jppl.token_loss(head, TARGETS, MASK, stats=NLL(), fn=clip)[0]
        nll = Custom(lambda log_probs, target: clip(-log_probs[target]), TARGETS)
        return 1024 * jppl.token_stats(head, None, MASK, stats=nll).sum()

    total = lambda x: oracle.nll(oracle.head(x, *ARRAYS[1:], MASK, jnp), TARGETS, MASK, jnp).sum()  # noqa: E731
    (expected,) = oracle.gradient(total, ARRAYS[0])
    for limit in (1.0, 2.0):  # Another rule is another program.
        assert_close(jax.grad(compute_loss)(ARRAYS[0], limit), limit * expected)
    with assert_no_compilation(caplog):
        jax.grad(compute_loss)(ARRAYS[0], 2.0)


@PREDICTIONS
def test_an_id_of_minus_one_is_padding(prediction):
    def compute_loss(prediction, padding_id):
        ids = np.stack([TARGETS, np.full(20, padding_id)], -1)
        return jppl.token_loss(prediction, TARGETS, MASK, stats=LogProbs(ids), fn=lambda x: -x[0])

    grads, (_, values) = jax.grad(compute_loss, has_aux=True)(prediction, -1)
    assert_array_equal(values[:, 1], np.where(MASK, -np.inf, 0))
    assert_close(grads, jax.grad(lambda x: jppl.cross_entropy(x, TARGETS, MASK)[0])(prediction))
    for invalid_id in (-2, 701):
        loss, (tally, _) = compute_loss(prediction, invalid_id)
        assert np.isnan(loss)
        with pytest.raises(ValueError, match=r"`ids`.* outside the vocabulary"):
            tally.summary()


@pytest.mark.parametrize("kind", ["head", "logits"])
def test_a_weight_of_zero_removes_a_minus_inf_target_from_every_gradient(kind):
    def compute_loss(bias, beta, factors):
        head = jppl.Head(jnp.zeros((2, 1)), jnp.zeros((1, 3)), bias)
        return jppl.token_loss(
            head if kind == "head" else jnp.stack([bias, bias]),
            [0, 1],
            stats=NLL(),
            fn=lambda nll, factor: beta * factor * nll**2,
            args=(factors,),
            weights=[0, 1],
        )[0]

    args = jnp.array([-jnp.inf, 0, 0]), 1.0, jnp.ones(2)
    nll = np.log(2)
    assert_close(
        jax.grad(compute_loss, (0, 1, 2))(*args),
        (np.array([0, -nll, nll]), nll**2, np.array([0, nll**2])),
    )


@pytest.mark.parametrize("beta", [1e-12, 1e-6, 1e-4, 0.011, 1 - 1e-6])
def test_jsd_is_accurate_at_an_extreme_beta(beta):
    p, q = np.random.default_rng(0).normal(size=(2, 4, 300)).astype("float32")

    def compute_expected(p, q):
        p, q = oracle.log_probs(p, jnp), oracle.log_probs(q, jnp)
        sides = (beta, p, q), (1 - beta, q, p)
        return sum(
            -(w * jnp.exp(a) * jnp.log1p(v * jnp.expm1(b - a))).sum()
            for (w, a, b), v in zip(sides, (1 - beta, beta), strict=True)
        )

    total = lambda p, q: jppl.token_stats(q, None, stats=JSD(p, beta=beta)).sum()  # noqa: E731
    expected = oracle.call_in_float64(jax.value_and_grad(compute_expected, (0, 1)), p, q)
    assert_close(jax.value_and_grad(total, (0, 1))(p, q), expected, 1e-4)


@PREDICTIONS
def test_random_keys_as_arguments(prediction):
    keys = jax.random.split(jax.random.key(0), 20)
    noise = np.asarray(jax.vmap(jax.random.uniform)(keys))
    scale_by_noise = lambda x, key: x * jax.random.uniform(key)  # noqa: E731

    def compute_loss(prediction):
        first = Custom(lambda log_probs, key: scale_by_noise(-log_probs[0], key), keys)
        return jppl.token_loss(
            prediction, None, MASK, stats=first, fn=scale_by_noise, args=(keys,)
        )[0]

    def compute_expected(x):
        return jppl.cross_entropy(x, 0 * TARGETS, MASK, weights=noise**2, denominator=MASK.sum())[0]

    actual = jax.value_and_grad(compute_loss)(prediction)
    assert_close(actual, jax.value_and_grad(compute_expected)(prediction))


CONTROL_FLOW = {
    "while_loop": lambda x: jax.lax.while_loop(
        lambda s: s[0] < 2, lambda s: (s[0] + 1, jax.nn.relu(s[1]) * 2), (0, x)
    )[1],
    "pure_callback": lambda x: jax.pure_callback(
        lambda y: 4 * y, jax.ShapeDtypeStruct((), x.dtype), x
    ),
}


@PREDICTIONS
@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_a_function_with_no_derivative_runs_if_none_is_requested(prediction, name):
    times_four, nll = CONTROL_FLOW[name], oracle.nll(oracle.to_float64(LOGITS), 0 * TARGETS, MASK)
    first = Custom(lambda log_probs: times_four(-log_probs[0]))
    loss, (_, values) = jppl.token_loss(prediction, None, MASK, stats=first, fn=times_four)
    assert_allclose(values, 4 * nll, 1e-5)
    assert_close(loss, 16 * nll.sum() / MASK.sum())


def test_runs_with_jit_disabled(backend):
    with jax.disable_jit():
        grads = jax.grad(lambda x: jppl.cross_entropy(x, TARGETS, MASK)[0])(HEAD)
        loss, _ = jppl.cross_entropy(LOGITS, TARGETS, MASK)
    expected = oracle.gradient(
        lambda *x: oracle.loss(oracle.head(*x, MASK, jnp), TARGETS, MASK, xp=jnp), *ARRAYS
    )
    assert_close((loss, grads), (oracle.loss(oracle.to_float64(LOGITS), TARGETS, MASK), expected))


@pytest.mark.parametrize(
    "call",
    [
        lambda: TopK(None),
        lambda: JSD(LOGITS, beta=None),
        lambda: JSD(LOGITS, temperature=None),
        lambda: jppl.next_token_targets([1, 2], shift=None),
    ],
)
def test_an_error_names_the_value_that_was_passed(call):
    with pytest.raises(ValueError, match="` is None;"):
        call()
