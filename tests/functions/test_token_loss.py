"""`token_loss` with a function of the user's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jppl
import oracle
from jppl._backends.selection import use_backend
from jppl.stats import NLL, Correct, Custom, Entropy
from support import BACKENDS, assert_close, assert_no_compilation, cases, draw_head_batch


def policy(values, old, advantages, bonus):
    """Its gradients are NaN where `old` is 0 or 1, which an unscored token must not pass on."""
    ratio = jnp.exp(-values["nll"]) / (old * (1 - old)) ** bonus[1]
    clipped = jnp.minimum(ratio * advantages[0], ratio.clip(0.8, 1.2) * advantages[1])
    return -clipped - bonus[0] * values["entropy"] + values["power"] + values["hit"] * old


def power_sum(log_probs, old, power):
    return jnp.exp(power * log_probs).sum(-1) * jnp.log(1 - old)


def draw_inputs(seed, scored=0.7):
    """Every float array that has the token axes holds NaN under the mask."""
    (hidden, kernel, _), targets, mask = draw_head_batch(seed, (4, 11), scored=scored)
    rng = np.random.default_rng(seed)
    old, weights = np.where(mask, rng.uniform(0.2, 0.8, (2, *mask.shape)), np.nan)
    advantages = np.where(mask[..., None], rng.normal(size=(*mask.shape, 2)), np.nan)
    floats = {"hidden": hidden, "kernel": kernel, "old": old, "advantages": advantages}
    floats |= {"weights": weights, "bonus": [0.1, 0.5], "power": 1.5}
    return {name: np.asarray(x, np.float32) for name, x in floats.items()}, targets, mask


def compute_actual(kind, x, targets, mask, denominator):
    prediction = jppl.Head(x["hidden"], x["kernel"])
    if kind == "logits":
        prediction = oracle.head(x["hidden"], x["kernel"], None, mask, jnp)
        prediction = jnp.where(mask[..., None], prediction, jnp.nan)
    stats = {"nll": NLL(), "entropy": Entropy(), "hit": Correct()}
    stats["power"] = Custom(lambda *args: power_sum(*args, x["power"]), x["old"])
    loss, (tally, values) = jppl.token_loss(
        prediction,
        targets,
        mask,
        stats=stats,
        fn=lambda *args: policy(*args, x["bonus"]),
        args=(x["old"], x["advantages"]),
        weights=x["weights"],
        denominator=denominator,
    )
    # Neither of these may add to a gradient.
    logged = values["entropy"].sum() + tally.total_nll
    return loss + (logged - jax.lax.stop_gradient(logged)), tally


def expected(x, targets, mask):
    z = oracle.head(x["hidden"], x["kernel"], None, mask, jnp)[mask]
    old, weights, targets = x["old"][mask], x["weights"][mask], targets[mask]
    values = {"nll": oracle.nll(z, targets, xp=jnp), "entropy": oracle.entropy(z, xp=jnp)}
    values["power"] = power_sum(oracle.log_probs(z, jnp), old, x["power"])
    values["hit"] = z.argmax(-1) == targets
    losses = policy(values, old, x["advantages"][mask].T, x["bonus"])
    return (weights * losses).sum() / jax.lax.stop_gradient(weights.sum())


@functools.cache
def exact():
    x, targets, mask = draw_inputs(0)
    return oracle.call_in_float64(jax.value_and_grad(lambda x: expected(x, targets, mask)), x)


@pytest.mark.parametrize(
    ("kind", "name"),
    cases(
        [("head", "cpu"), ("head", "accelerator"), ("head", "default"), ("logits", "cpu")],
        [("head", "cpu"), ("logits", "cpu")],
    ),
)
def test_gradients_micro_batches_and_nothing_scored(subtests, kind, name):
    step = jax.jit(jax.value_and_grad(functools.partial(compute_actual, kind), has_aux=True))

    def run(x, targets, mask, denominator):
        with use_backend(BACKENDS[name]):
            return jax.device_get(step(x, targets, mask, np.float32(denominator)))

    x, targets, mask = draw_inputs(0)
    denominator = x["weights"][mask].sum()
    (loss, tally), gradients = run(x, targets, mask, denominator)
    with subtests.test("float64"):
        assert_close(loss, exact()[0], 1e-6, floor=1)  # Terms of about 1 cancel in it.
        assert_close(gradients, exact()[1])
        plain = oracle.loss(oracle.head(x["hidden"], x["kernel"], None, mask), targets, mask)
        assert_close(tally.mean_nll, plain, 1e-6)
    with subtests.test("micro-batches"):
        # One of the parts is empty, and one holds a single token.
        part_of = np.digitize(np.cumsum(mask).reshape(mask.shape), [2, 20])
        parts = [run(x, targets, mask & (part_of == i), denominator) for i in range(4)]
        summed = jax.tree.map(lambda *x: sum(x), *((loss, each) for (loss, _), each in parts))
        assert_close(summed, (loss, gradients))
        assert sum(tally for (_, tally), _ in parts).tokens == mask.sum()
    with subtests.test("nothing scored"):
        (loss, tally), gradients = run(*draw_inputs(0, scored=0), 0)
        assert loss == 0 and tally.tokens == 0
        assert not [name for name, gradient in gradients.items() if gradient.any()]
    for denominator in (-1, np.nan):
        with subtests.test(denominator=denominator):
            assert np.isnan(run(x, targets, mask, denominator)[0][0])


LOGITS, TARGETS = np.zeros((3, 4), np.float32), np.zeros(3, np.int32)
HEAD = jppl.Head(np.ones((3, 2), np.float32), np.ones((2, 4), np.float32))


def test_without_targets_there_is_no_tally():
    loss, (tally, values) = jppl.token_loss(
        HEAD, None, [1, 1, 0], stats=[Entropy()], fn=lambda v, n: v[0] * n, args=([1.0, 3, 9],)
    )
    assert tally is None and loss == pytest.approx(2 * np.log(4))
    assert_allclose(values, [[np.log(4), np.log(4), 0]], rtol=1e-6)


def test_an_invalid_token_is_not_hidden_by_the_function():
    def loss(head):
        return jppl.token_loss(head, [0, 9, 0], stats=NLL(), fn=lambda x: jnp.where(x > 1, x, 0))[0]

    value, gradient = jax.jit(jax.value_and_grad(loss))(HEAD)
    assert np.isnan(value) and np.isnan(gradient.kernel).any()


def make_closure_loss(place, fn):
    """The mean of `fn(log 4)`, with `fn` in one of the two places that take a user's function."""
    if place == "fn":
        return jppl.token_loss(LOGITS, TARGETS, stats=NLL(), fn=fn)[0]
    return np.mean(jppl.token_stats(LOGITS, None, stats=Custom(lambda row: fn(-row[0]))))


@pytest.mark.parametrize("place", ["fn", "Custom"])
@pytest.mark.parametrize(
    "held", cases(["number", "numpy", "jax", "branch", "rule"], ["number", "numpy"])
)
def test_a_closure_is_never_stale(place, held):
    state = {"numpy": np.zeros(2, np.float32)}

    def by_rule(x):
        number = state["number"]
        scaled = jax.custom_jvp(lambda x: x * number)
        scaled.defjvps(lambda tangent, *_: tangent * number)
        return scaled(x)

    fn = {
        "number": lambda x: x * state["number"],
        "numpy": lambda x: (x * state["numpy"]).sum(),
        "jax": lambda x: x * state["jax"],
        "branch": lambda x: jax.lax.cond(x > 0, lambda: (x * state["numpy"]).sum(), lambda: x),
        "rule": by_rule,
    }[held]
    for factor in (2.0, 3.0):
        state["numpy"][0] = factor
        state |= {"number": factor, "jax": jnp.float32(factor)}
        assert make_closure_loss(place, fn) == pytest.approx(factor * np.log(4))


def test_a_derivative_rule_in_a_closure_is_never_stale():
    def gradient(factor):
        scaled = jax.custom_jvp(lambda x: x)
        scaled.defjvps(lambda tangent, *_: tangent * factor)
        return jax.grad(lambda z: jppl.token_loss(z, TARGETS, stats=NLL(), fn=scaled)[0])(LOGITS)

    assert_array_equal(gradient(2.0), 2 * gradient(1.0))


FRESH = {
    "clip": lambda array: lambda x: jnp.where(x > 0, jnp.exp(x).clip(0.8, 1.2), 0) * 0.1,
    "array": lambda array: lambda x: x * array,
    "softplus": lambda array: lambda x: jax.nn.softplus(x) + jax.nn.relu(x) + jnp.logaddexp(x, 0),
    "cond": lambda array: lambda x: jax.lax.cond(x > 0, lambda: x, lambda: -x),
}


@pytest.mark.parametrize("place", ["fn", "Custom"])
@pytest.mark.parametrize("name", FRESH)
def test_an_equal_fresh_lambda_compiles_nothing(caplog, place, name):
    first, second = jnp.float32(2), jnp.float32(3)
    make_closure_loss(place, FRESH[name](first))
    with assert_no_compilation(caplog):
        make_closure_loss(place, FRESH[name](second))
    with pytest.raises(AssertionError), assert_no_compilation(caplog):
        jax.jit(lambda: 0)()


def test_weights_of_both_signs_need_a_denominator():
    """Their sum is no count: here it is 1, which would triple the mean."""
    logits, targets, weights = jnp.zeros((3, 4)), [0, 1, 2], jnp.array([1.0, -1.0, 1.0])
    step = jax.value_and_grad(jppl.cross_entropy, has_aux=True)
    (loss, _), gradient = step(logits, targets, weights=weights)
    assert np.isnan(loss) and np.isnan(gradient).all()
    (loss, _), _ = step(logits, targets, weights=weights, denominator=3)
    assert loss == pytest.approx(np.log(4) / 3)
    (loss, _), _ = step(logits, targets, [1, 0, 1], weights=weights)
    assert loss == pytest.approx(np.log(4))


@pytest.mark.parametrize(
    "groups", [[0, 2, 0], np.arange(39).reshape(3, 13) % 3], ids=["sequence", "token"]
)
def test_groups_change_only_the_tally(groups):
    arrays, targets, mask = draw_head_batch(0)
    head, options = jppl.Head(*arrays), {"groups": groups, "num_groups": 3}
    nll = oracle.nll(oracle.head(*arrays, mask), targets, mask)
    ids = np.broadcast_to(np.reshape(groups, (3, -1)), mask.shape)
    step = jax.value_and_grad(jppl.cross_entropy, has_aux=True)
    (loss, tally), gradient = step(head, targets, mask, **options)
    (ungrouped_loss, _), ungrouped_gradient = step(head, targets, mask)
    assert_close((loss, gradient), (ungrouped_loss, ungrouped_gradient), 1e-6)
    for each in (
        tally,
        jppl.token_loss(head, targets, mask, stats=Entropy(), fn=abs, **options)[1][0],
        jppl.Tally.from_token_nll(nll, mask, **options),
    ):
        assert each.tokens == np.bincount(ids[mask], minlength=3).tolist()
        assert_close(each.total_nll, np.bincount(ids[mask], nll[mask], 3), 1e-6)


def test_a_group_id_out_of_range_invalidates_only_the_tally():
    loss, tally = jppl.cross_entropy(LOGITS, TARGETS, groups=[0, 5, 0], num_groups=2)
    assert loss == pytest.approx(np.log(4))
    with pytest.raises(ValueError, match=r"position 1 .* group id"):
        tally.summary()
