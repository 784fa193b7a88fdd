"""The least that a job can cost on this hardware, as measured."""

import functools
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.cases import Case, Inputs, Program
from benchmarks.timing import Contender


def make_program(case: Case) -> Program | None:
    """A head's bare matmuls; for stored logits, one read, or for a gradient one copy."""
    is_cpu = jax.default_backend() == "cpu"
    if case.problem.is_head:
        return functools.partial(_run_tiled_matmuls if is_cpu else _run_matmuls, case)
    if case.job.trained:
        return lambda inputs: -inputs.arrays["values"]
    return None if is_cpu else lambda inputs: inputs.arrays["values"].max(-1)


def read_on_cpu(logits: Array) -> Contender:
    """XLA:CPU's reductions are slower than its memory. NumPy's is not, with a thread per core."""
    parts = np.array_split(np.asarray(logits).reshape(-1).view(np.uint16), cpu_count() or 1)
    pool = ThreadPoolExecutor(len(parts))
    return Contender(lambda: list(pool.map(np.max, parts)))


def _run_matmuls(case: Case, inputs: Inputs) -> Any:
    """The projection to aligned bfloat16 logits, and the matmuls that its gradients take."""
    is_tied = case.problem.kind == "tied head"
    padding = ((0, -case.problem.vocab % 128), (0, 0))[:: 1 if is_tied else -1]
    arrays = inputs.arrays["hidden"], jnp.pad(inputs.arrays["kernel"], padding)
    logits, vjp_fn = jax.vjp(lambda h, w: h @ (w.T if is_tied else w), *arrays)
    return vjp_fn(logits)[: case.job.matmuls - 1] or logits


def _run_tiled_matmuls(case: Case, inputs: Inputs) -> Array:
    """The same arithmetic, on one tile of the kernel, which leaves no large result to write."""
    hidden, kernel = inputs.arrays["hidden"], inputs.arrays["kernel"]
    kernel = kernel.T if case.problem.kind == "tied head" else kernel
    tile_count = -(-kernel.shape[1] // 1024)
    tiles = jnp.stack([kernel[:, : -(-kernel.shape[1] // tile_count)]] * 2)

    def multiply_tile(total: Array, index: Array) -> tuple[Array, None]:
        rows = hidden.reshape(-1, hidden.shape[-1])
        tile = jnp.dot(rows, tiles[index % 2], preferred_element_type="float32")
        return total + lax.optimization_barrier(tile)[0, 0], None

    return lax.scan(multiply_tile, jnp.float32(0), jnp.arange(case.job.matmuls * tile_count))[0]
