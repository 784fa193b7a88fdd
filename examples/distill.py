"""Distil a pretrained model into a small transformer with Optax, on Python's own help text.

The loss is the KL to the teacher's `Head` plus a little cross-entropy. No logits are built.
"""

import argparse
import functools
import math
import unicodedata
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jppl
import jppl.models
from jppl.stats import KL, NLL

HIDDEN_SIZE, HEAD_COUNT, LAYER_COUNT = 128, 2, 2
LENGTH, BATCH_SIZE, HELD_OUT_ROWS, REPORT_COUNT = 64, 8, 32, 5
NLL_WEIGHT = 0.1


def combine_losses(values: dict[str, Array]) -> Array:
    return (1 - NLL_WEIGHT) * values["kl"] + NLL_WEIGHT * values["nll"]


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def train_step(
    optimizer: optax.GradientTransformation,
    teacher_apply: Callable[..., jppl.Head],
    teacher_params: Any,
    state: tuple[Any, Any],
    rows: Array,
) -> tuple[Any, Any]:
    """One update of the student's weights and the optimizer's state."""
    student, optimizer_state = state
    inputs, targets = rows[:, :-1], rows[:, 1:]
    stats = {"kl": KL(teacher_apply(teacher_params, inputs)), "nll": NLL()}

    def loss(student: Any) -> Array:
        return jppl.token_loss(
            apply_student(student, inputs), targets, stats=stats, fn=combine_losses
        )[0]

    updates, optimizer_state = optimizer.update(jax.grad(loss)(student), optimizer_state, student)
    return optax.apply_updates(student, updates), optimizer_state


def init_student(vocab_size: int, rng: np.random.Generator) -> dict[str, Any]:
    def sample(*shape: int) -> Array:
        return jnp.array(rng.normal(0, 0.02, shape), "float32")

    ratios = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layer_shapes = {name: np.multiply(ratio, HIDDEN_SIZE) for name, ratio in ratios.items()}
    return {
        "embedding": sample(vocab_size, HIDDEN_SIZE),
        "positions": sample(1, LENGTH, HIDDEN_SIZE),
        "layers": [
            {k: sample(*shape) for k, shape in layer_shapes.items()} for _ in range(LAYER_COUNT)
        ],
    }


def apply_student(params: dict[str, Any], tokens: Array) -> jppl.Head:
    x = params["embedding"][tokens] + params["positions"][:, : tokens.shape[1]]
    for layer in params["layers"]:
        qkv = (jax.nn.standardize(x) @ layer["qkv"]).reshape(*tokens.shape, 3, HEAD_COUNT, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x += attended.reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    return jppl.Head.tied(jax.nn.standardize(x), params["embedding"])


def main(argv: list[str] | None = None) -> list[jppl.Divergence]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="another UTF-8 text to train on")
    parser.add_argument(
        "--steps", type=int, default=200, help=f"of {BATCH_SIZE * LENGTH} tokens each"
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="the teacher")
    args = parser.parse_args(argv)
    if args.steps < 1:
        raise ValueError(f"--steps is {args.steps}; expected at least 1")

    # Some topics repeat others' paragraphs, which would then be on both sides of the split.
    paragraphs = dict.fromkeys(
        " ".join(x.split()) for x in "\n\n".join(topics.values()).split("\n\n")
    )
    text = args.file.read_text("utf-8-sig") if args.file else "\n".join(paragraphs)
    teacher = jppl.models.load(args.model)
    tokens = teacher.encode(unicodedata.normalize("NFC", text))
    if len(tokens) < (min_length := 2 * HELD_OUT_ROWS * LENGTH):
        raise ValueError(
            f"{args.file}: has {len(tokens):,} tokens; expected at least {min_length:,}"
        )
    rng = np.random.default_rng(0)
    rows = rng.permutation(tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH))
    rows = np.pad(rows, ((0, 0), (1, 0)), constant_values=teacher.bos_id)
    held_out = [
        jppl.Document(row, target_mask=np.ones(len(row), bool)) for row in rows[:HELD_OUT_ROWS]
    ]
    training = rows[HELD_OUT_ROWS:]

    logits = jax.eval_shape(lambda p: teacher.apply(p, rows[:1, :1]).logits(), teacher.params)
    student = init_student(logits.shape[-1], rng)
    schedule = optax.warmup_cosine_decay_schedule(0, 5e-3, args.steps // 20, args.steps, 5e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule, b2=0.95))
    state, history = (student, optimizer.init(student)), []
    for step in range(args.steps + 1):
        if step:
            batch = rng.choice(training, BATCH_SIZE, replace=False)
            state = train_step(optimizer, teacher.apply, teacher.params, state, batch)
        if step % math.ceil(args.steps / REPORT_COUNT) == 0 or step == args.steps:
            models = (teacher.apply, teacher.params), (apply_student, state[0])
            result = jppl.divergence(
                *models, held_out, window=LENGTH, bos_id=None, check_causal=False
            )
            history.append(result)
            perplexities = (
                f"{result.model.perplexity:.1f} (teacher {result.reference.perplexity:.1f})"
            )
            print(f"step {step:4}: KL {result.mean_kl:.3f}, perplexity {perplexities}", flush=True)
    return history


if __name__ == "__main__":
    main()
