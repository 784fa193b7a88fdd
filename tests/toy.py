"""A tiny causal model whose every prediction depends on its whole context, and its oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppl

VOCAB, BOS = 38, 0
_rng = np.random.default_rng(0)
PARAMS = {
    "embedding": _rng.normal(size=(VOCAB, 8)).astype(np.float32),
    "kernel": _rng.normal(size=(8, VOCAB)).astype(np.float32),
}


def apply(params, tokens, positions=None, segment_ids=None):
    x = jax.nn.one_hot(tokens, VOCAB) @ params["embedding"]
    if positions is None:
        return jppl.Head(x + jnp.sin(jnp.cumsum(x, 1)), params["kernel"])
    earlier = positions[:, :, None] >= positions[:, None]
    visible = earlier & (segment_ids[:, :, None] == segment_ids[:, None])
    return jppl.Head(x + jnp.sin(visible.astype(x.dtype) @ x), params["kernel"])


def make_corpus(seed, lengths):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, VOCAB, length) for length in lengths]


def compute_log_probs(tokens, window, stride, bos_id, repeat_bos, params=PARAMS):
    """Each predicted token's log-probabilities and position in its window, one token at a time."""
    sequence = list(tokens) if bos_id is None else [bos_id, *tokens]
    rows, positions = [], []
    for i in range(1, len(sequence)):
        last = min(window + max(0, -(-(i - window) // stride)) * stride, len(sequence) - 1)
        context = sequence[max(0, last - window) : i]
        if bos_id is not None and repeat_bos:
            context[0] = bos_id
        x = np.asarray(params["embedding"], np.float64)[context]
        rows.append((x[-1] + np.sin(x.sum(0))) @ np.asarray(params["kernel"], np.float64))
        positions.append(len(context) - 1)
    logits = np.reshape(rows, (-1, VOCAB))
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True), np.array(positions, int)


def compute_token_nll(tokens, window, stride, bos_id, repeat_bos, params=PARAMS):
    log_probs, positions = compute_log_probs(tokens, window, stride, bos_id, repeat_bos, params)
    targets = np.array(tokens[bos_id is None :], int)
    return -log_probs[np.arange(len(targets)), targets], positions


def make_uniform_model(size):
    return lambda _, tokens, **packing: jnp.zeros((*tokens.shape, size))


def record_shapes(model):
    """A model that does the same, and the list to which it adds the shape of each call."""
    shapes = []

    def spy(params, tokens, **packing):
        jax.debug.callback(lambda rows: shapes.append(rows.shape), tokens)
        return model(params, tokens, **packing)

    return spy, shapes


@pytest.fixture(autouse=True)
def skip_optimization(request):
    """Compiling takes most of a tiny model's time. A conftest imports this to halve it."""
    jax.config.update("jax_disable_most_optimizations", "optimised" not in request.keywords)
