"""Chooses the back end for a pass."""

import contextlib

import jax

from jppl._backends import hopper
from jppl._backends.accelerator import Accelerator
from jppl._backends.candidates import Candidates, reads_only_candidates
from jppl._backends.cpu import Cpu
from jppl._backends.interface import Backend, Config, Inputs
from jppl._backends.reference import Reference

# Whether `implementation=None` may select the Hopper kernel.
KERNEL_IS_DEFAULT = False

REFERENCE, CANDIDATES, ACCELERATOR = Reference(), Candidates(), Accelerator()
_BY_PLATFORM = {"cpu": Cpu(), "cuda": Accelerator(packs_pairs=True)}

backend_override = jax.make_user_context(None)


def use_backend(backend: Backend | None) -> contextlib.AbstractContextManager[None]:
    """For tests and benchmarks: use one back end on every platform. It is part of `jit`'s key."""
    return backend_override(backend)


def requires_kernel(inputs: Inputs) -> bool:
    return any(getattr(x, "implementation", None) == "mosaic_gpu" for x in inputs.predictions)


def select_reference(inputs: Inputs) -> Reference:
    """The back end that JAX can differentiate."""
    return CANDIDATES if reads_only_candidates(inputs) else REFERENCE


def select_backend(config: Config, inputs: Inputs, platform: str, is_export: bool) -> Backend:
    if requires_kernel(inputs) and config.backend is not REFERENCE:
        if reason := hopper.find_unsupported(config, inputs):
            raise ValueError(
                f"`implementation` is 'mosaic_gpu', which does not support {reason}. Pass None "
                "to fall back to XLA."
            )
        return config.backend or hopper.make_backend()
    if reads_only_candidates(inputs):
        return CANDIDATES
    if config.backend is not None:
        return config.backend
    # An exported program may run on any GPU.
    may_use_kernel = KERNEL_IS_DEFAULT and platform == "cuda" and not is_export
    if may_use_kernel and hopper.is_preferred(config, inputs):
        return hopper.make_backend()
    return _BY_PLATFORM.get(platform, ACCELERATOR)
