"""Models whose NLLs depend on more than each token's context are rejected, and sound ones pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jppl
from toy import BOS, PARAMS, VOCAB, apply, make_corpus, make_uniform_model, record_shapes


def transformer(params, tokens, positions=None, segment_ids=None, *, dtype="float32", defect=None):
    """Three layers, with learned positions. Its weights are float32 whatever its arithmetic is."""
    counted = jnp.broadcast_to(jnp.arange(tokens.shape[1])[None], tokens.shape)
    positions = counted if positions is None or defect == "positions" else positions
    table, kernel = (params[name].astype(dtype) for name in ("embedding", "kernel"))
    x = table[tokens] + table[positions % VOCAB]
    visible = (counted[:, :, None] >= counted[:, None]) | (defect == "future")
    if segment_ids is not None and defect != "documents":
        visible &= segment_ids[:, :, None] == segment_ids[:, None]
    for _ in range(3):
        scores = jnp.where(visible, x @ x.mT / 16, -jnp.inf)
        x = x + jnp.tanh(jax.nn.softmax(scores) @ x)
    return (x @ kernel).astype("float32")


def run(model, lengths=(3, 50), **options):
    options = {"window": 64, "bos_id": BOS, **options}
    return jppl.evaluate(model, PARAMS, make_corpus(0, lengths), **options)


def make_leaky_model(start, stop):
    def model(_, tokens):
        columns = jnp.arange(tokens.shape[1])[None]
        inputs = jnp.where((start <= columns) & (columns < stop), jnp.roll(tokens, -1, 1), tokens)
        return 9 * jax.nn.one_hot(inputs, VOCAB)

    return model


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize(
    "model",
    [
        make_leaky_model(0, 4),
        make_leaky_model(32, 64),
        functools.partial(transformer, dtype="bfloat16", defect="future"),
    ],
    ids=["early", "late", "no mask"],
)
def test_a_model_that_sees_the_future_is_rejected(model, batch_size):
    with pytest.raises(ValueError, match=r"sees future tokens.*docs/other-models\.md"):
        run(model, [64] * 8, batch_size=batch_size)


@pytest.mark.long
def test_a_leak_is_found_when_the_first_long_document_comes_late():
    with pytest.raises(ValueError, match="sees future tokens"):
        run(make_leaky_model(32, 64), [5] * 200 + [60], batch_size=1)


def scaled_by_length(params, tokens):
    return transformer(params, tokens) * (4 / tokens.shape[1])


@pytest.mark.parametrize("lengths", [[5], [5] * 9 + [50]], ids=["one shape", "two"])
def test_a_model_that_depends_on_its_padding_is_rejected(lengths):
    with pytest.raises(ValueError, match=r"depends on its padding.*widths=range"):
        run(scaled_by_length, lengths)


@pytest.mark.long
def test_the_padding_errors_fix_works():
    (tokens,) = make_corpus(0, [5])
    logits = scaled_by_length(jax.tree.map(jnp.asarray, PARAMS), np.array([[BOS, *tokens[:-1]]]))
    exact = run(scaled_by_length, [5], widths=range(1, 65), batch_size=1)
    assert exact.total_nll == pytest.approx(float(jppl.token_nll(logits[0], tokens).sum()))
    assert run(scaled_by_length, [5], widths=(64,)).tokens == 5


def limited_experts(params, tokens):
    """Each of four experts serves the first of the batch's tokens, up to twice its fair share."""
    expert = jax.nn.one_hot(tokens.ravel() % 4, 4)
    served = (jnp.cumsum(expert, 0) * expert).sum(-1) <= tokens.size // 2
    x = params["embedding"][tokens]
    return jppl.Head(jnp.where(served.reshape(*tokens.shape, 1), x, 0), params["kernel"])


def batch_statistics(params, tokens):
    x = params["embedding"][tokens]
    return jppl.Head(x - x.mean(0, keepdims=True), params["kernel"])


@pytest.mark.parametrize(
    ("model", "batch_size"), [(limited_experts, 2), (limited_experts, 8), (batch_statistics, 8)]
)
def test_a_model_that_depends_on_other_rows_is_rejected(model, batch_size):
    with pytest.raises(ValueError, match=r"depends on the other rows.*`batch_size=1`"):
        run(model, [20] * 8, batch_size=batch_size)


@pytest.mark.parametrize(
    ("defect", "message", "dtype", "batch_size"),
    [
        ("documents", "lets one packed document see another", "float32", 1),
        ("documents", "lets one packed document see another", "bfloat16", 8),
        ("positions", "ignores its `positions`", "float32", 8),
        ("positions", "ignores its `positions`", "bfloat16", 2),
        ("future", "sees future tokens", "float32", 2),
    ],
)
def test_a_model_that_packs_wrongly_is_rejected(defect, message, dtype, batch_size):
    model = functools.partial(transformer, defect=defect, dtype=dtype)
    with pytest.raises(ValueError, match=message):
        run(model, pack=True, batch_size=batch_size)


def test_a_model_that_cannot_pack_gets_a_note_with_the_signature():
    with pytest.raises(TypeError, match="With `pack=True`"):
        run(scaled_by_length, pack=True)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sound_model_passes(dtype, pack):
    assert run(functools.partial(transformer, dtype=dtype), pack=pack).tokens == 53


def test_rounding_that_varies_with_the_shape_passes_in_bfloat16():
    def model(params, tokens):
        scale = 1 + 1 / tokens.shape[1]
        x = (params["embedding"][tokens] * scale).astype("bfloat16").astype("float32") / scale
        return jppl.Head(x, params["kernel"])

    assert run(model).tokens == 53


@pytest.mark.long
@pytest.mark.parametrize("window", [1, 2, 3])
def test_the_narrowest_windows_pass(window):
    for pack in (False, True):
        assert run(apply, [1, 4], window=window, repeat_bos=False, pack=pack).tokens == 5


@pytest.mark.parametrize(("pack", "extra"), [(False, 3), (True, 2)])
def test_the_probes_cost_a_fixed_few_batches_and_no_other_shape(pack, extra):
    def shapes(check_causal):
        spy, inputs = record_shapes(make_uniform_model(VOCAB))
        run(spy, [3, 60] * 600, pack=pack, check_causal=check_causal)
        jax.effects_barrier()
        return inputs

    guarded, bare = shapes(True), shapes(False)
    assert len(guarded) == len(bare) + extra and set(guarded) == set(bare)


@pytest.mark.parametrize("options", [{}, {"pack": True}, {"batch_size": 1, "widths": (64,)}])
def test_nnx_dropout_is_rejected_until_eval_mode(options):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Embed(VOCAB, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, VOCAB, rngs=rngs)
    )

    def evaluate():
        documents = make_corpus(0, [64]) * 3
        return jppl.evaluate(
            lambda model, tokens, **_: model(tokens),
            model,
            documents,
            window=64,
            bos_id=BOS,
            **options,
        )

    with pytest.raises(ValueError, match="has dropout enabled"):
        evaluate()
    model.eval()
    assert np.ptp(evaluate().by_document["total_nll"]) < 1e-3


def with_dropout(params, tokens, *, rate, shared=False, dtype="float32", impl="threefry2x32"):
    x = params["embedding"][tokens].astype(dtype)
    shape = (1, *x.shape[1:]) if shared else x.shape
    keep = jax.random.bernoulli(jax.random.key(0, impl=impl), 1 - rate, shape)
    return jppl.Head(jnp.where(keep, x, 0), params["kernel"].astype(dtype))


@pytest.mark.parametrize(
    "variant", [{"shared": True}, {"dtype": "bfloat16"}, {"impl": "rbg"}], ids=str
)
def test_dropout_is_rejected_unless_its_rate_is_zero(variant):
    with pytest.raises(ValueError, match="Disable dropout"):
        run(functools.partial(with_dropout, rate=0.02, **variant), [64, 64])
    assert run(functools.partial(with_dropout, rate=0.0, **variant), [64, 64]).tokens == 128


@pytest.mark.parametrize("lengths", [[40], [64], [5] * 9 + [40]], ids=str)
def test_a_window_past_the_position_table_is_reported_as_nan(lengths):
    def model(params, tokens):
        positions = jnp.take(params["embedding"][:32], jnp.arange(tokens.shape[1]), axis=0)
        x = params["embedding"][tokens] + positions[None]
        return (jnp.tri(tokens.shape[1])[None] @ x) @ params["kernel"]

    with pytest.raises(ValueError, match="returned NaN at width 64"):
        run(model, lengths)


def performer(params, tokens, *, is_causal=True):
    """Linear attention in bfloat16. The maximum over all keys cancels, except in rounding."""
    table, kernel = (params[name].astype("bfloat16") for name in ("embedding", "kernel"))
    projection = jax.random.normal(jax.random.key(1), (8, 16), "bfloat16") / 2
    visible = jnp.tri(tokens.shape[1], dtype=bool)[None] | (not is_causal)

    def layer(x, _):
        scores = x @ projection
        features = jnp.exp(scores - scores.max((1, 2), keepdims=True))
        weights = jnp.where(visible, features @ features.mT, 0)
        return x + jnp.tanh(weights @ x / weights.sum(-1, keepdims=True)) / 2, None

    return jax.lax.scan(layer, table[tokens], length=3)[0] @ kernel


def test_a_bfloat16_performer_is_accepted_only_if_causal():
    assert run(performer, [32] * 8).tokens == 256
    with pytest.raises(ValueError, match="sees future tokens"):
        run(functools.partial(performer, is_causal=False), [32] * 8)


def experts_with_a_sliding_window(params, tokens, positions=None, segment_ids=None, *, dtype):
    """Attention to the last 8 tokens, then top-1 routing with no capacity limit."""
    table, kernel = (params[name].astype(dtype) for name in ("embedding", "kernel"))
    x, columns = table[tokens], np.arange(tokens.shape[1])
    visible = np.isin(columns[:, None] - columns[None], range(8))[None]
    if segment_ids is not None:
        visible &= segment_ids[:, :, None] == segment_ids[:, None]
    x = (x + jax.nn.softmax(jnp.where(visible, x @ x.mT / 8, -jnp.inf)) @ x).reshape(-1, 8)
    expert = (x @ kernel[:, :4]).argmax(-1)
    order, sizes = jnp.argsort(expert), jnp.bincount(expert, length=4)
    routed = jax.lax.ragged_dot(x[order], table[:32].reshape(4, 8, 8) / 4, sizes)
    return jppl.Head(x.at[order].add(routed).reshape(*tokens.shape, 8), kernel)


@pytest.mark.parametrize(("dtype", "pack"), [("float32", True), ("bfloat16", False)])
def test_experts_and_a_sliding_window_are_accepted(dtype, pack):
    model = functools.partial(experts_with_a_sliding_window, dtype=dtype)
    assert run(model, pack=pack).tokens == 53
