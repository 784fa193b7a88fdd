"""A `Head` whose kernel is int8 or int4, with a scale for each column."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppl
import oracle
from jppl._backends.selection import use_backend
from support import BACKENDS, array, assert_close, cases, draw_head_batch, measure_temporary_bytes

VARIANTS = {
    "loss": lambda head, y, mask: jppl.cross_entropy(head, y, mask, denominator=1)[0],
    "any cotangent": lambda head, y, mask: jppl.token_nll(head, y, mask).sum(),
}
EVERY = [
    ("int8", "float32", "cpu", "loss", "all"),
    ("int4", "bfloat16", "accelerator", "any cotangent", "hidden"),
    ("int4", "float32", "cpu", "any cotangent", "all"),
    ("int8", "bfloat16", "cpu", "loss", "hidden"),
    ("int8", "bfloat16", "accelerator", "loss", "all"),
    ("int4", "float32", "default", "loss", "all"),
    ("float32", "float32", "cpu", "loss", "all"),
]


@pytest.mark.parametrize(("stored", "dtype", "name", "variant", "trained"), cases(EVERY, EVERY[:2]))
def test_matches_the_dequantised_kernel(stored, dtype, name, variant, trained):
    (hidden, kernel, bias), targets, mask = draw_head_batch(0, dtype=dtype)
    scales = abs(oracle.to_float64(kernel)).max(0) / (7 if stored == "int4" else 127)
    quantised = np.round(oracle.to_float64(kernel) / scales[None])
    scales = np.where(np.arange(701) < 659, scales, np.nan).astype(np.float32)
    floats = {
        "hidden": hidden,
        "bias": bias,
        "kernel_scale": scales,
        "kernel": quantised.astype("f4"),
    }
    names = ["hidden"] if trained == "hidden" else list(floats)[: 3 + (stored == "float32")]
    trained_arrays = {key: floats[key] for key in names}

    def actual(trained_arrays):
        x = floats | {"kernel": quantised.astype(jnp.dtype(stored))} | trained_arrays
        tied = stored == "int4"
        x["kernel"] = x["kernel"].T if tied else x["kernel"]
        return VARIANTS[variant](jppl.Head(**x, vocab_first=tied, vocab_size=659), targets, mask)

    def expected(trained_arrays):
        x = jax.tree.map(oracle.to_float64, floats) | trained_arrays
        kernel = x["kernel"][:, :659] * x["kernel_scale"][None, :659]
        z = oracle.head(x["hidden"], kernel, x["bias"][:659], mask, jnp)
        return oracle.nll(z, targets, mask, jnp).sum()

    with use_backend(BACKENDS[name]):
        loss, gradients = jax.jit(jax.value_and_grad(actual))(trained_arrays)
    exact_loss, exact_gradients = oracle.call_in_float64(
        jax.value_and_grad(expected), trained_arrays
    )
    assert_close(loss, exact_loss, 1e-6)
    assert_close(gradients, exact_gradients, 6e-3 if dtype == "bfloat16" else 2e-5)


@pytest.mark.parametrize(
    ("stored", "tokens", "variant"),
    cases(
        [("int8", 8, "loss"), ("int8", 2048, "any cotangent"), ("int4", 2048, "loss")],
        [("int8", 8, "loss")],
    ),
)
def test_a_cpu_makes_no_dequantised_copy(stored, tokens, variant):
    hidden_size, vocab = 2048, 151936

    def step(hidden, kernel, scales, targets):
        return VARIANTS[variant](jppl.Head(hidden, kernel, kernel_scale=scales), targets, None)

    args = (
        array(tokens, hidden_size),
        array(hidden_size, vocab, dtype=stored),
        array(vocab, dtype="float32"),
    )
    used = measure_temporary_bytes(jax.value_and_grad(step), *args, array(tokens, dtype="int32"))
    # A copy in bfloat16 would take two bytes for each entry. XLA:CPU may unpack int4 to one.
    assert used < hidden_size * vocab * (1.5 if stored == "int4" else 0.5)
