"""Predictions are frozen dataclasses and pytrees, whose token axes can be indexed."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jppl
import oracle
from support import LoraHead, assert_close, draw_head_batch

HIDDEN, KERNEL, VALUES, TEMPERATURE = (
    np.random.default_rng(0).uniform(0.5, 2, shape).astype(np.float32)
    for shape in [(2, 5, 3), (3, 7), (2, 5, 7), (2, 5)]
)
KINDS = {
    "logits": jppl.Logits(VALUES, scale=2, temperature=TEMPERATURE[:, 0], vocab_size=6),
    "probs": jppl.Probs(VALUES / VALUES.sum(-1, keepdims=True)),
    "head": jppl.Head(HIDDEN, KERNEL, KERNEL[0], softcap=9, temperature=TEMPERATURE),
    "tied": jppl.Head.tied(HIDDEN, KERNEL.T, scale=np.array(2, np.float32), precision="highest"),
    "lora": LoraHead(HIDDEN, KERNEL, KERNEL[:, :2], KERNEL[:2], temperature=0.5),
}


@pytest.mark.parametrize("name", KINDS)
def test_is_a_frozen_pytree(name):
    prediction = KINDS[name]
    for copy in (jax.jit(lambda x: x)(prediction), dataclasses.replace(prediction)):
        assert isinstance(copy, jppl.Prediction)
        jax.tree.map(assert_array_equal, copy, prediction)  # This compares the static fields too.
    with pytest.raises(dataclasses.FrozenInstanceError):
        prediction.vocab_size = 3
    with pytest.raises(TypeError):
        list(prediction)


@pytest.mark.parametrize("name", KINDS)
def test_indexing_picks_tokens(name):
    prediction, s = KINDS[name], np.s_
    indices = [s[:, :3], s[1], s[1, -1], s[..., 2], s[None], s[[1, 0, 1]], TEMPERATURE > 1]
    whole, parts = jax.jit(
        lambda prediction: (prediction.logits(), [prediction[i].logits() for i in indices])
    )(prediction)
    for index, part in zip(indices, parts, strict=True):
        index = (*index, slice(None)) if isinstance(index, tuple) else index
        assert_allclose(part, np.asarray(whole)[index], rtol=1e-6)


def test_replace_changes_the_result_and_checks_it():
    head = KINDS["head"]
    for temperature in (2.0, np.array(2, np.float32)):
        warm = dataclasses.replace(head, temperature=temperature)
        expected = oracle.logits(HIDDEN @ KERNEL + KERNEL[0], softcap=9) / 2
        assert_allclose(warm.logits(), expected, rtol=1e-6)
    assert len(jax.tree.leaves(dataclasses.replace(warm, temperature=2.0))) == 3
    assert dataclasses.replace(KINDS["tied"], softcap=3).vocab_first
    with pytest.raises(ValueError, match="`temperature` is 0"):
        dataclasses.replace(head, temperature=0)


def test_repr_gives_shapes_and_the_options_that_are_set():
    assert repr(KINDS["probs"]) == "Probs(values=float32[2, 5, 7])"
    assert repr(jppl.Head(HIDDEN, KERNEL, softcap=9, temperature=TEMPERATURE)) == (
        "Head(hidden=float32[2, 5, 3], kernel=float32[3, 7], softcap=9.0, "
        "temperature=float32[2, 5])"
    )


def test_a_custom_float16_prediction_keeps_its_gradient_under_loss_scaling():
    (hidden, kernel, _), targets, _ = draw_head_batch(0, dtype="float16", scored=1)
    down, up = jnp.zeros((24, 2), "float16"), jnp.zeros((2, 701), "float16")

    def scaled(hidden):
        prediction = LoraHead(hidden, kernel, down, up)
        return 2.0**24 * jppl.cross_entropy(prediction, targets, denominator=2.0**24)[0]

    def expected(hidden):
        return oracle.nll(hidden @ oracle.to_float64(kernel), targets, xp=jnp).sum()

    assert_close(jax.jit(jax.grad(scaled))(hidden), oracle.gradient(expected, hidden)[0], 1e-3)
