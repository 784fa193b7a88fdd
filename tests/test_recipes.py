"""The recipes of docs/post-training.md, against plain float64 formulas on whole logits."""

import contextlib
import functools
import io
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppl
from support import ROOT, UNOPTIMIZED, assert_close, count_matmuls

PAGE = (ROOT / "docs" / "post-training.md").read_text("utf-8")
SHAPE, HIDDEN_SIZE, VOCAB = (4, 20), 12, 1024

rng = np.random.default_rng(0)
HIDDEN, TEACHER_HIDDEN = rng.normal(size=(2, *SHAPE, HIDDEN_SIZE)).astype("float32")
KERNEL, TEACHER_KERNEL = (0.7 * rng.normal(size=(2, HIDDEN_SIZE, VOCAB))).astype("float32")
TOKENS = rng.integers(0, VOCAB, SHAPE, "int32")
MASK = rng.random(SHAPE) < 0.8
TEACHER_LOGITS = TEACHER_HIDDEN.astype("float64") @ TEACHER_KERNEL
TARGETS = np.where(rng.random(SHAPE) < 0.3, (HIDDEN @ KERNEL).argmax(-1), TOKENS).astype("int32")
SEGMENTS = np.arange(SHAPE[1]) // 7 + np.zeros((SHAPE[0], 1), int)
ANSWER_IDS = 3 * np.arange(SHAPE[0])[:, None] + SEGMENTS
CLASS_WEIGHTS = rng.uniform(0.2, 3, VOCAB).astype("float32")
LABELS = rng.dirichlet(np.full(VOCAB, 0.3), SHAPE).astype("float32")
ADVANTAGES = np.array([1.5, -1, 0.3, -0.4], "float32")
NOISE = rng.normal(size=(2, *SHAPE))


@functools.cache
def page():
    names = {}
    with contextlib.redirect_stdout(io.StringIO()):
        exec("\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.S | re.M)), names)
    return types.SimpleNamespace(**names)


@pytest.fixture(autouse=True)
def _run_docs_outside_trace():
    page()


def teacher():
    return jppl.Head(np.where(MASK[..., None], TEACHER_HIDDEN, np.nan), TEACHER_KERNEL)


def log_softmax(z):
    """For NumPy and JAX alike."""
    xp = z.__array_namespace__()
    return z - xp.log(xp.exp(z).sum(-1, keepdims=True))


def at(log_probs, ids=TARGETS):
    return (log_probs * (ids[..., None] == np.arange(VOCAB)[None, None]).astype("float64")).sum(-1)


def mean(values, mask=MASK):
    return (values * mask.astype("float64")).sum() / float(mask.sum())


def entropy(z):
    return -(jnp.exp(log_softmax(z)) * log_softmax(z)).sum(-1)


def kl(a, b):
    return (jnp.exp(a) * (a - b)).sum(-1)


def jsd(a, b):
    mixture = jnp.log((jnp.exp(a) + jnp.exp(b)) / 2)
    return (kl(a, mixture) + kl(b, mixture)) / 2


# Ratios fall on both sides of the clip.
OLD, REFERENCE = (at(log_softmax(HIDDEN.astype("float64") @ KERNEL)) + 0.3 * NOISE).astype(
    "float32"
)
TOP_IDS = np.argsort(-TEACHER_LOGITS, -1)[..., :8]
CANDIDATES = np.where(rng.random(TOP_IDS.shape) < 0.8, TOP_IDS, -1)
TOP_LOG_PROBS = np.take_along_axis(log_softmax(TEACHER_LOGITS), TOP_IDS, -1)


def plain_fine_tuning(z):
    return mean(-at(log_softmax(z)) + 1e-4 * jax.nn.logsumexp(z, -1) ** 2)


def reference_answers(answer_ids):
    return np.bincount(answer_ids.ravel(), (REFERENCE * MASK).ravel()).astype("float32")


def plain_dpo(answer_ids, z):
    gains = at(log_softmax(z)) - REFERENCE.astype("float64")
    answers = [jnp.where(MASK & (answer_ids == i), gains, 0).sum() for i in np.unique(answer_ids)]
    margins = jnp.stack(answers[::2]) - jnp.stack(answers[1::2])
    return jnp.log1p(jnp.exp(-0.1 * margins)).mean()


def plain_grpo(z):
    log_probs, advantage = at(log_softmax(z)), ADVANTAGES[:, None].astype("float64")
    ratio, drift = (
        jnp.exp(log_probs - OLD.astype("float64")),
        REFERENCE.astype("float64") - log_probs,
    )
    gain = clip_gain(ratio, advantage, 0.2)
    return mean(-gain + 0.04 * (jnp.exp(drift) - drift - 1) - 0.01 * entropy(z))


def distillation(name, divergence):
    def recipe(head):
        return page().distillation_loss(head, teacher(), TARGETS, MASK, getattr(page(), name))[0]

    def plain(z):
        soft = divergence(log_softmax(TEACHER_LOGITS / 2), log_softmax(z / 2))
        return mean(0.9 * 4 * soft - 0.1 * at(log_softmax(z)))

    return "distillation", recipe, plain


def plain_top_k(z):
    return mean(kl(log_softmax(TOP_LOG_PROBS), jnp.take_along_axis(log_softmax(z), TOP_IDS, -1)))


def clip_gain(ratio, advantage, clip):
    clipped = jnp.where(advantage > 0, jnp.minimum(ratio, 1 + clip), jnp.maximum(ratio, 1 - clip))
    return advantage * clipped


def plain_gspo(z):
    log_ratios = (at(log_softmax(z)) - OLD.astype("float64")) * MASK.astype("float64")
    ratio = jnp.exp(log_ratios.sum(-1) / MASK.sum(-1).astype("float64"))
    return -clip_gain(ratio, ADVANTAGES.astype("float64"), 0.04).mean()


def plain_truncated(z):
    is_listed = (CANDIDATES[..., None] == np.arange(VOCAB)).any(-2) | np.eye(VOCAB, dtype=bool)[
        TARGETS
    ]
    log_probs = at(z) - jnp.log(jnp.where(is_listed, jnp.exp(z), 0).sum(-1))
    ratio = jnp.exp(log_probs - OLD.astype("float64") / 2)
    return -mean(clip_gain(ratio, ADVANTAGES[:, None].astype("float64"), 0.2))


def plain_class_weights(z):
    weights = CLASS_WEIGHTS.astype("float64")
    smoothed = 0.9 * np.eye(VOCAB)[TARGETS] + 0.1 / VOCAB
    return mean(-(smoothed * weights * log_softmax(z)).sum(-1)) / mean(weights[TARGETS])


def plain_multi_token(z):
    loss = 0
    for shift in (1, 2):
        mask = np.zeros(SHAPE, bool)
        for row, start in np.ndindex(SHAPE[0], SHAPE[1] - shift):
            span = slice(start, start + shift + 1)
            mask[row, start] = MASK[row, span].all() and len(set(SEGMENTS[row, span])) == 1
        loss += 0.5 ** (shift - 1) * mean(
            -at(log_softmax(z / shift), np.roll(TOKENS, -shift, 1)), mask
        )
    return loss


def two_heads(head):
    return [head, jppl.Head(head.hidden / 2, head.kernel)]


ROWS = np.indices(SHAPE)[0]
# The anchor of the recipe's row in the page's table, the recipe's loss, and the plain one.
RECIPES = {
    "fine-tuning": (
        "fine-tuning-that-logs-entropy-and-accuracy",
        lambda head: page().fine_tuning_loss(head, TARGETS, MASK)[0],
        plain_fine_tuning,
    ),
    "DPO": (
        "dpo",
        lambda head: page().dpo_loss(
            page().answer_log_probs(head, TARGETS, MASK), reference_answers(ROWS)
        ),
        functools.partial(plain_dpo, ROWS),
    ),
    "packed DPO": (
        "dpo",
        lambda head: page().dpo_loss(
            page().packed_answer_log_probs(head, TARGETS, MASK, ANSWER_IDS, 12),
            reference_answers(ANSWER_IDS),
        ),
        functools.partial(plain_dpo, ANSWER_IDS),
    ),
    "GRPO": (
        "grpo",
        lambda head: page().grpo_loss(head, TARGETS, MASK, OLD, REFERENCE, ADVANTAGES)[0],
        plain_grpo,
    ),
    "GSPO": (
        "gspo",
        lambda head: page().gspo_loss(head, TARGETS, MASK, OLD, ADVANTAGES, clip=0.04),
        plain_gspo,
    ),
    "truncated sampling": (
        "truncated-sampling",
        lambda head: page().truncated_loss(head, TARGETS, MASK, CANDIDATES, OLD / 2, ADVANTAGES),
        plain_truncated,
    ),
    "forward KL": distillation("KL", kl),
    "reverse KL": distillation("reverse_kl", lambda a, b: kl(b, a)),
    "JSD": distillation("JSD", jsd),
    "top k": (
        "a-teachers-top-k",
        lambda head: page().top_k_loss(head, MASK, TOP_IDS, TOP_LOG_PROBS.astype("float32")),
        plain_top_k,
    ),
    "soft labels": (
        "soft-labels",
        lambda head: page().soft_label_loss(head, LABELS, MASK),
        lambda z: mean(kl(np.log(LABELS.astype("float64") + 1e-300), log_softmax(z))),
    ),
    "class weights": (
        "class-weights-with-smoothing",
        lambda head: page().class_weighted_loss(head, TARGETS, MASK, jnp.asarray(CLASS_WEIGHTS)),
        plain_class_weights,
    ),
    "multi-token": (
        "multi-token-prediction",
        lambda head: page().multi_token_loss(two_heads(head), TOKENS, MASK, SEGMENTS),
        plain_multi_token,
    ),
}


def run(fn, *args):
    return jax.jit(fn).lower(*args).compile(UNOPTIMIZED)(*args)


def step(recipe, argnums):
    return jax.value_and_grad(lambda hidden, kernel: recipe(jppl.Head(hidden, kernel)), argnums)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_matches_its_formula(name):
    _, recipe, plain = RECIPES[name]
    actual = run(step(recipe, (0, 1)), np.where(MASK[..., None], HIDDEN, np.nan), KERNEL)
    with jax.enable_x64():
        formula = jax.value_and_grad(lambda hidden, kernel: plain(hidden @ kernel), (0, 1))
        expected = run(formula, HIDDEN.astype("float64"), KERNEL.astype("float64"))
    # DPO's margin is a tenth of a difference of sums near 200 nats, each of which is good to 1e-6.
    assert_close(actual[0], expected[0], 2e-5 if "DPO" in name else 1e-6)
    assert_close(actual[1], expected[1], 2e-5)


@pytest.mark.long
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_takes_the_matmuls_that_the_page_gives(name, tiled):
    anchor, recipe, _ = RECIPES[name]
    documented = re.search(rf"\(#{anchor}\) \| (\d).* \| (\d)", PAGE).groups()
    heads = 2 if name == "multi-token" else 1
    actual = [count_matmuls(step(recipe, argnums), HIDDEN, KERNEL) for argnums in ((0, 1), 0)]
    assert actual == [heads * int(count) for count in documented]


@pytest.mark.parametrize("log_ratio", [100, -100])
@pytest.mark.parametrize("name", ["GRPO", "GSPO", "truncated sampling"])
def test_policy_gradients_are_finite_at_huge_log_ratios(name, log_ratio):
    old = OLD - np.float32(log_ratio)
    recipe = {
        "GRPO": lambda x: page().grpo_loss(x, TARGETS, MASK, old, old, ADVANTAGES)[0],
        "GSPO": lambda x: page().gspo_loss(x, TARGETS, MASK, old, ADVANTAGES),
        "truncated sampling": lambda x: page().truncated_loss(
            x, TARGETS, MASK, CANDIDATES, old, ADVANTAGES
        ),
    }[name]
    results = run(step(recipe, (0, 1)), HIDDEN, KERNEL)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))


def test_top_k_loss_with_fewer_allowed_tokens_than_k():
    bias = np.where(np.arange(VOCAB) < 5, 0, -np.inf).astype("float32")
    top_k = page().top_k_of(jppl.Head(TEACHER_HIDDEN, TEACHER_KERNEL, bias), MASK)

    def compute_loss(kernel):
        return page().top_k_loss(jppl.Head(HIDDEN, kernel, bias), MASK, *top_k)

    def compute_expected(kernel):
        z = (HIDDEN.astype("float64") @ kernel)[..., :5]
        return mean(kl(log_softmax(TEACHER_LOGITS[..., :5]), log_softmax(z)))

    actual = run(jax.value_and_grad(compute_loss), KERNEL)
    with jax.enable_x64():
        expected = run(jax.value_and_grad(compute_expected), KERNEL.astype("float64"))
    assert_close(actual, expected, 2e-5)


def test_fine_tuning_logs_the_means_of_the_scored_tokens():
    _, logged = run(page().fine_tuning_loss, jppl.Head(HIDDEN, KERNEL), TARGETS, MASK)
    z = HIDDEN.astype("float64") @ KERNEL
    log_probs = log_softmax(z)
    expected = {
        "accuracy": mean(z.argmax(-1) == TARGETS),
        "entropy": mean(-(np.exp(log_probs) * log_probs).sum(-1)),
        "perplexity": np.exp(mean(-at(log_probs))),
        "z_loss": 1e-4 * mean((z - log_probs)[..., 0] ** 2),
    }
    assert_close(logged, expected)


def test_a_teachers_top_k_is_its_most_probable_tokens():
    ids, log_probs = map(np.asarray, run(page().top_k_of, teacher(), MASK))
    np.testing.assert_array_equal(ids[MASK], TOP_IDS[MASK])
    assert_close(log_probs[MASK], TOP_LOG_PROBS[MASK])
