"""The memory that compiled programs need on a CPU. None of them runs."""

import itertools

import jax
import jax.numpy as jnp
import pytest

import jppl
from jppl._backends.saved_exp import MAX_SAVED_BYTES
from jppl.stats import JSD, KL, NLL, Correct, Entropy, LogProbs, TopK
from support import array, cases, measure_temporary_bytes

MIB, GIB = 2**20, 2**30
# Before 0.12, XLA:CPU widens a whole bfloat16 array ahead of any loop over it.
NARROW = "bfloat16" if jax.__version_info__ >= (0, 12) else "float32"


def head(tokens, hidden_size=768, vocab=50257, dtype="bfloat16"):
    return jppl.Head(
        array(tokens, hidden_size, dtype=dtype), array(hidden_size, vocab, dtype=dtype)
    )


def measure_loss_memory(fn, prediction, tokens):
    return measure_temporary_bytes(fn, prediction, array(tokens, dtype="int32"))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    cases(
        itertools.product(
            [(4096, 32000), (1000, 262144), (20000, 128256)], sorted({"float32", NARROW})
        ),
        [((20000, 128256), NARROW)],
    ),
)
def test_stored_logits_need_little_memory(shape, dtype):
    """The last size is more than 2**31 logits."""
    assert measure_loss_memory(jppl.perplexity, array(*shape, dtype=dtype), shape[0]) <= 16 * MIB


def test_evaluating_a_head_builds_no_logits():
    def evaluate(*args):
        return jppl.cross_entropy(*args), jppl.token_stats(*args, stats=(Correct(), Entropy()))

    assert measure_loss_memory(evaluate, head(4096, dtype=NARROW), 4096) <= 32 * MIB


@pytest.mark.long
@pytest.mark.parametrize(
    "fn", [jax.grad(jppl.cross_entropy, has_aux=True), lambda p, _: jppl.token_kl(p, p)]
)
def test_memory_grows_with_the_hidden_states_not_the_logits(fn):
    growth = measure_loss_memory(fn, head(40960), 40960) - measure_loss_memory(fn, head(4096), 4096)
    assert growth <= 3 * 36864 * 768 * 4


def grpo(student, targets, ids, numbers, teacher):
    def clipped(values, old, advantage):
        ratio = jnp.exp(-values[0] - old)
        return -jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage) - 0.01 * values[1]

    stats, args = (NLL(), Entropy(), Correct()), (numbers[:, 0], numbers[:, 1])
    return jppl.token_loss(student, targets, stats=stats, fn=clipped, args=args)


def distil(divergence):
    def loss(student, targets, ids, numbers, teacher):
        return jppl.token_loss(student, targets, stats=(NLL(), divergence(teacher)), fn=sum)

    return loss


def top_k_teacher(student, targets, ids, numbers, teacher):
    return jppl.token_loss(student, targets, stats=LogProbs(ids), fn=jnp.dot, args=(-numbers,))


def log_probs(student, targets, ids, numbers, teacher):
    values = jppl.token_stats(student, None, stats=LogProbs(ids))
    return (values * numbers).sum(), values


LOSSES = {
    "LogProbs": log_probs,
    "GRPO": grpo,
    "KL": distil(KL),
    "JSD": distil(JSD),
    "top-k teacher": top_k_teacher,
}
STEPS = {name: jax.value_and_grad(loss, has_aux=True) for name, loss in LOSSES.items()}
STEPS["TopK"] = lambda student, *_: jppl.token_stats(student, None, stats=TopK(64))


@pytest.mark.parametrize("name", cases(STEPS, ["TopK", "JSD"]))
def test_a_large_step_builds_no_logits(name):
    """In float32, the logits would take 9.3 GiB."""
    tokens, large = 16384, head(16384, 2048, 151936, NARROW)
    args = (
        array(tokens, dtype="int32"),
        array(tokens, 64, dtype="int32"),
        array(tokens, 64, dtype="float32"),
    )
    # Per-token values keep their bfloat16 exponentials, which just fit the limit for a residual.
    residual_bytes = MAX_SAVED_BYTES if name == "LogProbs" else 0
    assert measure_temporary_bytes(STEPS[name], large, *args, large) < 2.5 * GIB + residual_bytes
