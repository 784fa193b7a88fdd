"""`divergence` against a float64 oracle, and its saved form."""

import json
import math
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import NamedSharding, P
from jax.sharding import AxisType
from numpy.testing import assert_allclose

import jppl
from toy import BOS, PARAMS, VOCAB, apply, compute_log_probs, make_corpus, make_uniform_model

ROUNDED = {name: (weights * 4).round() / 4 for name, weights in PARAMS.items()}
DOCUMENTS = make_corpus(0, [5, 300, 0, 33, 90, 12])
OPTIONS = {"window": 16, "bos_id": BOS}


def run(documents=DOCUMENTS):
    return jppl.divergence((apply, PARAMS), (apply, ROUNDED), documents, **OPTIONS)


@pytest.fixture(scope="module")
def result():
    return run()


@pytest.mark.parametrize(
    "how",
    [
        "packed",
        *(
            pytest.param(kind, marks=pytest.mark.long)
            for kind in (AxisType.Explicit, AxisType.Auto)
        ),
    ],
)
def test_metrics(how):
    mesh, params = None, [PARAMS, ROUNDED]
    if isinstance(how, AxisType):
        mesh = jax.make_mesh((4, 2), ("data", "model"), (how,) * 2, devices=jax.devices("cpu"))
        split = NamedSharding(mesh, P(None, "model"))
        params = [{**each, "kernel": jax.device_put(each["kernel"], split)} for each in params]
    models = [(apply, each) for each in params]
    result = jppl.divergence(*models, DOCUMENTS, pack=how == "packed", mesh=mesh, **OPTIONS)
    p, q = (
        np.concatenate([compute_log_probs(d, 16, 15, BOS, True, params)[0] for d in DOCUMENTS])
        for params in (PARAMS, ROUNDED)
    )
    kl, targets = (np.exp(p) * (p - q)).sum(-1), np.concatenate(DOCUMENTS)
    assert result.mean_kl == pytest.approx(kl.mean(), rel=1e-5)
    shares = [0, 1, 50, 90, 99.9, 100]
    assert_allclose(list(map(result.percentile, shares)), np.percentile(kl, shares), 0.005, 1e-6)
    assert result.top1_agreement == (p.argmax(-1) == q.argmax(-1)).mean() < 1
    nll = [-x[np.arange(len(targets)), targets].mean() for x in (p, q)]
    assert_allclose([result.reference.mean_nll, result.model.mean_nll], nll, rtol=1e-5)
    assert result.perplexity_ratio == pytest.approx(math.exp(nll[1] - nll[0]), rel=1e-5)
    assert result.interval(0.99)[1] > result.interval()[1] > result.mean_kl > result.interval()[0]


def test_it_prints_saves_and_adds(result):
    assert f"{result.mean_kl:.4f}" in str(result) and "model - reference" in str(result.comparison)
    saved = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert jppl.Divergence.from_dict(saved) == result
    assert str(run(DOCUMENTS[:2]) + run(DOCUMENTS[2:])) == str(result)
    with pytest.raises(ValueError, match="count documents twice"):
        result + result
    saved["state"]["histograms"][0]["agreements"] = 10**6
    with pytest.raises(ValueError, match="damaged"):
        jppl.Divergence.from_dict(saved)
    with pytest.raises(ValueError, match=r"`Divergence.to_dict\(\)`"):
        jppl.Divergence.from_dict(result.model.to_dict())


def test_no_difference_and_an_infinite_one():
    def with_negative_infinity(_, tokens):
        return make_uniform_model(VOCAB)(None, tokens).at[..., 0].set(-jnp.inf)

    same = jppl.divergence((apply, PARAMS), (apply, PARAMS), DOCUMENTS, **OPTIONS)
    assert same.percentile(100) < 1e-6 and same.top1_agreement == 1
    assert same.perplexity_ratio == pytest.approx(1, abs=1e-7)
    infinite = jppl.divergence(
        (apply, PARAMS), (with_negative_infinity, None), DOCUMENTS, **OPTIONS
    )
    restored = jppl.Divergence.from_dict(
        json.loads(json.dumps(infinite.to_dict(), allow_nan=False))
    )
    assert restored.mean_kl == restored.percentile(50) == math.inf and "inf" in str(restored)


def test_errors_name_the_model(result):
    def leaky(params, tokens):
        return apply(params, jnp.roll(tokens, -1, 1))

    with pytest.raises(ValueError, match="The reference sees future tokens"):
        jppl.divergence((leaky, PARAMS), (apply, PARAMS), DOCUMENTS, **OPTIONS)
    broken = apply, {**PARAMS, "kernel": np.nan * PARAMS["kernel"]}
    for name in ("reference", "model"):
        models = {"reference": (apply, PARAMS), "model": (apply, PARAMS), name: broken}
        with pytest.raises(ValueError, match=r"At token 0 .* hold NaN .* in one model"):
            jppl.divergence(**models, documents=[[1]], check_causal=False, **OPTIONS)
    with pytest.raises(AssertionError, match="vocabulary"):
        jppl.divergence((apply, PARAMS), (make_uniform_model(50), None), DOCUMENTS, **OPTIONS)
    with pytest.raises(ValueError, match=r"`model` is a function; expected `\(apply, params\)`"):
        jppl.divergence((apply, PARAMS), apply, DOCUMENTS, **OPTIONS)
    with pytest.raises(ValueError, match="`q` is 101"):
        result.percentile(101)


@pytest.mark.long
def test_the_models_may_be_different_prediction_types(result):
    def probs(params, tokens):
        return jppl.Probs(jax.nn.softmax(apply(params, tokens).logits()))

    def padded(params, tokens):
        head = apply(params, tokens)
        return jppl.Head(head.hidden, jnp.pad(head.kernel, ((0, 0), (0, 2))), vocab_size=VOCAB)

    mixed = jppl.divergence((probs, PARAMS), (padded, ROUNDED), DOCUMENTS, **OPTIONS)
    assert mixed.top1_agreement == result.top1_agreement
    for figure in ("mean_kl", "perplexity_ratio"):
        assert getattr(mixed, figure) == pytest.approx(getattr(result, figure), rel=1e-5)


@pytest.mark.long
def test_a_vocabulary_of_many_tiles():
    rng = np.random.default_rng(0)
    hidden, kernels = rng.normal(size=(9001, 8)), np.stack([rng.normal(size=(8, 9001))] * 2)
    kernels[1] += 0.1 * rng.normal(size=(8, 9001))
    tokens = rng.integers(0, 9001, 1025)

    def model(kernel, tokens):
        return jppl.Head(jnp.asarray(hidden, "float32")[tokens], kernel)

    models = [(model, kernel.astype(np.float32)) for kernel in kernels]
    result = jppl.divergence(*models, [tokens], window=256, bos_id=None)
    p, q = scipy.special.log_softmax(hidden[tokens[:-1]] @ kernels, -1)
    assert result.mean_kl == pytest.approx((np.exp(p) * (p - q)).sum(-1).mean(), rel=1e-4)
    assert result.top1_agreement == (p.argmax(-1) == q.argmax(-1)).mean() < 1
    assert result.reference.mean_nll == pytest.approx(-p[range(1024), tokens[1:]].mean(), rel=1e-6)


@pytest.mark.long
@pytest.mark.optimised
def test_memory_does_not_grow_with_the_tokens():
    def peak(length):
        tokens = make_corpus(0, [length])
        tracemalloc.start()
        jppl.divergence((apply, PARAMS), (apply, ROUNDED), tokens, window=256, bos_id=BOS)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    peak(100_000)
    assert peak(600_000) < 1.2 * peak(100_000)


def test_the_built_in_sum_adds_divergences(result):
    assert str(sum([run(DOCUMENTS[:2]), run(DOCUMENTS[2:])])) == str(result)
    with pytest.raises(ValueError, match="`q` is None"):
        result.percentile(None)
