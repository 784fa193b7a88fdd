"""Each token's gradient is accurate, however small it is beside those of its neighbours."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from numpy.testing import assert_allclose

import jppl
import oracle
from jppl._backends.selection import use_backend
from support import BACKENDS, cases, make_mesh

TOKENS, COLUMNS = 48, 1100
# How far the target lies below the other columns' peak: NLLs from 1e-10 to 400, closest together
# where an anchored sum, and then float32, overflows.
GAPS = [-23.5, -18, -9, -2, 0, 3, 20, 36, 39, 41, 44.5, 46, 70, 84, 90, 400]
# bfloat16 rounds the weights, a matmul's small side and the result, and one row averages nothing.
TOLERANCES = {"float32": 2e-5, "bfloat16": 3 * 2**-8}


def draw_inputs(seed, dtype):
    """The hidden states are the identity, so row `i` of both gradients is token `i`'s alone."""
    rng, rows = np.random.default_rng(seed), np.arange(TOKENS)
    logits = rng.normal(size=(TOKENS, COLUMNS)) * 2 - 8
    # With two shards, the peak is in the second's last columns, which its anchor does not sample.
    targets = rng.integers(0, COLUMNS - 100, TOKENS).astype(np.int32)
    logits[rows, rng.integers(COLUMNS - 100, COLUMNS, TOKENS)] = 0.5
    gaps = rng.permutation(np.resize(GAPS, TOKENS))
    logits[rows, targets] = -gaps
    # In a third of the rows the peak towers over every other column, as well as over the target.
    outlier = (rows % 3 == 0) & (gaps > 0)
    logits[outlier] = np.where(logits == 0.5, gaps[:, None], np.maximum(logits, -9))[outlier]
    cotangents = 2.0 ** rng.permutation(np.linspace(-40, 16, TOKENS))
    # The second half, which a mesh gives to other devices, has few scored tokens.
    mask = rng.random(TOKENS) < np.where(rows < TOKENS // 2, 1, (1, 0.2, 0)[seed % 3])
    # What all columns share would cancel in the hidden states' gradient, so it is taken out.
    hidden, kernel = np.eye(TOKENS).astype(dtype), (logits + 8).astype(dtype)
    return hidden, kernel, targets, mask, cotangents.astype(np.float32)


def compute_expected(hidden, kernel, targets, mask, cotangents):
    """Summing the other columns apart keeps the digits of a tiny NLL."""
    z, at_target = oracle.to_float64(kernel), np.arange(COLUMNS) == targets[:, None]
    odds = np.where(at_target, 0, np.exp(z - z[at_target][:, None]))
    rest = odds.sum(-1, keepdims=True)
    d_logits = np.where(at_target, -rest, odds) / (1 + rest) * (mask * cotangents)[:, None]
    return np.log1p(rest[:, 0]) * mask, (d_logits @ z.T, d_logits)


def total(function, hidden, kernel, targets, mask, cotangents):
    head = jppl.Head(hidden, kernel)
    if function == "token_nll":
        nll = jppl.token_nll(head, targets, mask)
        return (nll * cotangents).sum(), nll
    loss, (_, nll) = jppl.token_loss(
        head,
        targets,
        mask,
        stats=jppl.stats.NLL(),
        fn=lambda x: x,
        weights=cotangents,
        denominator=1,
    )
    return loss, nll


EVERY = [
    ("cpu", "token_loss", "full", "float32", "split"),
    ("cpu", "token_nll", "frozen", "float32", "whole"),
    ("accelerator", "token_loss", "full", "bfloat16", "whole"),
    ("cpu", "token_loss", "full", "bfloat16", "whole"),
    ("cpu", "token_loss", "frozen", "bfloat16", "split"),
    ("cpu", "token_nll", "full", "float32", "whole"),
    ("accelerator", "token_loss", "full", "float32", "split"),
    ("accelerator", "token_loss", "frozen", "float32", "whole"),
    ("accelerator", "token_nll", "frozen", "float32", "split"),
    ("accelerator", "token_nll", "full", "bfloat16", "split"),
]


@pytest.mark.optimised
@pytest.mark.parametrize(("name", "function", "kernel", "dtype", "split"), cases(EVERY, EVERY[:3]))
def test_every_row_matches_float64(name, function, kernel, dtype, split):
    expected_array = (0, 1) if kernel == "full" else (0,)
    step = jax.jit(jax.grad(functools.partial(total, function), expected_array, has_aux=True))
    specs = P("data"), P(None, "model"), P("data"), P("data"), P("data")
    for seed in range(9):
        args = draw_inputs(seed, jnp.dtype(dtype))
        nll, expected = compute_expected(*args)
        assert seed % 3 or (nll.min() < 1e-9 and nll.max() > 300)
        with contextlib.ExitStack() as stack:
            stack.enter_context(use_backend(BACKENDS[name]))
            if split == "split":
                stack.enter_context(jax.set_mesh(make_mesh("explicit", data=2, model=2)))
                args = jax.device_put(args, specs)
            gradients, actual = jax.device_get(step(*args))
        assert_allclose(actual, nll, rtol=3e-6)
        for gradient, rows in zip(gradients, expected, strict=False):
            error, size = (
                np.linalg.norm(x, axis=1) for x in (oracle.to_float64(gradient) - rows, rows)
            )
            wrong = ~(error <= TOLERANCES[dtype] * size)
            assert not np.flatnonzero(wrong).size, (
                f"{seed=}: {error[wrong] / size[wrong]} at NLLs {nll[wrong]}"
            )
