"""Train a small Flax NNX transformer with Optax on packed paragraphs of Python's own help text.

It shows the fused head, exact gradient accumulation, validation perplexity and early stopping.
"""

import argparse
import math
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx
from jax import Array

import jppl
import jppl.nnx

HIDDEN_SIZE, LENGTH, MICRO_BATCHES, ROWS, MAX_EPOCHS_WITHOUT_IMPROVEMENT = 96, 64, 2, 8, 2


class Block(nnx.Module):
    def __init__(self, hidden_size: int, rngs: nnx.Rngs) -> None:
        self.norm_1, self.norm_2 = (nnx.RMSNorm(hidden_size, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(2, hidden_size, decode=False, rngs=rngs)
        self.up = nnx.Linear(hidden_size, 2 * hidden_size, rngs=rngs)
        self.down = nnx.Linear(2 * hidden_size, hidden_size, rngs=rngs)

    def __call__(self, x: Array, visible: Array) -> Array:
        x += self.attention(self.norm_1(x), mask=visible)
        return x + self.down(nnx.relu(self.up(self.norm_2(x))))


class Transformer(nnx.Module):
    def __init__(self, vocab_size: int, hidden_size: int, rngs: nnx.Rngs) -> None:
        self.words = nnx.Embed(vocab_size, hidden_size, rngs=rngs)
        self.positions = nnx.Embed(LENGTH, hidden_size, rngs=rngs)
        self.blocks = nnx.List([Block(hidden_size, rngs) for _ in range(2)])
        self.norm = nnx.RMSNorm(hidden_size, rngs=rngs)

    def __call__(self, tokens: Array, segments: Array) -> jppl.Head:
        same = segments[:, None, :, None] == segments[:, None, None, :]
        visible = same & jnp.tri(LENGTH, dtype=bool)[None, None]
        x = self.words(tokens) + self.positions(visible[:, 0].sum(-1) - 1)
        for block in self.blocks:
            x = block(x, visible)
        return jppl.Head.tied(self.norm(x), self.words.embedding[...])


def paragraphs() -> tuple[list[list[int]], int]:
    """Distinct paragraphs as word ids, each between two 0s, and the size of the vocabulary."""
    texts = "\n\n".join(topics.values()).lower().split("\n\n")
    distinct = dict.fromkeys(tuple(re.findall(r"[a-z]+|[.,:()]", text)) for text in texts)
    ids: dict[str, int] = {}
    documents = [[0, *(ids.setdefault(w, len(ids) + 1) for w in words), 0] for words in distinct]
    return documents, len(ids) + 1


def pack(documents: list[list[int]], multiple: int) -> np.ndarray:
    """Tokens and segment ids, `(2, rows, LENGTH)`. Segment 0 is padding."""
    segments = [np.full(len(document), i + 1) for i, document in enumerate(documents)]
    stream = np.stack([np.concatenate(documents), np.concatenate(segments)])
    return np.pad(stream, ((0, 0), (0, -stream.shape[1] % (multiple * LENGTH)))).reshape(
        2, -1, LENGTH
    )


@nnx.jit(static_argnames="loss_fn")
def train_step(
    model: Transformer,
    optimizer: nnx.Optimizer,
    metric: jppl.nnx.Perplexity,
    tokens: Array,
    segments: Array,
    loss_fn: Any = jppl.cross_entropy,
) -> None:
    """One update from `(MICRO_BATCHES, ROWS, LENGTH)` tokens."""
    targets, mask = jppl.next_token_targets(tokens, segments != 0, segment_ids=segments)
    graph, params = nnx.split(model)

    def loss(params: Any, tokens: Array, segments: Array, targets: Array) -> Any:
        head = nnx.merge(graph, params)(tokens, segments)
        # With the whole batch's count below each, the micro-batches' gradients simply add.
        return loss_fn(head, targets, z_loss=1e-4, denominator=mask.sum())

    def accumulate(total: Any, micro_batch: Any) -> Any:
        gradients, tally = jax.grad(loss, has_aux=True)(params, *micro_batch)
        return optax.tree.add(total, gradients), tally

    start = optax.tree.zeros_like(params)
    gradients, tallies = jax.lax.scan(accumulate, start, (tokens, segments, targets))
    optimizer.update(model, gradients)
    metric.update(tally=tallies)


@nnx.jit
def eval_step(
    model: Transformer, metric: jppl.nnx.Perplexity, tokens: Array, segments: Array
) -> None:
    targets, mask = jppl.next_token_targets(tokens, segments != 0, segment_ids=segments)
    metric.update(logits=model(tokens, segments), labels=targets, mask=mask)


def main(argv: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20, help="the most to train for")
    parser.add_argument("--plot", type=Path, default=Path("curves.png"), help="where to save it")
    args = parser.parse_args(argv)

    documents, vocab_size = paragraphs()
    rng = np.random.default_rng(0)
    rng.shuffle(documents)
    held_out = len(documents) // 10
    validation, training = pack(documents[:held_out], 1), documents[held_out:]
    model = Transformer(vocab_size, HIDDEN_SIZE, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(5e-3, weight_decay=0.1), wrt=nnx.Param)
    curves: dict[str, list[float]] = {"training": [], "validation": []}
    best, best_epoch, best_state = math.inf, 0, nnx.state(nnx.clone(model))

    for epoch in range(1, args.epochs + 1):
        metrics = {name: jppl.nnx.Perplexity() for name in curves}
        rng.shuffle(training)
        batches = pack(training, MICRO_BATCHES * ROWS).reshape(2, -1, MICRO_BATCHES, ROWS, LENGTH)
        for tokens, segments in zip(*batches, strict=True):
            train_step(model, optimizer, metrics["training"], tokens, segments)
        eval_step(model, metrics["validation"], *validation)
        for name, curve in curves.items():
            curve.append(metrics[name].tally.summary()["perplexity"])
        print(f"epoch {epoch:2}:", ", ".join(f"{k} {c[-1]:.1f}" for k, c in curves.items()))
        if curves["validation"][-1] < best:
            best, best_epoch = curves["validation"][-1], epoch
            best_state = nnx.state(nnx.clone(model))
        elif epoch - best_epoch == MAX_EPOCHS_WITHOUT_IMPROVEMENT:
            break
    nnx.update(model, best_state)

    figure, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
    for name, curve in curves.items():
        ax.plot(range(1, len(curve) + 1), curve, marker=".", label=name)
    ax.axvline(best_epoch, color="gray", linestyle=":", label="kept")
    ax.set(xlabel="epoch", ylabel="perplexity")
    ax.legend(frameon=False)
    figure.savefig(args.plot)
    print(f"Kept epoch {best_epoch}, with validation perplexity {best:.1f}. Saved {args.plot}.")
    return curves


if __name__ == "__main__":
    main()
