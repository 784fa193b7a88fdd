import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from clu import metrics
from flax import nnx

import jppl
import jppl.clu
import jppl.nnx
import oracle
from support import ROOT, batch, draw_head_batch

BATCHES = [batch(seed, scored=share) for seed, share in enumerate([0.9, 0.0, 0.2])]


def expected(batches=BATCHES):
    nats = sum(oracle.nll(oracle.logits(z, m), t, m).sum() for z, t, m in batches)
    return pytest.approx(np.exp(nats / sum(m.sum() for *_, m in batches)), rel=1e-5)


def test_importing_jppl_loads_no_optional_library():
    optional = {"flax", "clu", "optax", "matplotlib", "transformers", "huggingface_hub", "typer"}
    code = f"import jppl, sys; print({optional} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_in_a_multi_metric_under_jit():
    both = nnx.MultiMetric(perplexity=jppl.nnx.Perplexity(), other=nnx.metrics.Average("other"))

    @nnx.jit
    def step(both, logits, labels, mask):
        both.update(logits=logits, labels=labels, mask=mask, other=jnp.full(mask.shape, 3.0))

    for each in BATCHES:
        step(both, *each)
    with jax.numpy_dtype_promotion("standard"):  # Flax's own average divides by an int.
        assert both.compute() == {"perplexity": expected(), "other": 3}
    both.reset()
    assert np.isnan(both.perplexity.compute())
    nnx.jit(lambda both, t: both.update(tally=t, other=1.0))(both, jppl.tally(*BATCHES[0]))
    assert both.perplexity.compute() == expected(BATCHES[:1])


def test_nnx_makes_the_caller_state_the_mask():
    metric, inputs = (
        jppl.nnx.Perplexity(),
        {"logits": jnp.zeros((2, 5)), "labels": jnp.array([0, 1])},
    )
    with pytest.raises(TypeError, match=r"\['mask'\] are not among .*'masks'"):
        nnx.MultiMetric(perplexity=metric).update(**inputs, masks=jnp.ones(2))
    metric.update(**inputs, mask=None)
    assert metric.compute() == pytest.approx(5)


Collection = metrics.Collection.create(
    perplexity=jppl.clu.Perplexity, loss=metrics.Average.from_output("loss")
)


def test_in_a_collection_under_jit():
    @jax.jit
    def step(total, logits, labels, mask):
        outputs = {"logits": logits, "labels": labels, "mask": mask, "loss": jnp.ones(mask.shape)}
        return total.merge(Collection.single_from_model_output(**outputs))

    total = Collection.empty()
    for each in BATCHES:
        total = step(total, *each)
    with jax.numpy_dtype_promotion("standard"):  # CLU's own average divides by an int.
        assert total.compute() == {"perplexity": expected(), "loss": 1}
    assert total.perplexity.tally.summary()["tokens"] == sum(m.sum() for *_, m in BATCHES)


def test_a_collection_gathered_under_pmap():
    def step(logits, labels, mask):
        tally = jppl.tally(logits, labels, mask)
        return Collection.gather_from_model_output(tally=tally, loss=jnp.ones(()))

    total = jax.pmap(step, "batch", backend="cpu")(*map(np.stack, zip(*BATCHES, strict=True)))
    assert jax.tree.map(lambda x: np.asarray(x)[0], total).perplexity.compute() == expected()


def test_clu_takes_a_head_and_needs_the_mask():
    arrays, labels, mask = draw_head_batch(0)
    actual = jppl.clu.Perplexity.from_model_output(
        logits=jppl.Head(*arrays), labels=labels, mask=mask
    )
    assert actual.compute() == expected([(oracle.head(*arrays, mask), labels, mask)])
    with pytest.raises(TypeError, match="mask=None"):
        Collection.single_from_model_output(logits=jnp.zeros((1, 2)), labels=[0], loss=1.0)


def test_clu_from_fun_requires_the_mask():
    logits, labels, mask = BATCHES[0]
    metric = jppl.clu.Perplexity.from_fun(lambda z, y, **_: {"logits": jppl.Logits(z), "labels": y})
    with pytest.raises(TypeError, match="mask=None"):
        metric.from_model_output(z=logits, y=labels, masks=mask)
    step = jax.jit(metric.from_model_output)(z=logits, y=labels, mask=mask)
    assert metric.empty().merge(step).compute() == expected(BATCHES[:1])


def test_clu_from_output_reads_a_tally():
    metric = jppl.clu.Perplexity.from_output("train")
    step = metric.from_model_output(train=jppl.tally(*BATCHES[0]), mask=BATCHES[0][2])
    assert step.compute() == expected(BATCHES[:1])
    with pytest.raises(TypeError, match="expected a Tally"):
        metric.from_model_output(train=jnp.ones(3))
