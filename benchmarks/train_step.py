"""A whole train step of a small transformer."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jppl
from benchmarks import peers
from benchmarks.timing import Contender, Result, race


def train_step(size: str) -> Iterator[Result]:
    """The step of `examples/train_flax.py`, at its own vocabulary and at GPT-2's."""
    if not (nnx := peers.optional("flax.nnx")):
        return
    import train_flax as example

    def plain(head: jppl.Head, targets: Array, z_loss: float, denominator: Array) -> Any:
        z, mask = head.hidden @ head.kernel.T, targets >= 0
        nll = mask * optax.softmax_cross_entropy_with_integer_labels(z, jnp.maximum(targets, 0))
        loss = nll + z_loss * mask * jax.nn.logsumexp(z, -1) ** 2
        return loss.sum() / denominator, jppl.Tally.from_token_nll(nll, mask)

    documents, own = example.paragraphs()
    rows = example.MICRO_BATCHES * example.ROWS
    batch = example.pack(documents, rows)[:, :rows].reshape(
        2, example.MICRO_BATCHES, -1, example.LENGTH
    )

    def contender(vocab: int, loss_fn: Any) -> Contender:
        model, metric = (
            example.Transformer(vocab, example.HIDDEN_SIZE, nnx.Rngs(0)),
            jppl.nnx.Perplexity(),
        )
        optimizer = nnx.Optimizer(model, optax.adamw(1e-4), wrt=nnx.Param)
        step = functools.partial(example.train_step, model, optimizer, metric, loss_fn=loss_fn)

        def run() -> Array:
            step(*batch)
            return metric.compute().block_until_ready()

        return Contender(run, tolerance=1e-3)

    for vocab in [own] if size == "small" else [own, 50257]:
        both = {"jppl": contender(vocab, jppl.cross_entropy), "plain": contender(vocab, plain)}
        yield race(f"train step, vocabulary {vocab}", both)
