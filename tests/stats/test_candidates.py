"""`NLL(candidates)`: the NLL under the distribution that a top-k or top-p sampler used."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jppl
import oracle
import statistics_table as table
from jppl.stats import NLL, Entropy
from support import UNOPTIMIZED, LoraHead, array, assert_close, cases, draw_head_batch

(HIDDEN, KERNEL, BIAS), TARGETS, MASK = draw_head_batch(0)
rng = np.random.default_rng(0)
# With padding, duplicates, a target that is listed for some tokens, and garbage under the mask.
IDS = np.where(rng.random((*MASK.shape, 9)) < 0.2, -1, rng.integers(0, 690, (*MASK.shape, 9)))
IDS[..., 3], IDS[0, :, 5], IDS[~MASK] = IDS[..., 7], TARGETS[0], 10**9
COLUMNS = np.arange(690)
IS_CANDIDATE = (IDS[..., None] == COLUMNS).any(-2) | (TARGETS[..., None] == COLUMNS)
WEIGHTS = np.where(MASK, rng.normal(size=MASK.shape), 0).astype("float32")
OPTIONS = {"softcap": 9.0, "temperature": np.float32([0.7, 1, 1.5]), "vocab_size": 690}
LOGITS = oracle.head(HIDDEN, KERNEL, BIAS, MASK).astype("float32")
PREDICTIONS = {
    "head": jppl.Head(HIDDEN, KERNEL.at[:, 690:].set(np.nan), BIAS, **OPTIONS),
    "tied": jppl.Head.tied(HIDDEN, KERNEL.T[:690], scale=np.array(0.5, "float32")),
    "lora": LoraHead(HIDDEN, KERNEL, KERNEL[:, :3] / 4, KERNEL[:3], **OPTIONS),
    "logits": jppl.Logits(LOGITS, **OPTIONS),
    "probs": jppl.Probs(jax.nn.softmax(LOGITS[..., :690] / 2)),
}


def compute_expected(prediction):
    z = jnp.where(IS_CANDIDATE, table.compute_final_logits(prediction, MASK), -jnp.inf)
    nll = oracle.nll(z, TARGETS, MASK, jnp)
    return (WEIGHTS * nll**2).sum(), nll


def compute_actual(function, others, prediction):
    stats = NLL(candidates=IDS), *others
    if function == "token_stats":
        nll = jppl.token_stats(prediction, TARGETS, MASK, stats=stats)[0]
        return (WEIGHTS * nll**2).sum(), nll
    loss, (_, values) = jppl.token_loss(
        prediction,
        TARGETS,
        MASK,
        stats=stats,
        fn=lambda v: v[0] ** 2,
        weights=WEIGHTS,
        denominator=1,
    )
    return loss, values[0]


EVERY = [
    (kind, function, alone)
    for kind in PREDICTIONS
    for function in ("token_loss", "token_stats")
    for alone in (True, False)
]


@pytest.mark.parametrize(("kind", "function", "alone"), cases(EVERY, EVERY[::3]))
def test_values_and_gradients_match_float64(tiled, kind, function, alone):
    step = jax.grad(
        lambda x: compute_actual(function, () if alone else (Entropy(),), x), has_aux=True
    )
    actual = jax.jit(step)(PREDICTIONS[kind])
    expected = oracle.call_in_float64(jax.grad(compute_expected, has_aux=True), PREDICTIONS[kind])
    assert_close(actual[0], expected[0])
    assert_close(actual[1], expected[1], 1e-6)


def test_bfloat16_and_forward_mode_and_second_derivatives():
    head = jppl.Head.tied(HIDDEN, KERNEL.T[:690])
    narrow = jax.tree.map(lambda x: x.astype("bfloat16"), head)
    gradient = jax.grad(lambda x: compute_actual("token_loss", (), x)[0])
    assert_close(
        gradient(narrow), oracle.gradient(lambda x: compute_expected(x)[0], narrow)[0], 6e-3
    )

    def differentiate(loss, head):
        direction = jax.tree.map(jnp.nan_to_num, head)
        return jax.jvp(jax.value_and_grad(loss), (head,), (direction,))[1]

    actual = jax.jit(lambda x: differentiate(lambda x: compute_actual("token_loss", (), x)[0], x))(
        head
    )
    assert_close(
        actual,
        oracle.call_in_float64(lambda x: differentiate(lambda x: compute_expected(x)[0], x), head),
    )


def test_extreme_and_invalid_tokens():
    logits = np.array([[30, 0, 99], [-np.inf, 0, 0], [0, 0, 0], [0, 0, 0]], "float32")
    stats = NLL(candidates=[[1, 1], [1, 2], [-1, -1], [1, 3]])
    nll = jppl.token_stats(logits, [0, 0, 0, 0], stats=stats)
    assert_allclose(nll, [np.exp(-30), np.inf, 0, np.nan], rtol=3e-6)


def test_the_tally_is_of_the_plain_nll_or_absent():
    def compute_tally(*others, **options):
        stats = NLL(candidates=IDS), *others
        return jppl.token_loss(LOGITS, TARGETS, MASK, stats=stats, fn=sum, **options)[1][0]

    assert compute_tally() is None
    assert_close(
        compute_tally(Entropy()).mean_nll, oracle.loss(oracle.to_float64(LOGITS), TARGETS, MASK)
    )
    with pytest.raises(ValueError, match="there is no tally"):
        compute_tally(groups=0 * TARGETS, num_groups=1)


@pytest.mark.parametrize("function", ["token_loss", "token_stats"])
def test_alone_it_builds_nothing_larger_than_the_hidden_states_or_the_kernel(function):
    def compute_loss(head, targets, ids):
        if function == "token_stats":
            return jppl.token_stats(head, targets, stats=NLL(ids)).sum(), None
        return jppl.token_loss(head, targets, stats=NLL(ids), fn=lambda nll: nll)

    head = jppl.Head(array(4000, 64), array(64, 5000))
    args = head, array(4000, dtype="int32"), array(4000, 20, dtype="int32")
    text = jax.jit(jax.grad(compute_loss, has_aux=True)).lower(*args).compile(UNOPTIMIZED).as_text()
    sizes = [math.prod(map(int, shape.split(","))) for shape in re.findall(r"\w\[([\d,]+)\]", text)]
    assert max(sizes) == 64 * 5000
