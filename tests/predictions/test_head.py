import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import jppl
import oracle
from support import assert_close, cases, draw_head_batch, iter_equations


def draw_options(seed):
    """Over seeds 0, 1, 2, 4 and 7, each option is both on and off."""
    on = [bin(seed & column).count("1") % 2 for column in range(1, 8)]
    transform = {"scale": 1.3 if on[0] else None, "softcap": 11.0 if on[1] else None}
    transform["vocab_size"] = 659 if on[2] else None
    loss = {"label_smoothing": 0.1 * on[3], "z_loss": 0.01 * on[4]}
    return transform, loss, on[5], on[6]


@pytest.mark.parametrize("seed", cases([0, 1, 2, 4, 7], [7]))
def test_loss_matches_float64_autodiff(tiled, seed):
    dtype, tolerance = ("bfloat16", 6e-3) if seed in (0, 1) else ("float32", 2e-5)
    transform, options, tied, biased = draw_options(seed)
    (hidden, kernel, bias), targets, mask = draw_head_batch(seed, dtype=dtype)
    args = hidden, kernel, bias if biased else None, np.random.default_rng(seed).random(mask.shape)

    def actual(hidden, kernel, bias, weights):
        if transform["vocab_size"]:
            kernel += jnp.where(jnp.arange(701) < 659, 0, jnp.nan).astype(dtype)[None]
        build = jppl.Head.tied if tied else jppl.Head
        head = build(hidden, kernel.T if tied else kernel, bias, **transform)
        return jppl.cross_entropy(head, targets, mask, weights=weights, **options)

    def expected(hidden, kernel, bias, weights):
        z = oracle.head(hidden, kernel, bias, mask, jnp, **transform)
        return oracle.loss(z, targets, mask, weights, xp=jnp, **options)

    fn = jax.jit(jax.value_and_grad(actual, (0, 1, 2, 3), has_aux=True))
    (loss, tally), gradients = fn(*args)
    assert gradients[0].dtype == gradients[1].dtype == dtype
    exact_loss, exact = oracle.call_in_float64(jax.value_and_grad(expected, (0, 1, 2, 3)), *args)
    assert_close(gradients, exact, tolerance)
    assert_close(loss, exact_loss, 1e-6)
    # No regulariser or weight reaches the perplexity.
    plain = oracle.loss(oracle.head(*args[:3], mask, **transform), targets, mask)
    assert_close(tally.mean_nll, plain, 1e-6)


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 6e-3), ("float16", 1e-3)])
def test_a_different_cotangent_for_each_token(tiled, dtype, tolerance):
    arrays, targets, mask = draw_head_batch(8, dtype=dtype)
    cotangent = np.random.default_rng(0).normal(size=mask.shape)
    args = *arrays, jnp.array(0.7)

    def actual(hidden, kernel, bias, scale):
        head = jppl.Head(hidden, kernel, bias, scale=scale, softcap=20)
        return (jppl.token_nll(head, targets, mask) * cotangent).sum()

    def expected(hidden, kernel, bias, scale):
        z = oracle.head(hidden, kernel, bias, mask, jnp, scale=scale, softcap=20)
        return (oracle.nll(z, targets, mask, jnp) * cotangent).sum()

    gradients = jax.jit(jax.grad(actual, (0, 1, 2, 3)))(*args)
    assert_close(gradients, oracle.gradient(expected, *args), tolerance)


@pytest.mark.long
@pytest.mark.parametrize("fn", [jppl.token_nll, lambda *a: jppl.cross_entropy(*a)[0]])
def test_per_example_gradients_and_ensembles(tiled, fn):
    (hidden, kernel, _), targets, mask = draw_head_batch(10)
    gradient = jax.jit(jax.grad(lambda h, w, t, m: fn(jppl.Head(h, w), t, m).sum(), (0, 1)))
    kernels = jnp.stack([kernel, 2 * kernel, -kernel])
    for axis, each in ((None, [kernel] * 3), (0, kernels)):
        batched = jax.jit(jax.vmap(gradient, (0, axis, 0, 0)))
        actual = batched(hidden, kernel if axis is None else kernels, targets, mask)
        expected = map(gradient, hidden, each, targets, mask)
        assert_close(actual, jax.tree.map(lambda *x: np.stack(x), *expected))


@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("float8_e4m3fn", "bfloat16")])
def test_mixed_dtypes(dtypes):
    (hidden, kernel, _), targets, mask = draw_head_batch(11)
    hidden, kernel = hidden.astype(dtypes[0]), kernel.astype(dtypes[1])
    expected = oracle.nll(oracle.head(hidden, kernel, None, mask), targets, mask)
    assert_close(jppl.token_nll(jppl.Head(hidden, kernel), targets, mask), expected, 1e-6)


@pytest.mark.long
@pytest.mark.optimised
def test_bfloat16_at_gpt2_size_has_float32_accuracy():
    arrays, targets, mask = draw_head_batch(12, (2048,), 768, 50257, "bfloat16", scored=1)
    hidden, kernel = arrays[0], arrays[1] / 8
    parts = zip(np.split(hidden, 8), np.split(targets, 8), np.split(mask, 8), strict=True)
    wide = oracle.to_float64(kernel)
    expected = np.mean([oracle.nll(oracle.to_float64(h) @ wide, t, m) for h, t, m in parts])
    assert_close(jppl.cross_entropy(jppl.Head(hidden, kernel), targets)[0], expected, 1e-6)


@pytest.mark.long
def test_accumulated_micro_batches_give_the_full_batch_update():
    (hidden, kernel, bias), targets, _ = draw_head_batch(13, (4, 27), scored=1)
    mask = np.arange(27) < np.array([[27], [4], [0], [25]])
    params, optimizer = (kernel, bias), optax.sgd(0.1, momentum=0.9)

    @jax.jit
    def gradient(hidden, targets, mask, denominator=None):
        def loss(params):
            head = jppl.Head(hidden, *params)
            return jppl.cross_entropy(head, targets, mask, denominator=denominator)

        return jax.grad(loss, has_aux=True)(params)

    big, big_tally = gradient(hidden, targets, mask)
    parts, tallies = zip(*map(gradient, hidden, targets, mask, [mask.sum()] * 4), strict=True)
    summed = jax.tree.map(lambda *x: sum(x), *parts)
    state = optimizer.init(params)
    assert_close(optimizer.update(summed, state)[0], optimizer.update(big, state)[0], 1e-6)
    assert sum(tallies).summary() == pytest.approx(big_tally.summary(), rel=1e-6, nan_ok=True)


def test_a_weight_of_zero_removes_an_impossible_target():
    loss, tally = jppl.cross_entropy([[0, -np.inf], [0, 0]], [1, 0], weights=[0, 1])
    assert loss == pytest.approx(np.log(2)) and tally.mean_nll == np.inf


def test_logits_to_sample_from():
    (hidden, kernel, bias), _, mask = draw_head_batch(14, dtype="bfloat16", scored=1)
    transform = {"scale": 1.3, "softcap": 11.0, "vocab_size": 659}
    actual = jppl.Head.tied(hidden, kernel.T, bias, **transform).logits()
    assert_close(actual, oracle.head(hidden, kernel, bias, mask, **transform), 1e-6)


def test_logits_from_lists_and_numpy():
    assert_array_equal(jppl.Head([[1, 2]], np.eye(2), np.ones(2)).logits(), [[2, 3]])


def test_precision_reaches_every_matmul():
    head = jppl.Head(jnp.ones((2, 3)), jnp.ones((3, 5)), precision="high")
    program = jax.make_jaxpr(jax.grad(lambda h: jppl.cross_entropy(h, [0, 1])[0]))(head)
    dots = [e for e, _ in iter_equations(program.jaxpr) if e.primitive.name == "dot_general"]
    assert {e.params["precision"] for e in dots} == {(jax.lax.Precision.HIGH,) * 2}


@pytest.mark.backends("cpu", "accelerator")
def test_every_count_of_scored_tokens(backend):
    arrays, targets, _ = draw_head_batch(9, scored=1)
    masks = np.random.default_rng(0).permutation(39).reshape(3, 13) < np.arange(40)[:, None, None]

    def actual(arrays, mask):
        return jppl.cross_entropy(jppl.Head(*arrays), targets, mask, denominator=1)[0]

    def expected(arrays, mask):
        return oracle.nll(oracle.head(*arrays, mask, jnp), targets, mask, jnp).sum()

    def for_each_mask(fn):
        return lambda arrays: jax.lax.map(lambda mask: jax.grad(fn)(arrays, mask), masks)

    both = (
        jax.jit(for_each_mask(actual))(arrays),
        oracle.call_in_float64(for_each_mask(expected), arrays),
    )
    for gradients, exact in zip(*jax.device_get(both), strict=True):
        assert_close(list(gradients), list(exact))
