"""A vocabulary that the caller's own `shard_map` or `pmap` has split."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from numpy.testing import assert_allclose

import jppl
import statistics_table as table
from support import cases, make_mesh

ROW, TARGETS, MASK = np.zeros((1, 4), np.float32), np.array([0], np.int32), np.array([True])
SPLIT = P(None, "model")
KINDS = {
    "logits": lambda row, axis=None: jppl.Logits(row, vocab_axis=axis),
    "probs": lambda row, axis=None: jppl.Probs(jnp.exp(row) / 4, vocab_axis=axis),
    "head": lambda row, axis=None: jppl.Head(jnp.ones((1, 1)), row, vocab_axis=axis),
}
LOSSES = {
    "token_nll": lambda prediction: jppl.token_nll(prediction, TARGETS).sum(),
    "cross_entropy": lambda prediction: jppl.cross_entropy(prediction, TARGETS)[0],
    "token_entropy": lambda prediction: jppl.token_entropy(prediction, MASK).sum(),
    "token_kl": lambda prediction: jppl.token_kl(prediction, prediction, MASK).sum(),
}


def run_on_shards(fn, out_specs=None, **options):
    mesh = make_mesh("auto", model=2)
    return jax.shard_map(fn, mesh=mesh, in_specs=SPLIT, out_specs=out_specs or P(), **options)


def make_shard_loss(kind, name):
    return lambda row: LOSSES[name](KINDS[kind](row, "model"))


@pytest.mark.parametrize("order", ["outside", "inside", "pmap"])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_gradient_that_could_come_out_scaled_is_rejected(kind, name, order):
    loss = make_shard_loss(kind, name)
    with pytest.raises(ValueError, match=r"scaled by the number of shards.*check_vma=True"):
        if order == "outside":
            jax.jit(jax.grad(run_on_shards(loss, check_vma=False))).trace(ROW)
        elif order == "inside":
            jax.jit(run_on_shards(jax.grad(loss), SPLIT, check_vma=False)).trace(ROW)
        else:
            jax.pmap(jax.grad(loss), "model", backend="cpu")(ROW.reshape(2, 1, 2))


@pytest.mark.parametrize("kind", KINDS)
def test_values_need_no_tracked_types(kind):
    def losses(row):
        return jnp.stack([make_shard_loss(kind, name)(row) for name in LOSSES])

    expected = [math.log(4)] * 3 + [0]
    assert_allclose(jax.jit(run_on_shards(losses, check_vma=False))(ROW), expected, rtol=1e-6)
    mapped = jax.pmap(make_shard_loss(kind, "token_nll"), "model", backend="cpu")
    assert_allclose(mapped(ROW.reshape(2, 1, 2)), math.log(4), rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "name"),
    cases(
        [("logits", "token_nll"), ("head", "token_nll"), ("head", "cross_entropy")],
        [("logits", "token_nll")],
    ),
)
def test_two_derivatives_in_both_orders_with_tracked_types(kind, name):
    loss = make_shard_loss(kind, name)

    @jax.jit
    def results(row, direction):
        gradients = jax.grad(run_on_shards(loss)), run_on_shards(jax.grad(loss), SPLIT)
        return [jax.jvp(gradient, (row,), (direction,)) for gradient in gradients]

    for gradient, along in results(ROW, np.eye(1, 4, dtype=np.float32)):
        assert_allclose(gradient, [[-0.75, 0.25, 0.25, 0.25]], rtol=1e-6)
        assert_allclose(along, np.array([[3, -1, -1, -1]]) / 16, rtol=1e-6)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_shard_with_no_vocab_axis_is_rejected(kind, name):
    fn = run_on_shards(lambda row: LOSSES[name](KINDS[kind](row))[None], P("model"))
    with pytest.raises(ValueError, match=r"looks like a vocabulary shard.*vocab_axis='model'"):
        jax.jit(fn).trace(ROW)


@pytest.mark.parametrize("name", table.TABLE)
def test_no_statistic_takes_a_shard_for_whole_rows(name):
    def trace(axis, reference_axis):
        def fn(row):
            reference = jppl.Logits(-row, vocab_axis=reference_axis)
            given = table.Arguments(TARGETS, TARGETS[None], TARGETS, reference)
            statistic = table.TABLE[name].build(given)
            targets = TARGETS if statistic.needs_targets else None
            return jppl.token_stats(KINDS["logits"](row, axis), targets, MASK, stats=statistic)

        jax.jit(run_on_shards(fn, P("model"))).trace(np.zeros((1, 12), np.float32))

    with pytest.raises(ValueError, match="looks like a vocabulary shard"):
        trace(None, None)
    if name not in table.GROUPS["tiles"]:
        with pytest.raises(ValueError, match=r"needs full rows.*gather the columns"):
            trace("model", "model")


@pytest.mark.parametrize("kind", KINDS)
def test_the_advice_for_gathered_columns_leads_to_the_right_value(kind):
    def nll(**options):
        def fn(row):
            whole = jax.lax.all_gather(row, "model", axis=1, tiled=True, **options)
            return jppl.token_nll(KINDS[kind](whole), TARGETS)

        return jax.jit(run_on_shards(fn, P("model")))(ROW)

    advice = r"If you gathered them.*all_gather\(\.\.\., to='invarying'\)` and no `vocab_axis`"
    with pytest.raises(ValueError, match=advice):
        nll()
    assert_allclose(nll(to="invarying"), math.log(4), rtol=1e-6)


def test_the_advice_for_whole_rows_that_differ_leads_to_their_values():
    def fn(row):
        return jppl.token_nll(row, jax.lax.pcast(TARGETS, "model", to="varying"))

    actual = jax.jit(run_on_shards(fn, P("model")))(np.log(np.array([[1, 1, 1, 3]], np.float32)))
    assert_allclose(actual, np.log([2, 4]), rtol=1e-6)
