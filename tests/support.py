"""Seeded inputs, comparisons, and what a test needs from outside the repository."""

import contextlib
import dataclasses
import math
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppl
from jppl._backends.accelerator import Accelerator
from jppl._backends.cpu import Cpu
from jppl._backends.selection import REFERENCE

ROOT = Path(__file__).parent.parent

# Compiling takes all the time in most tests, and what they check is settled before LLVM optimises.
UNOPTIMIZED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
# At these sizes, test-sized inputs take every loop, overlap and tail that large ones do.
BACKENDS = {
    "default": None,
    "reference": REFERENCE,
    "cpu": Cpu(
        max_unblocked_stored=0,
        stored_block=2**14,
        max_unblocked_head=0,
        max_unblocked_rows=0,
        block_rows=16,
        tile=2**12,
        wide_tile=0,
        max_saved=2**16,
    ),
    "accelerator": Accelerator(
        alignment=4,
        max_unblocked_logits=0,
        min_block_rows=8,
        max_block_rows=16,
        slice_count=8,
        packs_pairs=True,
    ),
}


@dataclasses.dataclass(frozen=True)
class LoraHead(jppl.Prediction):
    """A custom Prediction: `hidden @ (kernel + down @ up)`."""

    hidden: jax.Array
    kernel: jax.Array
    down: jax.Array
    up: jax.Array

    def layouts(self):
        columns = jppl.Layout(vocab=-1)
        rows = jppl.Layout(per_token=True)
        return {"hidden": rows, "kernel": columns, "down": jppl.Layout(), "up": columns}

    def project(self):
        hidden, kernel, down, up = (
            x.astype("float32") if x.dtype.itemsize < 4 else x
            for x in (self.hidden, self.kernel, self.down, self.up)
        )
        return hidden @ kernel + (hidden @ down) @ up


@dataclasses.dataclass(frozen=True)
class HalvedHead(jppl.Head):
    def project(self):
        return 0.5 * super().project()


def batch(seed, shape=(3, 11), vocab=1031, dtype="float32", scored=0.7):
    """Peaked logits, about half of whose targets are the peak, with NaN under the mask."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(*shape, vocab)) * 4
    targets = np.where(rng.random(shape) < 0.5, logits.argmax(-1), rng.integers(0, vocab, shape))
    mask = rng.random(shape) < scored
    logits[~mask] = np.nan
    return jnp.asarray(logits, dtype), targets.astype(np.int32), mask


def draw_head_batch(seed, shape=(3, 13), hidden_size=24, vocab=701, dtype="float32", scored=0.7):
    """`(hidden, kernel, bias), targets, mask`, peaked, with NaN under the mask."""
    rng = np.random.default_rng(seed)
    hidden, kernel = (
        rng.normal(size=(*shape, hidden_size)),
        rng.normal(size=(hidden_size, vocab)) * 0.8,
    )
    peaks = (hidden @ kernel)[..., : vocab - 60].argmax(-1)
    targets = np.where(rng.random(shape) < 0.5, peaks, rng.integers(0, vocab - 60, shape))
    mask = rng.random(shape) < scored
    hidden[~mask] = np.nan
    arrays = tuple(jnp.asarray(x, dtype) for x in (hidden, kernel, rng.normal(size=vocab)))
    return arrays, targets.astype(np.int32), mask


def cases(every, quick):
    """Parameters for a test, of which all but the `quick` ones are marked `long`."""
    every = list(every)
    assert set(quick) <= set(every), set(quick) - set(every)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in quick else pytest.mark.long,
        )
        for case in every
    ]


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def make_mesh(kind, **sizes):
    """A mesh of CPU devices whose axes are all "explicit" or all "auto"."""
    kinds = (getattr(jax.sharding.AxisType, kind.title()),) * len(sizes)
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds, devices=devices)


def measure_temporary_bytes(fn, *args):
    """The memory that `fn` needs on a CPU, beside its arguments and results. Nothing runs."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(fn).lower(*args).compile(UNOPTIMIZED).memory_analysis().temp_size_in_bytes


def assert_close(actual, expected, tolerance=2e-5, floor=0):
    """Each array is within `tolerance` in relative norm. A norm counts as `floor` at least."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a).astype(np.float64), np.asarray(b).astype(np.float64)
        assert a.shape == b.shape
        error, size = np.linalg.norm(a - b), max(np.linalg.norm(b), floor)
        assert error <= tolerance * size, f"{error=:.3g} against a norm of {size:.3g}, in {a.shape}"


def iter_equations(jaxpr, inside=()):
    """Every equation of a jaxpr and of those nested in it, with the primitives around it."""
    for equation in jaxpr.eqns:
        yield equation, inside
        for value in jax.tree.leaves(equation.params):
            inner = getattr(value, "jaxpr", value)
            if hasattr(inner, "eqns"):
                yield from iter_equations(inner, (*inside, equation.primitive.name))


def count_matmuls(fn, *args):
    """How many matmuls the size of the logits `fn(*args)` does, under `BACKENDS["cpu"]`.

    It counts the compiled program's matmuls of a full tile, 16 tokens by 256 columns. Shorter
    blocks run the same program on other tokens. The inputs need a multiple of 16 tokens, 1,024
    columns, and no other side of 16 or 256.
    """
    with jax.default_device(jax.devices("cpu")[0]):
        text = jax.jit(fn).lower(*args).compile(UNOPTIMIZED).as_text()
    shapes, count = dict(re.findall(r"%([\w.-]+) = \w+\[([\d,]*)\]", text)), 0
    dot = r"= \w+\[([\d,]*)\]\S* dot\(%([\w.-]+), .*?lhs_contracting_dims=\{(\d+)"
    for result, left, axis in re.findall(dot, text):
        sides = {*result.split(","), shapes[left].split(",")[int(axis)]}
        assert "1024" not in sides, "A matmul was not tiled."
        count += {"16", "256"} <= sides
    return count


@contextlib.contextmanager
def assert_no_compilation(caplog):
    caplog.clear()
    with jax.log_compiles():
        yield
    assert not [line for line in caplog.messages if "XLA compilation" in line]


def skip_or_fail(reason):
    """Skip for a user; fail in CI, where everything must run."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def get_wikitext_path():
    path = ROOT.parent / "shared" / "data" / "wiki.test.raw"
    if not path.exists():
        skip_or_fail("WikiText-2's raw test split is not at ../shared/data/wiki.test.raw")
    return path


def load_pretrained(name="distilbert/distilgpt2"):
    import jppl.models

    try:
        return jppl.models.load(name, "float32")
    except OSError as error:
        skip_or_fail(str(error))
