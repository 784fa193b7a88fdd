"""The Hopper back end on this machine: on the GPU if there is one, else in Pallas's interpreter."""

import contextlib
import io

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp

from jppl._backends import hopper
from jppl._backends.selection import use_backend

DEVICE = jax.local_devices()[0]
HAS_HOPPER = DEVICE.platform == "gpu" and str(DEVICE.compute_capability) == "9.0"
# jax 0.11.2's detector does not model a multicast, and reports races that are none.
DETECTS_RACES = jax.__version_info__ >= (0, 12, 2)


class EmulatedHopper(hopper.Hopper):
    """Runs the epilogues on tiles in plain JAX, with NaN in what the kernel leaves unwritten.

    The interpreter is made of callbacks, which `checkpoint` and a mesh do not support.
    """

    def _run_matmul(self, epilogue, config, lhs, rhs, **options):
        lhs = lhs.T if options.get("transpose_lhs") else lhs
        rhs = rhs.T if options.get("transpose_rhs") else rhs
        (size_m, size_k), size_n = lhs.shape, rhs.shape[1]
        count = options.get("contraction_count", size_k)
        is_summed = jnp.arange(size_k) < count + -count % 64
        lhs, rhs = jnp.where(is_summed[None], lhs, 0), jnp.where(is_summed[:, None], rhs, 0)
        product = jnp.dot(lhs, rhs, preferred_element_type="float32")
        padding = -size_n % config.tile_n
        ids = jnp.arange(size_n + padding).reshape(-1, 1, config.tile_n)
        tiles = (
            jnp.pad(product, ((0, 0), (0, padding))).reshape(size_m, len(ids), -1).swapaxes(0, 1)
        )
        tiles = jnp.where(ids < options.get("column_count", size_n), tiles, -jnp.inf)
        ids = ids - options.get("column_origins", jnp.zeros(size_m, "int32"))[None, :, None]
        columns = jax.tree.map(
            lambda x: jnp.pad(x, (0, padding)).reshape(len(ids), -1), options.get("column_operands")
        )
        reductions, stored = jax.vmap(epilogue, (0, 0, None, 0))(
            tiles, ids, options["row_operands"], columns
        )
        stored = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(size_m, -1)[:, :size_n], stored)
        count = options.get("row_count", size_m)
        is_written = jnp.arange(size_m) < count + -count % config.cluster_rows
        return (
            jax.tree.map(lambda x: jnp.where(is_written[None], x, jnp.nan), reductions),
            jax.tree.map(lambda x: jnp.where(is_written[:, None], x, jnp.nan), stored),
        )


@contextlib.contextmanager
def use_kernel(emulated=False, **options):
    """Run `implementation="mosaic_gpu"` here, and fail if the interpreter reports a race."""
    if HAS_HOPPER:
        backend = hopper.Hopper(sm_count=DEVICE.core_count, **options)
    elif emulated:
        backend = EmulatedHopper(**options)
    else:
        params = plgpu.InterpretGPUParams(detect_races=DETECTS_RACES, uninitialized_memory="nan")
        backend = hopper.Hopper(sm_count=2, interpret=params, **options)
    with use_backend(backend), contextlib.redirect_stdout(io.StringIO()) as output:
        yield output
        jax.effects_barrier()
    assert "RACE" not in output.getvalue(), output.getvalue()
