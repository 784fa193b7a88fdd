"""A model is traced on every call, so its weights are never stale, and compiled only once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppl
from toy import BOS, PARAMS, apply, make_corpus

SKEWED = np.tile(np.float32([0, -3, 0, 1, 2]), (5, 1))


def perplexity(model, params=None):
    return jppl.evaluate(model, params, [[1, 1, 1]], window=4, bos_id=BOS).perplexity


class Bigram:
    def __init__(self, table):
        self.table = table

    def __call__(self, tokens):
        return jnp.asarray(self.table)[tokens]

    def on_the_host(self, tokens):
        table, result = np.array(self.table), jax.ShapeDtypeStruct((*tokens.shape, 5), "float32")
        return jax.pure_callback(lambda ids: table[np.asarray(ids)], result, tokens)


def call(params, tokens):
    return params(tokens)


@pytest.mark.parametrize("held_by", ["closure", "method", "object", "callback", "NumPy array"])
def test_new_weights_are_seen_wherever_they_are_held(held_by):
    model = Bigram(SKEWED.copy() if held_by == "NumPy array" else jnp.asarray(SKEWED))
    given = {"method": model.__call__, "object": model, "callback": model.on_the_host}
    pair = (call, given[held_by]) if held_by in given else (lambda _, t: model(t), None)
    assert perplexity(*pair) == pytest.approx(np.exp(SKEWED[0]).sum() / np.exp(-3), rel=1e-5)
    model.table *= 0
    assert perplexity(*pair) == pytest.approx(5)


def test_programs_that_differ_only_in_what_they_read_are_cached_separately():
    tables = {"skewed": SKEWED, "flat": 0 * SKEWED}
    assert perplexity(lambda p, tokens: p["skewed"][tokens], tables) > 100
    assert perplexity(lambda p, tokens: p["flat"][tokens], tables) == pytest.approx(5)


def test_params_may_hold_settings():
    def model(params, tokens):
        z = params["table"][tokens]
        return params["activation"](z) if params["on"] else z

    params = {"table": -abs(SKEWED), "activation": jax.nn.relu}
    assert perplexity(model, {**params, "on": True}) == pytest.approx(5)
    assert perplexity(model, {**params, "on": False}) > 20


def test_new_weights_and_a_fresh_lambda_compile_nothing():
    compilations = []

    def listen(event, *_, **__):
        compilations.extend([event] * event.endswith("backend_compile_duration"))

    def run(scale):
        embedding = PARAMS["embedding"] * scale

        def model(kernel, tokens):
            return apply({"embedding": embedding, "kernel": kernel}, tokens)

        documents = make_corpus(0, [3] * 9 + [43])
        return jppl.evaluate(model, PARAMS["kernel"] * scale, documents, window=43, bos_id=BOS)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        first, count = run(1), len(compilations)
        assert run(0.5).mean_nll < first.mean_nll and len(compilations) == count > 0
        jax.clear_caches()
        assert run(1) == first and len(compilations) >= 2 * count
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
