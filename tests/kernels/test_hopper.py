"""The Hopper back end against the float64 oracle. On a GPU the inputs are larger."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jppl
import oracle
from jppl.stats import NLL, Correct, Entropy, LogSumExp, MaxLogit, TopK
from kernel_support import HAS_HOPPER, use_kernel
from statistics_table import KERNEL_STATISTICS, TABLE, Arguments
from support import assert_close, cases

# No size is a multiple of a tile's. On a GPU, every cluster has several tiles.
TOKENS, HIDDEN_SIZE, VOCAB = (3001, 328, 7977) if HAS_HOPPER else (70, 72, 301)
STATS = NLL(), Entropy(), LogSumExp(), MaxLogit(), Correct()
PLAIN, EVERY_OPTION = {}, {"scale": 0.9, "softcap": 20.0, "vocab_size": VOCAB - 70}


def make_head(arrays, tied=False, **options):
    hidden, kernel, bias, temperature = arrays
    options |= {"temperature": temperature, "implementation": "mosaic_gpu"}
    if tied:
        return jppl.Head.tied(hidden, kernel.T, bias, **options)
    return jppl.Head(hidden, kernel, bias, **options)


def compute_logits(arrays, mask, xp=np, vocab_size=None, **options):
    hidden, kernel, bias, temperature = arrays
    kernel, bias = kernel[:, :vocab_size], None if bias is None else bias[:vocab_size]
    temperature = None if temperature is None else xp.where(mask, temperature, 1)
    return oracle.head(hidden, kernel, bias, mask, xp, temperature=temperature, **options)


def draw_batch(seed, options=PLAIN, scored_fraction=0.7, logit_std=3.0, token_count=TOKENS):
    """Half of the targets are the argmax. Unscored tokens and padding columns hold NaN."""
    rng, vocab_size = np.random.default_rng(seed), options.get("vocab_size", VOCAB)
    hidden = rng.normal(size=(token_count, HIDDEN_SIZE))
    kernel = rng.normal(size=(HIDDEN_SIZE, VOCAB)) * logit_std / HIDDEN_SIZE**0.5
    argmax = (hidden @ kernel[:, :vocab_size]).argmax(-1)
    targets = np.where(
        rng.random(token_count) < 0.5, argmax, rng.integers(0, vocab_size, token_count)
    )
    mask = rng.random(token_count) < scored_fraction
    bias, temperature = rng.normal(size=VOCAB), rng.uniform(0.7, 1.5, token_count)
    hidden[~mask] = kernel[:, vocab_size:] = bias[vocab_size:] = temperature[~mask] = np.nan
    extras = (bias.astype("float32"), temperature.astype("float32")) if options else (None, None)
    arrays = hidden.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16), *extras
    return arrays, np.where(mask, targets, 10**9).astype("int32"), mask


@pytest.mark.parametrize(("tied", "options"), [(False, PLAIN), (True, EVERY_OPTION)])
def test_statistics_match_float64(tied, options):
    arrays, targets, mask = draw_batch(0, options)
    with use_kernel():
        head = make_head(arrays, tied, **options)
        actual = jax.device_get(jppl.token_stats(head, targets, mask, stats=KERNEL_STATISTICS))
    z, arguments = compute_logits(arrays, mask, **options), Arguments(targets * mask, *[None] * 3)
    for name, values in actual.items():
        formula = functools.partial(TABLE[name].formula, g=arguments)
        assert_close(values, oracle.call_in_float64(formula, z) * mask, 1e-6)


def test_top_k_breaks_ties_by_id():
    (hidden, kernel, *_), _, mask = draw_batch(1)
    arrays = np.round(hidden), np.round(kernel * 2), None, None  # Integer logits.
    with use_kernel():
        ids, log_probs = jax.device_get(
            jppl.token_stats(make_head(arrays), None, mask, stats=TopK(2))
        )
    z = compute_logits(arrays, mask)
    expected = np.argsort(-z, -1, kind="stable")[:, :2]
    assert_array_equal(ids, np.where(mask[:, None], expected, -1))
    assert_close(log_probs, np.take_along_axis(oracle.log_probs(z), expected, -1) * mask[:, None])


def compute_loss(name, head, targets, mask):
    if name == "cross_entropy":
        return jppl.cross_entropy(head, targets, mask, z_loss=0.01)[0]
    if name == "smoothing":
        return jppl.cross_entropy(head, targets, mask, label_smoothing=0.1)[0]
    if name == "entropy bonus":
        return jppl.token_loss(head, targets, mask, stats=STATS, fn=lambda v: v[0] - 0.3 * v[1])[0]
    if name == "token_nll":
        return (jppl.token_nll(head, targets, mask) ** 2).sum()
    nll, entropy = jppl.token_stats(head, targets, mask, stats=(NLL(), Entropy()))
    return (nll * entropy).sum()


def compute_expected_loss(name, z, targets, mask):
    nll, entropy = oracle.nll(z, targets, mask, jnp), oracle.entropy(z, mask, jnp)
    return {
        "cross_entropy": oracle.loss(z, targets, mask, z_loss=0.01, xp=jnp),
        "smoothing": oracle.loss(z, targets, mask, label_smoothing=0.1, xp=jnp),
        "entropy bonus": (nll - 0.3 * entropy).sum() / mask.sum(),
        "token_nll": (nll**2).sum(),
        "token_stats": (nll * entropy).sum(),
    }[name]


def make_step(name, tied, options, trained_count):
    """Differentiates the first `trained_count` of hidden, kernel, bias and temperature."""

    def compute_total(trained, frozen, targets, mask):
        return compute_loss(name, make_head((*trained, *frozen), tied, **options), targets, mask)

    def run_step(arrays, *batch):
        split = arrays[:trained_count], arrays[trained_count:]
        return jax.value_and_grad(compute_total)(*split, *batch)

    return jax.jit(run_step)


def assert_step_matches(actual, name, options, arrays, targets, mask):
    def compute_total(arrays):
        return compute_expected_loss(
            name, compute_logits(arrays, mask, jnp, **options), targets, mask
        )

    loss, grads = oracle.call_in_float64(jax.value_and_grad(compute_total), arrays)
    assert_close(actual[0], loss, 1e-6)
    assert_close(actual[1], grads[: len(actual[1])], 6e-3)


OPTIONS = {"plain": PLAIN, "every option": EVERY_OPTION, "no soft-cap": {"vocab_size": VOCAB - 3}}
STEPS = [
    ("cross_entropy", "untied", "plain", 2),
    ("token_nll", "tied", "every option", 3),
    ("entropy bonus", "tied", "no soft-cap", 4),
    ("smoothing", "untied", "every option", 4),
    ("smoothing", "tied", "no soft-cap", 3),
    ("token_nll", "untied", "plain", 1),
    ("token_stats", "untied", "no soft-cap", 3),
    ("token_stats", "tied", "every option", 3),
]


@pytest.mark.parametrize(("name", "layout", "options", "trained_count"), cases(STEPS, STEPS[:4]))
def test_gradients_match_float64(name, layout, options, trained_count):
    options = OPTIONS[options]
    batch = draw_batch(2, options)
    with use_kernel():
        actual = jax.device_get(make_step(name, layout == "tied", options, trained_count)(*batch))
    assert_step_matches(actual, name, options, *batch)


def test_blocks_of_rows_add_up():
    batch = draw_batch(3, scored_fraction=0.9, token_count=max(TOKENS, 300))
    with use_kernel(max_block_bytes=1):
        actual = jax.device_get(make_step("cross_entropy", True, PLAIN, 2)(*batch))
    assert_step_matches(actual, "cross_entropy", PLAIN, *batch)


@functools.cache
def make_weighted_step():
    def compute_total(hidden, kernel, bias, targets, mask, weights):
        nll = jppl.token_nll(make_head((hidden, kernel, bias, None)), targets, mask)
        return jnp.where(jnp.isinf(nll), 0, nll * weights).sum(), nll

    return jax.jit(jax.grad(compute_total, (0, 1), has_aux=True))


def run_extreme_step(logits, targets, mask=True, weights=1.0, bias=0.0):
    """The hidden states are the identity, so row `i` of the kernel's gradient is token `i`'s."""
    arrays = (
        np.eye(64, dtype=jnp.bfloat16),
        logits.astype(jnp.bfloat16),
        np.float32(bias + 0 * logits[0]),
    )
    per_token = (np.full(64, x, dtype) for x, dtype in ((mask, bool), (weights, "float32")))
    with use_kernel():
        return jax.device_get(make_weighted_step()(*arrays, targets.astype("int32"), *per_token))


@pytest.mark.parametrize("scale", cases([1.0, 1e-24, 1e24], [1.0, 1e-24]))
def test_each_row_is_accurate_from_tiny_to_huge_nlls(scale):
    rng = np.random.default_rng(0)
    logits, targets = rng.normal(size=(64, VOCAB)), rng.integers(0, VOCAB, 64)
    margins = np.resize([34, 20, 5, 0, -20, -35, -45, -400], 64)
    logits[np.arange(64), targets] = margins
    # A small scale underflows beside a large NLL, but beside a tiny one in float32 itself.
    weights = np.where(margins > 10, 1, scale)
    (_, kernel_grad), nll = run_extreme_step(logits, targets, weights=weights)
    z, is_target = (
        oracle.to_float64(logits.astype(jnp.bfloat16)),
        np.arange(VOCAB) == targets[:, None],
    )
    odds = np.where(is_target, 0, np.exp(z - z[is_target][:, None]))
    total = odds.sum(-1, keepdims=True)
    assert_allclose(nll, np.log1p(total[:, 0]), rtol=3e-6)
    assert nll.min() < 1e-10 and nll.max() > 300
    expected = np.where(is_target, -total, odds) / (1 + total) * weights[:, None]
    for actual_row, expected_row in zip(kernel_grad, expected, strict=True):
        assert_close(actual_row, expected_row, 3 * 2**-8)


def test_entropy_gradient_of_a_confident_token():
    logits = np.random.default_rng(0).normal(size=(64, VOCAB))
    logits[:, -1] = np.linspace(12, 14, 64)  # Not among the columns that estimate the shift.

    def compute_total(kernel):
        head = make_head((np.eye(64, dtype=jnp.bfloat16), kernel, None, None))
        return jppl.token_entropy(head).sum()

    with use_kernel():
        actual = jax.device_get(jax.jit(jax.grad(compute_total))(logits.astype(jnp.bfloat16)))
    z = oracle.to_float64(logits.astype(jnp.bfloat16))
    log_probs = oracle.log_probs(z)
    expected = -np.exp(log_probs) * (log_probs + oracle.entropy(z)[:, None])
    assert_allclose(oracle.to_float64(actual), expected, rtol=3 * 2**-8)


def test_infinite_logits_and_a_minus_inf_target():
    logits, bias = np.zeros((64, VOCAB)), np.where(np.arange(VOCAB) < 200, -np.inf, 0)
    targets = np.where(np.arange(64) == 0, 5, 250)
    (hidden_grad, kernel_grad), nll = run_extreme_step(logits, targets, bias=bias)
    assert_allclose(nll, [np.inf] + [np.log(VOCAB - 200)] * 63, rtol=1e-6)
    assert not hidden_grad.any() and not kernel_grad[0].any() and not kernel_grad[:, :200].any()
    assert_allclose(oracle.to_float64(kernel_grad[1:, 200]), 1 / (VOCAB - 200), rtol=2**-7)


@pytest.mark.parametrize("value", cases([np.inf, "all -inf", "nan"], ["nan"]))
def test_invalid_logits_give_nan(value):
    bias = (
        np.full(VOCAB, -np.inf) if value == "all -inf" else np.pad([float(value)], (VOCAB - 1, 0))
    )
    mask = np.arange(64) < 50
    grads, nll = run_extreme_step(np.zeros((64, VOCAB)), np.arange(64), mask, bias=bias)
    assert_array_equal(nll, np.where(mask, np.nan, 0))
    assert all(np.isnan(oracle.to_float64(x)).any() for x in grads)


def test_nothing_scored_gives_zeros():
    grads, nll = run_extreme_step(np.full((64, VOCAB), np.nan), np.arange(64), mask=False)
    assert not nll.any() and not any(x.any() for x in grads)


TRANSFORMS = {
    "vmap": lambda f: lambda *batch: jax.vmap(f)(*batch).sum(),
    "scan": lambda f: lambda *batch: jax.lax.map(lambda x: f(*x), batch).sum(),
    "checkpoint": lambda f: lambda *batch: jax.checkpoint(f)(*batch),
}


@pytest.mark.parametrize("transform", cases(TRANSFORMS, ["vmap"]))
def test_gradient_through_transformations(transform):
    arrays, targets, mask = draw_batch(4, token_count=TOKENS // 2 * 2)

    def compute_total(hidden, kernel):
        def compute_part(hidden, targets, mask):
            return compute_loss("token_nll", make_head((hidden, kernel, None, None)), targets, mask)

        batch = (x.reshape(2, -1, *x.shape[1:]) for x in (hidden, targets, mask))
        return TRANSFORMS[transform](compute_part)(*batch)

    with use_kernel(emulated=transform == "checkpoint"):
        actual = jax.device_get(jax.jit(jax.value_and_grad(compute_total, (0, 1)))(*arrays[:2]))
    assert_step_matches(actual, "token_nll", PLAIN, arrays, targets, mask)
