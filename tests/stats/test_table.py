"""The properties of every statistic, alone and together, on every prediction."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppl
import statistics_table as table
from jppl._backends.reduction import merge_partials, reduce_tiles
from jppl._backends.selection import use_backend
from jppl._engine.call import collect_inputs, prepare_call
from jppl._engine.dispatch import flatten_tokens
from jppl._engine.values import finalize_statistics
from jppl._stats.tile import Ops
from statistics_table import DIFFERENTIABLE, GROUPS, STATISTIC_TYPES, TABLE, Arguments
from support import BACKENDS, LoraHead, cases

SHAPE, HIDDEN_SIZE, WIDTH, VOCAB = (3, 13), 24, 701, 659
REFERENCES = {"logits": "probs", "probs": "logits", "head": "tied", "lora": "logits"}
PREDICTION_KINDS, OPTIMISED_BACKENDS = tuple(REFERENCES), ("cpu", "accelerator")


def draw_prediction(kind, rng, mask, spread):
    """With NaN under the mask and in the padding."""

    def normal(*shape, size=1.0, per_token=False, padded=False):
        x = (rng.normal(size=shape) * size).astype(np.float32)
        x = np.where(mask[..., None], x, np.nan) if per_token else x
        x[..., VOCAB:] = np.nan if padded else x[..., VOCAB:]
        return x

    raw = normal(*SHAPE, WIDTH, size=4 * spread, per_token=True, padded=True)
    hidden = normal(*SHAPE, HIDDEN_SIZE, size=spread, per_token=True)
    kernel, bias = normal(HIDDEN_SIZE, WIDTH, size=0.8, padded=True), normal(WIDTH, padded=True)
    temperature = np.where(mask, rng.uniform(0.7, 1.5, SHAPE), np.nan).astype(np.float32)
    if kind == "logits":
        return jppl.Logits(raw, scale=0.9, softcap=40.0, temperature=temperature, vocab_size=VOCAB)
    if kind == "probs":
        weights = np.exp(raw[..., :VOCAB] / max(spread, 1))
        return jppl.Probs(weights / weights.sum(-1, keepdims=True))
    if kind == "head":
        return jppl.Head(hidden, kernel, bias, temperature=0.8, vocab_size=VOCAB)
    if kind == "tied":
        return jppl.Head.tied(hidden, kernel.T[:VOCAB], scale=np.array(1.2, np.float32))
    down, up = normal(HIDDEN_SIZE, 4, size=0.3), normal(4, WIDTH)
    return LoraHead(hidden, kernel, down, up, softcap=50.0, vocab_size=VOCAB)


@functools.cache
def draw_inputs(kind, seed):
    """Flat, peaked or very peaked logits. Some targets are the peak, and some ids repeat."""
    rng, spread = np.random.default_rng(seed), (1, 0.05, 3)[seed]
    mask = rng.random(SHAPE) < (0.7, 1, 0.4)[seed]
    prediction, reference = (
        draw_prediction(each, rng, mask, spread) for each in (kind, REFERENCES[kind])
    )
    ids = rng.integers(0, VOCAB, (*SHAPE, 3), np.int32)
    number = np.where(mask, rng.normal(size=SHAPE), np.nan).astype(np.float32)
    arguments = Arguments(ids[..., 0], ids, number, reference)
    _, exact = table.call_in_float64(
        prediction, arguments, mask, table.draw_cotangents(rng, arguments, mask, ())
    )
    targets = np.where(mask & (rng.random(SHAPE) < 0.5), exact["top_k"][0][..., 0], ids[..., 0])
    ids = np.stack([targets, ids[..., 0], ids[..., 1]], -1).astype(np.int32)
    return prediction, arguments._replace(targets=ids[..., 0], ids=ids), mask


def test_the_table_has_every_statistic():
    public = {getattr(jppl.stats, name) for name in jppl.stats.__all__}
    assert public - set(STATISTIC_TYPES.values()) == {jppl.stats.Statistic}


def list_all_cases():
    """Each statistic runs on logits and on a head, and each group on every prediction."""
    variants = list(itertools.product(OPTIMISED_BACKENDS, ("token_stats", "token_loss")))
    for i, name in enumerate(TABLE):
        yield (name, PREDICTION_KINDS[i // 2 % 2], *variants[i % 4]), i % 3 == 1
        yield (name, PREDICTION_KINDS[2 + (i % 3 == 2)], *variants[(i + 1) % 4]), i % 3 != 1
    for i, group in enumerate(GROUPS):
        for j, kind in enumerate(PREDICTION_KINDS):
            yield (group, kind, *variants[(i + j + 3) % 4]), kind == "head"
        yield (group, "head", *variants[3 - (i + 1) % 4]), False
    yield ("full rows", "logits", "default", "token_loss"), True
    yield ("full rows", "head", "reference", "token_loss"), False


CASES = dict(list_all_cases())


@pytest.mark.parametrize(
    ("requested", "kind", "backend_name", "function"), cases(CASES, list(filter(CASES.get, CASES)))
)
def test_values_and_gradients_match_float64(requested, kind, backend_name, function):
    names = GROUPS.get(requested, (requested,))
    step = table.differentiate(getattr(table, f"compute_with_{function}"), names=names)
    # Each statistic's gradient is also checked apart, so that a larger one cannot hide its error.
    differentiated_sets = [
        names,
        *((name,) for name in names if name in DIFFERENTIABLE and len(names) > 1),
    ]
    for seed, differentiated in itertools.product(range(3), differentiated_sets):
        prediction, arguments, mask = draw_inputs(kind, seed)
        cotangents = table.draw_cotangents(
            np.random.default_rng(seed), arguments, mask, differentiated
        )
        with use_backend(BACKENDS[backend_name]):
            gradients, actual = step(prediction, arguments, mask, cotangents)
        exact_gradients, expected = table.call_in_float64(prediction, arguments, mask, cotangents)
        table.assert_values(actual, expected)
        assert not any(np.asarray(x)[~mask].any() for n, x in actual.items() if n != "top_k")
        table.assert_gradients(
            gradients, exact_gradients, (prediction, arguments.number, arguments.reference)
        )


@pytest.mark.parametrize("kind", cases(PREDICTION_KINDS, ["head"]))
def test_any_split_of_the_columns_merges_to_the_untiled_result(kind):
    @jax.jit
    def split_at(split_indices, prediction, arguments, mask):
        requested = {name: TABLE[name].build(arguments) for name in GROUPS["tiles"]}
        inputs, structure = collect_inputs(prediction, arguments.targets, mask, requested)
        config, inputs = prepare_call(inputs, None)
        inputs = flatten_tokens(inputs)
        raw_logits, columns = BACKENDS["reference"].project(config, inputs)

        def reduce_range(first, limit):
            return reduce_tiles(
                inputs, raw_logits, columns._replace(first=first, limit=limit), Ops()
            )[0]

        def merge_ranges(first, limit):
            return merge_partials(inputs, jax.vmap(reduce_range)(first, limit))

        # Tiles merge into shards, and shards into the whole.
        shards = jax.vmap(merge_ranges)(
            split_indices[:-1].reshape(2, 3), split_indices[1:].reshape(2, 3)
        )
        partials = merge_partials(inputs, shards), reduce_range(0, VOCAB)
        return [structure.unflatten(finalize_statistics(inputs, x)[0].values()) for x in partials]

    for seed in range(60):
        # The first tiles are often empty, or narrower than TopK's `k`.
        inner = np.random.default_rng(seed).integers(0, [3, 3, VOCAB, VOCAB, VOCAB])
        split_indices = np.array([0, *sorted(inner), VOCAB], np.int32)
        table.assert_values(
            *jax.device_get(split_at(jnp.asarray(split_indices), *draw_inputs(kind, seed % 3)))
        )
