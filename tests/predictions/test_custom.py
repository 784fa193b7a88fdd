"""Subclasses and custom predictions get the gradient of their own `project`, or an error."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppl
import oracle
from support import HalvedHead, assert_close, draw_head_batch


@dataclasses.dataclass(frozen=True)
class HalvedHeadWithRule(jppl.Head):
    def project(self):
        return 0.5 * super().project()

    def pull_back(self, cotangent, factor, accumulated):
        return super().pull_back(0.5 * cotangent, factor, accumulated)


class HalvingMixin:
    def project(self):
        return 0.5 * super().project()


@dataclasses.dataclass(frozen=True)
class MixedInHead(HalvingMixin, jppl.Head):
    pass


@dataclasses.dataclass(frozen=True)
class HalvedLogits(jppl.Logits):
    def project(self):
        return 0.5 * self.values


LOSSES = {
    "cross_entropy": lambda *args: jppl.cross_entropy(*args, denominator=1)[0],
    "token_nll": lambda *args: jppl.token_nll(*args).sum(),
}


@pytest.mark.parametrize("subclass", [HalvedHead, HalvedHeadWithRule, MixedInHead])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_subclass_of_head_gets_the_gradient_of_its_project(subclass, loss):
    arrays, targets, mask = draw_head_batch(0)
    actual = jax.grad(lambda *x: LOSSES[loss](subclass(*x), targets, mask), (0, 1, 2))(*arrays)
    expected = oracle.gradient(
        lambda *x: oracle.nll(0.5 * oracle.head(*x, mask, jnp), targets, mask, jnp).sum(), *arrays
    )
    assert_close(actual, expected)


def test_a_subclass_of_logits_beside_a_head_gets_the_gradient_of_its_project():
    arrays, _, mask = draw_head_batch(0)
    z = oracle.head(*arrays, mask)
    kl = lambda x: jppl.token_kl(jppl.Head(*arrays), HalvedLogits(x), mask).sum()  # noqa: E731
    (expected,) = oracle.gradient(lambda x: oracle.kl(z, 0.5 * x, mask, jnp).sum(), z)
    assert_close(jax.grad(kl)(z.astype("float32")), expected)


@dataclasses.dataclass(frozen=True)
class CosineHead(jppl.Prediction):
    """It has no derivative at a row or a column of zeros."""

    hidden: jax.Array
    kernel: jax.Array

    def layouts(self):
        return {"hidden": jppl.Layout(per_token=True), "kernel": jppl.Layout(vocab=-1)}

    def project(self):
        hidden = self.hidden / jnp.linalg.norm(self.hidden, axis=-1, keepdims=True)
        return 9 * hidden @ (self.kernel / jnp.linalg.norm(self.kernel, axis=0, keepdims=True))


@pytest.mark.parametrize("loss", LOSSES)
def test_masked_rows_and_padding_columns_give_a_normalising_head_no_nan(backend, loss):
    (hidden, kernel, _), targets, mask = draw_head_batch(0)
    kernel = kernel.at[:, 690:].set(0)

    @jax.jit
    def compute_grads(mask):
        total = lambda *x: LOSSES[loss](CosineHead(*x, vocab_size=690), targets, mask)  # noqa: E731
        return jax.grad(total, (0, 1))(hidden, kernel)

    def compute_expected(hidden, kernel):
        return oracle.nll(
            CosineHead(hidden[mask], kernel[:, :690]).project(), targets[mask], xp=jnp
        ).sum()

    assert_close(compute_grads(mask), oracle.gradient(compute_expected, hidden, kernel))
    assert not any(x.any() for x in compute_grads(np.zeros_like(mask)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (jax.nn.log_softmax, "the other columns"),
        (lambda z: z - 1e-4 * z.mean(-1, keepdims=True), "the other columns"),
        (lambda z: z - z.mean(0, keepdims=True), "the other tokens"),
        (lambda z: z.at[..., 0].set(-jnp.inf), "its index"),
        (lambda z: z / z.shape[-1], "the size of its tile"),
    ],
)
def test_a_project_that_is_not_separable_is_rejected(change, cause):
    @dataclasses.dataclass(frozen=True)
    class Coupled(jppl.Head):
        def project(self):
            return change(super().project())

    arrays, targets, mask = draw_head_batch(0)
    for run in (jppl.token_nll, jax.jit(jax.grad(LOSSES["cross_entropy"]))):
        with pytest.raises(ValueError, match=rf"`Coupled.project`.*{cause}"):
            run(Coupled(*arrays), targets, mask)
