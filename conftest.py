"""Settings shared by the tests and the doctests."""

import os

# Pallas's interpreter blocks a thread for each warpgroup, and deadlocks in a small pool.
os.environ.setdefault("PJRT_NPROC", "32")
# The `test-cuda` plugin only compiles. With PyTorch's CUDA libraries and no driver, its version
# check crashes the process.
os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")

import jax
import jax.numpy as jnp
import pytest

import jppl

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
# A GPU's float32 matmuls default to tf32, which is coarser than the tests' tolerances.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jppl=jppl)
