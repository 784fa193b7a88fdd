"""How many matmuls the size of the logits each job takes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jppl
from jppl.stats import JSD, KL, NLL, Correct, Entropy, LogProbs, LogSumExp
from support import array, cases, count_matmuls, draw_head_batch, make_mesh

TOKENS, HIDDEN_SIZE, COLUMNS = 64, 24, 1024


def clipped(values, old):
    ratio = jnp.exp(-values["nll"] - old)
    return -jnp.minimum(ratio, ratio.clip(0.8, 1.2)) - 0.01 * values["entropy"]


def grpo(head, targets, _):
    stats = {"nll": NLL(), "entropy": Entropy(), "hit": Correct()}
    loss, (_, values) = jppl.token_loss(
        head, targets, stats=stats, fn=clipped, args=(targets * 0.0,)
    )
    return loss + values["hit"].sum()


def with_nll(statistic, fn=sum):
    def loss(head, targets, teacher):
        return jppl.token_loss(head, targets, stats=(NLL(), statistic(teacher, targets)), fn=fn)[0]

    return loss


def loss(**options):
    return lambda head, targets, _: jppl.cross_entropy(head, targets, **options)[0]


def squared(*stats):
    return lambda head, targets, _: (jppl.token_stats(head, targets, stats=stats)[0] ** 2).sum()


NOTHING, HIDDEN, BOTH, TEACHER = (), (0,), (0, 1), (0, 1, 2)
MATMULS = {
    "evaluation": (loss(), NOTHING, 1),
    "four statistics": (squared(NLL(), Entropy(), Correct(), LogSumExp()), NOTHING, 1),
    "training": (loss(), BOTH, 3),
    "smoothing and z-loss": (loss(label_smoothing=0.1, z_loss=0.1), BOTH, 3),
    "frozen kernel": (loss(), HIDDEN, 2),
    "any cotangent": (squared(NLL()), BOTH, 3),
    "any cotangent, two statistics": (squared(NLL(), Entropy()), BOTH, 3),
    "any cotangent, frozen kernel": (squared(NLL(), Correct()), HIDDEN, 2),
    "entropy, frozen kernel": (squared(Entropy()), HIDDEN, 2),
    "GRPO": (grpo, BOTH, 3),
    "GRPO, frozen kernel": (grpo, HIDDEN, 2),
    "KL": (with_nll(lambda teacher, _: KL(teacher)), BOTH, 4),
    "JSD": (with_nll(lambda teacher, _: JSD(teacher)), BOTH, 4),
    "one teacher named twice": (
        with_nll(lambda t, _: (KL(t), KL(t, reverse=True, temperature=2.0)), lambda v: sum(v[1])),
        BOTH,
        4,
    ),
    "a KL that is only logged": (with_nll(lambda t, _: KL(t), lambda v: v[0]), TEACHER, 4),
    "top-k teacher": (
        with_nll(lambda _, y: LogProbs(jnp.stack([y, y // 2], -1)), lambda v: v[0] - v[1].sum()),
        BOTH,
        3,
    ),
}


@pytest.mark.parametrize(
    "name", cases(MATMULS, ["four statistics", "training", "frozen kernel", "GRPO", "KL"])
)
def test_matmuls(tiled, name):
    fn, expected, matmuls = MATMULS[name]

    def step(hidden, kernel, other, targets):
        def of_student(hidden, kernel, other):
            teacher = jppl.Head(jax.lax.stop_gradient(hidden), other)
            with jax.numpy_dtype_promotion("standard"):
                return fn(jppl.Head(hidden, kernel), targets, teacher)

        return (jax.value_and_grad(of_student, expected) if expected else of_student)(
            hidden, kernel, other
        )

    kernel = array(HIDDEN_SIZE, COLUMNS, dtype="float32")
    args = array(TOKENS, HIDDEN_SIZE, dtype="float32"), kernel, kernel, array(TOKENS, dtype="int32")
    assert count_matmuls(step, *args) == matmuls


def test_a_split_vocabulary_trains_in_three_matmuls(tiled):
    """test_one_sweep.py runs this with unequal counts of scored tokens on the devices."""

    def step(hidden, kernel, targets, mask):
        head = jppl.Head(hidden, kernel, vocab_axis="model")
        return jax.grad(jppl.cross_entropy, has_aux=True)(head, targets, mask)

    (hidden, kernel, _), targets, mask = draw_head_batch(0, (2 * TOKENS,), HIDDEN_SIZE, 2 * COLUMNS)
    with jax.set_mesh(make_mesh("explicit", data=2, model=2)):
        specs = P("data"), P(None, "model"), P("data"), P("data")
        assert count_matmuls(step, *jax.device_put((hidden, kernel, targets, mask), specs)) == 3


@pytest.mark.backends("cpu", "accelerator")
@pytest.mark.parametrize("training", cases([False, True], [True]))
def test_unscored_tokens_cost_no_matmul(backend, training):
    fn = jax.jit(jax.grad(jppl.cross_entropy, has_aux=True) if training else jppl.token_nll)
    products = []

    @dataclasses.dataclass(frozen=True)
    class Counted(jppl.Head):
        def project(self):
            size = len(self.hidden) * self.kernel.shape[1]
            jax.debug.callback(lambda: products.append(size))
            return super().project()

    arrays, targets, _ = draw_head_batch(0, (160,), scored=1)
    work = []
    fn.trace(Counted(arrays[0] / 4, *arrays[1:]), targets, targets > 0)  # This probes `project`.
    jax.effects_barrier()
    for every in (1, 5):
        products.clear()
        fn(Counted(arrays[0] / 4, *arrays[1:]), targets, np.arange(160) % every == 0)
        jax.effects_barrier()
        work.append(sum(products))
    assert work[0] == 5 * work[1] > 0
