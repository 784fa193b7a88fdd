"""The plain formulas in float64. Nothing here comes from jppl.

Values are NumPy's. `xp=jax.numpy` gives the same formulas to `gradient`, for autodiff.
"""

import jax
import jax.numpy as jnp
import numpy as np


def to_float64(x):
    return np.asarray(x).astype(np.float64)


def logits(values, mask=None, scale=None, softcap=None, vocab_size=None, xp=np, temperature=None):
    raw = (to_float64(values) if xp is np else values)[..., :vocab_size]
    raw = raw if mask is None else xp.where(mask[..., None], raw, 0)
    z = xp.where(xp.isinf(raw), 0, raw)
    z = z if scale is None else z * scale
    z = z if softcap is None else softcap * xp.tanh(z / softcap)
    if temperature is not None:
        divisor = xp.reshape(
            temperature, np.shape(temperature) + (1,) * (z.ndim - np.ndim(temperature))
        )
        z = z / (divisor if mask is None else xp.where(mask[..., None], divisor, 1))
    return xp.where(xp.isinf(raw), raw, z)


def head(hidden, kernel, bias, mask, xp=np, **options):
    hidden, kernel = (to_float64(x) if xp is np else x for x in (hidden, kernel))
    z = xp.where(mask[..., None], hidden, 0) @ kernel
    if bias is not None:
        z = z + xp.broadcast_to(to_float64(bias) if xp is np else bias, z.shape)
    return logits(z, xp=xp, **options)


def lse(z, xp=np):
    top = z.max(-1, keepdims=True)
    return top[..., 0] + xp.log(xp.exp(z - top).sum(-1))


def nll(z, targets, mask=True, xp=np):
    selected = xp.take_along_axis(z, xp.where(mask, targets, 0)[..., None], -1)[..., 0]
    return xp.where(mask, lse(z, xp) - selected, 0)


def loss(z, targets, mask, weights=None, label_smoothing=0, z_loss=0, denominator=None, xp=np):
    weights = xp.where(mask, 1.0 if weights is None else weights, 0)
    each = (1 - label_smoothing) * nll(z, targets, mask, xp) + z_loss * lse(z, xp) ** 2
    if label_smoothing:
        each = each + label_smoothing * (lse(z, xp) - z.mean(-1))
    return (weights * each).sum() / (weights.sum() if denominator is None else denominator)


def log_probs(z, xp=np):
    return z - lse(z, xp)[..., None]


def compute_expectation(p, values, xp=np):
    """The mean of `values` under the log-probabilities `p`. Entries where `p` is -inf count 0."""
    finite = (xp.exp(p) * xp.where(xp.isinf(values), 0, values)).sum(-1)
    return finite + xp.where(xp.isinf(values) & (p > -np.inf), values, 0).sum(-1)


def entropy(z, mask=True, xp=np):
    return xp.where(mask, -compute_expectation(log_probs(z, xp), log_probs(z, xp), xp), 0)


def kl(p, q, mask=True, xp=np):
    p, q = log_probs(p, xp), log_probs(q, xp)
    return xp.where(mask, compute_expectation(p, p, xp) - compute_expectation(p, q, xp), 0)


def jsd(p, q, beta=0.5, xp=np):
    mixture = beta * xp.exp(log_probs(p, xp)) + (1 - beta) * xp.exp(log_probs(q, xp))
    mixture = xp.log(xp.maximum(mixture, 1e-100))
    return beta * kl(p, mixture, xp=xp) + (1 - beta) * kl(q, mixture, xp=xp)


def call_in_float64(fn, *args):
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        return jax.device_get(
            jax.jit(fn)(*jax.tree.map(lambda x: jnp.asarray(to_float64(x)), args))
        )


def gradient(fn, *args):
    return call_in_float64(jax.grad(fn, tuple(range(len(args)))), *args)
